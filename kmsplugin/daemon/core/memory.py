"""Every secret that the daemon holds. Only the event loop touches it, so it needs no lock."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kmsplugin.daemon.core.calls import Deadline
from kmsplugin.daemon.core.report import CacheReport
from kmsplugin.daemon.formats.recovery import ANNOTATION

Slot = tuple[str, bytes, bytes | None]


def slot_of(key_id: str, ciphertext: bytes, annotations: Mapping[str, bytes]) -> Slot:
    """All that any backend reads of a request, so that a hit vouches for exactly what an unwrap would."""
    annotation = annotations.get(ANNOTATION) if annotations else None
    return key_id, ciphertext, None if annotation is None else hashlib.sha256(annotation).digest()


@dataclass(frozen=True)
class Intermediate:
    """The hierarchy's key for one KEK version. The one that writes also has its wrapped form, for ciphertexts."""

    key: bytes = field(repr=False)
    wrapped: bytes | None = None


class _Cached(NamedTuple):
    dek: bytes
    kek_id: str
    stored: float


class KeyCache:
    """DEKs, intermediate keys and the misses in flight. It takes and keeps secrets only of the KEKs that are served."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._served: frozenset[str] = frozenset()
        self._deks: OrderedDict[Slot, _Cached] = OrderedDict()
        self._intermediates: dict[str, Intermediate] = {}
        self._misses: dict[Slot, tuple[asyncio.Task[bytes], Deadline]] = {}
        self._size, self._hit_count, self._miss_count = 0, 0, 0
        self._ttl: float | None = None

    def configure(self, size: int, ttl: float | None, *, hierarchy: bool) -> None:
        self._size, self._ttl = size, ttl
        self._trim()
        if not hierarchy:
            self._intermediates.clear()

    def serve_only(self, kek_ids: frozenset[str]) -> None:
        gone, self._served = self._served - kek_ids, kek_ids
        self.forget(gone)

    def forget(self, kek_ids: Iterable[str]) -> None:
        gone = set(kek_ids)
        self.forget_deks(gone)
        for kek_id in gone:
            self._intermediates.pop(kek_id, None)

    def forget_deks(self, kek_ids: set[str]) -> None:
        if kek_ids:
            self._drop(lambda cached: cached.kek_id in kek_ids)

    def forget_expired(self) -> None:
        if self._ttl is not None:
            self._drop(self._expired)

    def dek(self, slot: Slot) -> bytes | None:
        cached = self._deks.get(slot)
        if cached is None or (self._ttl is not None and self._expired(cached)):
            self._miss_count += 1
            return None
        self._deks.move_to_end(slot)
        self._hit_count += 1
        return cached.dek

    def keep_dek(self, slot: Slot, kek_id: str, dek: bytes) -> None:
        if kek_id in self._served:  # The key may have gone while the backend was answering.
            self._deks[slot] = _Cached(dek, kek_id, self._clock())
            self._deks.move_to_end(slot)
            self._trim()

    def intermediate(self, kek_id: str) -> Intermediate | None:
        return self._intermediates.get(kek_id)

    def keep_intermediate(self, kek_id: str, intermediate: Intermediate) -> None:
        if kek_id in self._served and (intermediate.wrapped or kek_id not in self._intermediates):
            self._intermediates[kek_id] = intermediate

    async def share_miss(
        self, slot: Slot, deadline: Deadline, unwrap: Callable[[Deadline], Coroutine[Any, Any, bytes]]
    ) -> bytes:
        """Callers of one slot share one unwrap. It outlives them, so that a slow backend still fills the cache."""
        if slot in self._misses:
            task, shared = self._misses[slot]
            shared.at = max(shared.at, deadline.at)
        else:
            shared = Deadline(deadline.at)
            task = asyncio.create_task(unwrap(shared))
            self._misses[slot] = task, shared
            task.add_done_callback(lambda _: self._end_miss(slot))
        return await asyncio.shield(task)

    def report(self) -> CacheReport:
        return CacheReport(len(self._deks), self._size, self._hit_count, self._miss_count)

    def _end_miss(self, slot: Slot) -> None:
        task, _ = self._misses.pop(slot)
        if not task.cancelled():
            task.exception()  # Marks it as seen, in case every caller has left.

    def _expired(self, cached: _Cached) -> bool:
        return self._ttl is not None and self._clock() - cached.stored >= self._ttl

    def _drop(self, unwanted: Callable[[_Cached], bool]) -> None:
        for slot in [slot for slot, cached in self._deks.items() if unwanted(cached)]:
            del self._deks[slot]

    def _trim(self) -> None:
        while len(self._deks) > self._size:
            self._deks.popitem(last=False)
