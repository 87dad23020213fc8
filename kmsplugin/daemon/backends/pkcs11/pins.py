"""Remembers rejected PINs, since a token locks after a few of them, some for good."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.errors import Denied, KmsError, LoginRejected
from kmsplugin.daemon.files import Secret, read_secret


class RejectedPins:
    """One is shared by every backend of a process, so it outlasts workers and reloads."""

    def __init__(self, files: Iterable[str] = ()) -> None:
        """`files` are those that the running daemon found rejected, which a command must not try again."""
        self._rejected: dict[tuple[Path, str | None], tuple[Secret, LoginRejected]] = {}
        self._accepted: dict[Path, str] = {}
        self._turns: dict[tuple[Path, str], threading.Lock] = {}
        for path in map(Path, files):
            if (pin := _current(path)) is not None:
                cause = "the token rejected the daemon's login (wrong PIN, or locked)"
                self._rejected[path, None] = pin, LoginRejected(cause, code=Code.WRONG_PIN)

    @contextlib.contextmanager
    def attempt(self, file: Path, token: str) -> Iterator[str]:
        """Gives the PIN for one login. Logins take turns, so two backends cannot each spend an attempt."""
        path = file.parent.resolve() / file.name
        with self._turns.setdefault((path, token), threading.Lock()):
            pin = read_secret(file, "PIN file")
            for whose in (token, None):
                if (rejected := self._rejected.get((path, whose))) and rejected[0] == pin:
                    raise _refusal(rejected[1], file)
            try:
                yield pin.value
            except LoginRejected as error:
                self._rejected[path, token] = pin, error
                raise _refusal(error, file) from None
            self._accepted[file] = pin.value

    def changed(self, file: Path) -> bool:
        """Whether a PIN file that has been used to log in no longer gives that PIN."""
        return file in self._accepted and getattr(_current(file), "value", None) != self._accepted[file]

    def files(self) -> tuple[str, ...]:
        rejected = list(self._rejected.items())
        return tuple(sorted({str(path) for (path, _), (pin, _) in rejected if _current(path) == pin}))


def _refusal(error: LoginRejected, file: Path) -> Denied:
    return Denied(f"{error}; the PIN is not tried again until {file} changes", code=error.code)


def _current(path: Path) -> Secret | None:
    try:
        return read_secret(path, "PIN file")
    except KmsError:
        return None
