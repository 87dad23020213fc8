"""Starts the worker, gives it one call at a time under a deadline, and replaces it when it fails."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from kmsplugin.daemon.backends.pkcs11.pins import RejectedPins
from kmsplugin.daemon.backends.pkcs11.wire import ERRORS, Answer, Call, DeviceFault, TokenSettings
from kmsplugin.daemon.config.schema import Pkcs11Config
from kmsplugin.daemon.errors import Unavailable, UnknownKey

_SYSTEMD = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")


class _Hung(Unavailable):
    pass


class _Worker:
    def __init__(self, environment: dict[str, str]) -> None:
        self._hung = False
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # Executed, never forked: gRPC's threads do not survive a fork. Its output is not ours,
            # since a module's text would break the JSON log, and may hold the PIN.
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "kmsplugin.daemon.backends.pkcs11.worker",
                    str(theirs.fileno()),
                    str(os.getpid()),
                ],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={name: value for name, value in os.environ.items() if name not in _SYSTEMD} | environment,
                start_new_session=True,
            )
            self._pipe: Connection[Any, Any] = Connection(ours.detach())

    def call(self, timeout: float, method: str, *arguments: object) -> Any:
        try:
            self._pipe.send_bytes(msgspec.msgpack.encode(Call(method, list(arguments))))
            if not self._pipe.poll(timeout):
                self._hung = True
                raise _Hung(f"the token gave no answer in {timeout:g}s")
            answer = msgspec.msgpack.decode(self._pipe.recv_bytes(1 << 22), type=Answer)
        except (OSError, EOFError, msgspec.DecodeError):
            raise DeviceFault(f"the PKCS#11 module crashed in {method}{self._ending()}") from None
        if answer.error is not None:
            raise ERRORS.get(answer.error, Unavailable)(answer.message, code=answer.code)
        return answer.result

    def _ending(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = self._process.wait(0.5)
            return f" ({signal.strsignal(-code)})" if code < 0 else f" (exit code {code})"
        return ""

    def end(self) -> None:
        self._pipe.close()
        try:
            self._process.wait(0 if self._hung else 1)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)


class Supervisor:
    """Owns the worker. Its callers take turns, since a module is given one call at a time."""

    def __init__(self, config: Pkcs11Config, settings: TokenSettings, pins: RejectedPins) -> None:
        self._config = config
        self._settings = settings
        self._pins = pins
        self._lock = threading.Lock()
        self._worker: _Worker | None = None
        self._closed = False

    def call(self, method: str, *arguments: object, fresh: bool = False, timeout: float | None = None) -> Any:
        """With `fresh`, the call is made once only, in a new worker."""
        if not self._lock.acquire(timeout=self._config.timeout):
            raise Unavailable(f"the token gave no answer in {self._config.timeout:g}s")
        try:
            if self._worker is not None and not fresh:
                # A lost login or connection looks like a missing key or a fault, so reconnect before concluding.
                with contextlib.suppress(DeviceFault, UnknownKey):
                    return self._ask(self._worker, method, arguments, timeout)
            self._drop()
            self._worker = self._start()
            return self._ask(self._worker, method, arguments, timeout)
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._drop()

    def _ask(self, worker: _Worker, method: str, arguments: tuple[object, ...], timeout: float | None) -> Any:
        try:
            return worker.call(timeout or self._config.timeout, method, *arguments)
        except (DeviceFault, _Hung):
            self._drop()
            raise

    def _start(self) -> _Worker:
        if self._closed:
            raise Unavailable("this backend is no longer configured")
        config, settings = self._config, self._settings
        with self._pins.attempt(config.pin_file, settings.token_name) as pin:
            try:
                worker = _Worker(config.environment)
            except (OSError, ValueError) as error:
                raise Unavailable(f"cannot start the PKCS#11 worker: {error}") from None
            try:
                # Python's own start is not the token's time.
                worker.call(config.timeout + 10, "open", settings)
                worker.call(config.timeout, "log_in", pin)
            except BaseException:
                worker.end()
                raise
        return worker

    def _drop(self) -> None:
        if self._worker is not None:
            self._worker.end()
            self._worker = None
