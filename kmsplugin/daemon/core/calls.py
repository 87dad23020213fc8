"""Calls a backend off the event loop: a few at a time, each within a limit, and again while the backend is busy."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.errors import (
    BadCiphertext,
    Busy,
    Denied,
    KmsError,
    LoginRejected,
    Unavailable,
    UnknownKey,
    unexpected,
)

T = TypeVar("T")
# Is told the operation, the outcome and the seconds of each call.
OnCall = Callable[[str, str, float], None]

MAX_WAITING = 4096
_BUSY_PAUSE = 0.1
_OUTCOMES = {Denied: "denied", LoginRejected: "denied", UnknownKey: "unknown_key", BadCiphertext: "bad_ciphertext"}


@dataclass
class Deadline:
    """When nobody will be waiting any more, by time.monotonic. A later caller who shares a call may put it off."""

    at: float

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(time.monotonic() + seconds)

    @property
    def left(self) -> float:
        return self.at - time.monotonic()


class BackendCaller:
    """A fixed number of slots for one backend's blocking calls. A call keeps its slot until it really returns.

    The threads are daemon threads: an executor's are joined at exit, so one hung call would keep the process alive.
    """

    def __init__(self, slots: int, limit: float, on_call: OnCall) -> None:
        """A backend ends its own requests. `limit` is the seconds after which one that has not is given up."""
        self._slots = asyncio.Semaphore(slots)
        self._limit = limit
        self._on_call = on_call
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads = self._running = self._calls = 0

    async def call(self, operation: str, work: Callable[[], T], deadline: Deadline) -> T:
        started, outcome = time.monotonic(), "unavailable"
        self._calls += 1
        try:
            result = await self._until_not_busy(work, deadline)
            outcome = "ok"
            return result
        except KmsError as error:
            outcome = _OUTCOMES.get(type(error), outcome)
            raise
        finally:
            self._calls -= 1
            self._on_call(operation, outcome, time.monotonic() - started)

    async def drain(self) -> None:
        """Waits for the calls that have been made, and lets the threads go."""
        while self._calls:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        for _ in range(self._threads):
            self._jobs.put(None)
        self._threads = 0

    async def _until_not_busy(self, work: Callable[[], T], deadline: Deadline) -> T:
        while True:
            await self._take_slot(deadline)
            began = time.monotonic()
            try:
                return await self._run(work)
            except Busy:
                # Stop while there is still time to tell the caller why.
                if deadline.left < time.monotonic() - began + _BUSY_PAUSE:
                    raise
            await asyncio.sleep(_BUSY_PAUSE)

    async def _take_slot(self, deadline: Deadline) -> None:
        if not self._slots.locked():
            await self._slots.acquire()
            return
        if self._calls > MAX_WAITING:
            raise Unavailable(f"{MAX_WAITING} calls are already waiting for the backend")
        try:
            await asyncio.wait_for(self._slots.acquire(), max(self._limit, deadline.left))
        except TimeoutError:
            raise Unavailable("the backend has not answered the calls before this one") from None

    async def _run(self, work: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[T] = loop.create_future()

        def end(settle: Callable[[Any], None], value: object) -> None:
            if not outcome.done():
                settle(value)

        def returned(settle: Callable[[Any], None], value: object) -> None:
            self._running -= 1
            self._slots.release()
            end(settle, value)

        def job() -> None:
            result: tuple[Callable[[Any], None], object]
            try:
                result = outcome.set_result, work()
            except Exception as error:
                result = outcome.set_exception, error if isinstance(error, KmsError) else Unavailable(unexpected(error))
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(returned, *result)

        if self._running >= self._threads:
            self._add_thread()
        self._running += 1
        self._jobs.put(job)
        silence = Unavailable(f"no answer in {self._limit:g}s", code=Code.UNREACHABLE)
        timer = loop.call_later(self._limit, end, outcome.set_exception, silence)
        try:
            return await outcome
        finally:
            timer.cancel()

    def _add_thread(self) -> None:
        try:
            threading.Thread(target=_work_through, args=(self._jobs,), daemon=True).start()
        except RuntimeError:
            self._slots.release()
            raise Unavailable("cannot start a thread; raise the daemon's limit on tasks") from None
        self._threads += 1


def _work_through(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job  # It holds its result, which may be a DEK.
