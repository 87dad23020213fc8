"""The process that owns the PKCS#11 module.

The binding is not safe for threads, a hung module can freeze the interpreter, and a vendor's library can
crash. Here, any of that costs one process, which the daemon replaces.
"""

import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
from pkcs11.exceptions import PKCS11Error

from kmsplugin.daemon.backends.pkcs11.token import Token, cause_of
from kmsplugin.daemon.backends.pkcs11.wire import Answer, Call, DeviceFault, TokenSettings
from kmsplugin.daemon.errors import KmsError, printable, unexpected
from kmsplugin.daemon.linux import forbid_core_dumps, memory_file, signal_when_parent_ends


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(1)  # The main thread gets to close its sessions first, unless it is stuck in the module.
    os._exit(0)


def _open(settings: TokenSettings) -> Token:
    """A module often says why it cannot start only on standard error. It has not had the PIN yet, so that is safe."""
    with os.fdopen(memory_file(), "rb", 0) as said, Path(os.devnull).open("wb") as nowhere:
        os.dup2(said.fileno(), 2)
        try:
            return Token(settings)
        except KmsError as error:
            said.seek(0)
            words = printable(" ".join(said.read(400).decode(errors="replace").split()))
            raise type(error)(f"{error}; the module said: {words}" if words else str(error), code=error.code) from None
        finally:
            os.dup2(nowhere.fileno(), 2)


def _serve(pipe: "Connection[Any, Any]") -> None:
    token: Token | None = None
    while True:
        try:
            call = msgspec.msgpack.decode(pipe.recv_bytes(), type=Call)
        except EOFError:
            signal.alarm(2)  # Finalising a module can hang, with every thread frozen.
            return token.close() if token else None
        try:
            if token is None:
                token, answer = _open(msgspec.convert(call.arguments[0], TokenSettings)), Answer()
            else:
                answer = Answer(getattr(token, call.method)(*call.arguments))
        except KmsError as error:
            answer = Answer(error=type(error).__name__, message=str(error), code=error.code)
        except PKCS11Error as error:
            answer = Answer(
                error=DeviceFault.__name__, message=f"the token failed in {call.method} with {cause_of(error)}"
            )
        except Exception as error:
            answer = Answer(error=DeviceFault.__name__, message=unexpected(error))
        pipe.send_bytes(msgspec.msgpack.encode(answer))


def main() -> None:
    forbid_core_dumps()
    # A stopped process notices nothing, so the kernel wakes it. It is not killed outright: it has sessions to close,
    # and the signal also comes when just the thread that started it ends.
    signal_when_parent_ends(signal.SIGCONT)
    threading.Thread(target=_end_with, args=(int(sys.argv[2]),), daemon=True).start()
    try:
        _serve(Connection(int(sys.argv[1])))
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
