"""The few ways in which a call or a command fails.

Every message here reaches a log, a gRPC status or a terminal, so it names the cause and never a secret.
"""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Self

from kmsplugin.daemon.codes import Code

# The gRPC trailers in which the admin service sends an error's code and its fix.
CODE_TRAILER, FIX_TRAILER = "kmsplugin-code", "kmsplugin-fix-bin"


class KmsError(Exception):
    """An expected failure, whose message is safe to show. A caller with better advice can show `cause` alone."""

    def __init__(self, cause: str = "", fix: str = "", *, code: Code = Code.NONE) -> None:
        super().__init__(f"{cause}; {fix}" if fix else cause)
        self.cause, self.fix, self.code = cause, fix, code

    def within(self, context: str) -> Self:
        """The same failure, with where it happened before its cause."""
        return type(self)(f"{context}: {self.cause}", self.fix, code=self.code)


class ConfigError(KmsError):
    """A setting, a flag or a file that stands for them is wrong."""


class Unavailable(KmsError):
    """The backend gave no usable answer. The same call may work later."""


class Denied(Unavailable):
    """The backend rejected our credentials or our rights."""


class LoginRejected(Denied):
    """The backend rejected a login. Trying the same credential again counts towards a lockout."""


class Untried(Unavailable):
    """Only a login would tell, and that would spend one of the credential's uses."""


class Busy(Unavailable):
    """The backend asks to be tried again shortly: a quota, an election, or a replica that is behind."""


class UnknownKey(KmsError):
    """The backend answered, and does not hold the key."""


class NoWritingKey(KmsError):
    """The backend answered, and has no key to wrap with."""


class BadCiphertext(KmsError):
    """A ciphertext is altered, cut, of an unknown format, or belongs to another key id."""


class BadPlaintext(KmsError):
    """A plaintext is too short or too long."""


@contextlib.contextmanager
def failing_as(code: Code) -> Iterator[None]:
    """Gives a code to the errors of a general function, whose meaning only its caller knows."""
    try:
        yield
    except KmsError as error:
        error.code = error.code or code
        raise


def quoted(text: str, limit: int = 200) -> str:
    """Makes text from outside safe to put in a message: short, on one line, with no control codes."""
    return ascii(text[:limit]) + ("..." if len(text) > limit else "")


def printable(text: str) -> str:
    """Spells out control codes, so that text from a server or a file cannot steer a terminal. Line ends stay."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def unexpected(error: BaseException) -> str:
    """Says what was raised and where, without its message: a library may have put a secret there."""
    frames = traceback.extract_tb(error.__traceback__)[-4:]
    where = " < ".join(f"{f.filename.rpartition('/')[2]}:{f.lineno}" for f in reversed(frames))
    return f"unexpected {type(error).__name__} at {where}"
