"""Under load, sends many unwraps to a backend in one request. A request costs far more CPU time than a DEK in it."""

import asyncio
from collections.abc import Callable, Sequence

from kmsplugin.daemon.core.backend import Backend, Kek, UnwrapsMany
from kmsplugin.daemon.core.calls import BackendCaller, Deadline

_ALONE = 8  # This many unwraps at once still get a request each.
_GATHER_SECONDS = 0.01
_LARGEST = 100

_Item = tuple[Kek, bytes, bytes]


class _Batch:
    """Takes items for a moment, and then sends them."""

    def __init__(self, unwrap_many: Callable[[Sequence[_Item]], list[bytes] | None], caller: BackendCaller) -> None:
        self.is_open = True
        self._items: list[_Item] = []
        self._deadline = Deadline(0)
        self._unwrap_many, self._caller = unwrap_many, caller
        self._task = asyncio.create_task(self._send())
        # Marks a failure as seen, in case every caller has left.
        self._task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def join(self, item: _Item, deadline: Deadline) -> bytes | None:
        """None if anything in the batch did not open."""
        place, self._deadline.at = len(self._items), max(self._deadline.at, deadline.at)
        self._items.append(item)
        self.is_open = len(self._items) < _LARGEST
        results = await asyncio.shield(self._task)
        return results[place] if results else None

    async def _send(self) -> list[bytes] | None:
        await asyncio.sleep(_GATHER_SECONDS)
        self.is_open = False
        return await self._caller.call("unwrap", lambda: self._unwrap_many(self._items), self._deadline)


class Unwrapper:
    """Unwraps with one backend, in batches if the backend has them and many callers are waiting."""

    def __init__(self, backend: Backend, caller: BackendCaller) -> None:
        self._backend, self._caller = backend, caller
        self._unwrap_many = backend.unwrap_many if isinstance(backend, UnwrapsMany) else None
        self._under_way = 0
        self._batch: _Batch | None = None

    async def unwrap(self, kek: Kek, wrapped: bytes, aad: bytes, deadline: Deadline) -> bytes:
        self._under_way += 1
        try:
            if self._unwrap_many and self._under_way > _ALONE:
                if self._batch is None or not self._batch.is_open:
                    self._batch = _Batch(self._unwrap_many, self._caller)
                if unwrapped := await self._batch.join((kek, wrapped, aad), deadline):
                    return unwrapped
            # After a batch that did not open, this also gives each caller an answer of its own.
            return await self._caller.call("unwrap", lambda: self._backend.unwrap(kek, wrapped, aad), deadline)
        finally:
            self._under_way -= 1
            if not self._under_way:
                self._batch = None  # It holds its results, which are DEKs.

    async def drain(self) -> None:
        while self._under_way:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
