"""Status, Encrypt and Decrypt. All of it runs on one event loop, and only a miss leaves it."""

import asyncio
import logging
from collections.abc import Sequence
from typing import NamedTuple

from kmsplugin.core import envelope
from kmsplugin.core.backend import Backend
from kmsplugin.core.cache import DekCache, Slot
from kmsplugin.core.envelope import MAX_CIPHERTEXT, MAX_PLAINTEXT, Direct, Hierarchical, WrappedDek
from kmsplugin.core.errors import BadCiphertext, BadPlaintext, ConfigError, NoWritingKey, Unavailable, UnknownKey
from kmsplugin.core.keyset import KeySet, Route
from kmsplugin.core.missing import MissingKeys, missing_key
from kmsplugin.core.policy import Hooks, Policy
from kmsplugin.core.report import Report, State

log = logging.getLogger("kmsplugin")

FIRST_ANSWER_PATIENCE = 2.0
_TICK = 0.25
_LEVELS = {"ok": logging.INFO, "degraded": logging.WARNING, "failed": logging.ERROR}


class Status(NamedTuple):
    healthz: str
    key_id: str


class KeyService:
    def __init__(self, backends: Sequence[Backend], policy: Policy, hooks: Hooks) -> None:
        self._hooks = hooks
        self._keys = KeySet(backends, policy, hooks, None)
        self._cache = DekCache(hooks.clock)
        self._misses: dict[Slot, asyncio.Task[bytes]] = {}
        self._usable: frozenset[str] = frozenset()
        self._logged: dict[str, tuple[object, ...]] = {}
        self._ticker: asyncio.Task[None] | None = None
        self._missing = MissingKeys(hooks.clock)
        self._writing_since = "", hooks.clock()

    async def start(self) -> None:
        await self._keys.start(FIRST_ANSWER_PATIENCE)
        if conflict := self._keys.conflict():
            raise ConfigError(conflict)
        self._adopt(self._keys)
        self._ticker = asyncio.create_task(self._tick())

    def stop(self) -> None:
        self._keys.stop()
        if self._ticker:
            self._ticker.cancel()

    async def prepare(self, backends: Sequence[Backend], policy: Policy) -> KeySet:
        """Starts a new configuration beside the one that serves. Hand it to `switch`, or stop it."""
        keys = KeySet(backends, policy, self._hooks, self._keys)
        try:
            await keys.start(FIRST_ANSWER_PATIENCE)
        except asyncio.CancelledError:
            keys.stop()
            raise
        return keys

    def switch(self, keys: KeySet) -> None:
        """Raises ConfigError if the new configuration is wrong, and Unavailable if it is not ready."""
        if conflict := keys.conflict():
            raise ConfigError(conflict)
        if cause := keys.worse_than(self._keys):
            raise Unavailable(cause)
        self._keys.stop()
        self._adopt(keys)

    def status(self) -> Status:
        writer = self._keys.writer
        active = writer.view.active
        return Status(
            writer.cause if writer.state == "failed" else "ok", self._keys.policy.key_id(active) if active else ""
        )

    def report(self) -> Report:
        backends = tuple(link.report() for link in self._keys.links)
        state: State = backends[0].state
        if state == "ok" and any(backend.state != "ok" for backend in backends):
            state = "degraded"
        healthz, key_id = self.status()
        hierarchy, warnings = self._keys.policy.hierarchy, tuple(self._keys.warnings())
        missing = self._missing.recent(self._keys.knows)
        return Report(
            state,
            healthz,
            key_id,
            hierarchy,
            backends,
            self._cache.report(),
            warnings + tuple(map(missing_key, missing)),
            missing_key_ids=missing,
            key_active_seconds=self._hooks.clock() - self._writing_since[1],
        )

    async def refresh(self) -> None:
        await asyncio.gather(*(link.refresh() for link in self._keys.links))

    async def encrypt(self, dek: bytes) -> WrappedDek:
        if not 1 <= len(dek) <= MAX_PLAINTEXT:
            raise BadPlaintext(f"a plaintext has 1 to {MAX_PLAINTEXT} bytes, and this has {len(dek)}")
        keys = self._keys
        link = keys.writer
        view, kek = link.view, link.view.active
        if view.keyless and not link.failing:
            raise NoWritingKey(link.cause)
        if kek is None or link.closed or (keys.policy.hierarchy and view.carried is None):
            raise Unavailable(link.cause)
        key_id = keys.policy.key_id(kek)
        if view.carried is not None:
            ciphertext = Hierarchical.seal(view.intermediates[kek.id], view.carried, key_id, dek).encode()
        else:
            try:
                blob = await link.call("wrap", lambda: link.backend.wrap(kek, dek, Direct.aad(key_id)))
            except UnknownKey as error:
                raise NoWritingKey(str(error)) from None
            ciphertext = Direct(blob).encode()
        if len(ciphertext) > MAX_CIPHERTEXT:
            raise NoWritingKey(f"{kek.id} makes ciphertexts over the apiserver's {MAX_CIPHERTEXT} bytes")
        wrapped = WrappedDek(key_id, ciphertext)
        self._remember(wrapped, kek.id, dek)
        return keys.policy.recovery.annotate(wrapped, dek) if keys.policy.recovery else wrapped

    def cached(self, key_id: str, ciphertext: bytes) -> bytes | None:
        """The first step of a Decrypt. On None, go on to `decrypt`."""
        for link in self._keys.links:
            if link.grace_left == 0:
                self._settle()  # It may have run out since the last tick.
        return self._cache.get((key_id, ciphertext))

    async def decrypt(self, wrapped: WrappedDek) -> bytes:
        try:
            route = await self._keys.find(wrapped)
        except UnknownKey:
            self._missing.note(wrapped)
            raise
        if (dek := self._open_in_memory(route, wrapped)) is not None:
            self._remember(wrapped, route.kek.id, dek)
            return dek
        slot = wrapped.key_id, wrapped.ciphertext
        miss = self._misses.get(slot)
        if miss is None:
            miss = self._misses[slot] = asyncio.create_task(self._fill(route, wrapped))
            miss.add_done_callback(lambda task: self._end_miss(slot, task))
        # The miss outlives a caller that gives up, so a slow backend still fills the cache for the retry.
        await asyncio.wait([miss])
        return miss.result()

    async def prove(self, wrapped: WrappedDek) -> bytes:
        """Opens a DEK with no help from memory, as a daemon that has just started would have to."""
        return await self._open(await self._keys.find(wrapped), wrapped)

    def _open_in_memory(self, route: Route, wrapped: WrappedDek) -> bytes | None:
        key = route.link.view.intermediates.get(route.kek.id)
        if key is None or route.adopter or route.link.closed:
            return None
        form = envelope.decode(wrapped.ciphertext)
        if isinstance(form, Direct):
            return None
        try:
            return form.unseal(key, wrapped.key_id)
        except BadCiphertext:
            if route.link.failing:
                raise
            return None  # The KEK has the last word, through the key that the ciphertext carries.

    async def _open(self, route: Route, wrapped: WrappedDek) -> bytes:
        link, kek, adopter = route.link, route.kek, route.adopter
        if link.closed:
            raise Unavailable(link.cause)
        if adopter is not None:
            return await link.call("unwrap", lambda: adopter.open_adopted(kek, wrapped))
        form = envelope.decode(wrapped.ciphertext)
        if isinstance(form, Direct):
            aad = Direct.aad(wrapped.key_id)
            return await link.call("unwrap", lambda: link.backend.unwrap(kek, form.wrapped, aad))
        aad = envelope.carried_aad(kek.id)
        key = await link.call("unwrap", lambda: link.backend.unwrap(kek, form.carried, aad))
        dek = form.unseal(key, wrapped.key_id)
        link.remember(kek, key)
        return dek

    async def _fill(self, route: Route, wrapped: WrappedDek) -> bytes:
        dek = await self._open(route, wrapped)
        self._remember(wrapped, route.kek.id, dek)
        return dek

    def _end_miss(self, slot: Slot, task: asyncio.Task[bytes]) -> None:
        del self._misses[slot]
        if not task.cancelled():
            task.exception()  # Marks it as seen, in case every caller has left.

    def _remember(self, wrapped: WrappedDek, kek_id: str, dek: bytes) -> None:
        if kek_id in self._usable:  # The key may have gone while the backend was answering.
            self._cache.put((wrapped.key_id, wrapped.ciphertext), kek_id, dek)

    def _adopt(self, keys: KeySet) -> None:
        before = {kek for link in self._keys.links for kek in link.view.keks}
        if dropped := sorted(before - {kek for link in keys.links for kek in link.view.keks}):
            log.warning(
                "the new config leaves these keys out; whatever is still stored under them is unreadable",
                extra={"event": "keys_dropped", "key_ids": dropped},
            )
        # A backend with new settings may open less than before, and the cache must not hide that.
        kept = [link.backend for link in keys.links]
        same = (link for link in self._keys.links if link.backend in kept)
        self._cache.keep_only(frozenset(kek for link in same for kek in link.view.keks))
        self._keys = keys
        self._cache.configure(keys.policy.cache_size, keys.policy.cache_ttl)
        for link in keys.links:
            link.on_change = self._on_change
        self._on_change()

    def _on_change(self) -> None:
        self._recount()
        self._cache.drop_expired()
        self._settle()

    def _recount(self) -> None:
        usable = frozenset(kek for link in self._keys.links if not link.closed for kek in link.view.keks)
        if not self._usable <= usable:
            self._cache.keep_only(usable)
        self._usable = usable

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            self._settle()

    def _settle(self) -> None:
        """Empties the memory of a backend whose grace has run out, and logs each change of state once."""
        key_id = self.status().key_id
        if key_id != self._writing_since[0]:
            self._writing_since = key_id, self._hooks.clock()
        for link in self._keys.links:
            if link.closed:
                link.enforce_grace()
                self._recount()
            state, writing = link.state, key_id if link.writes else None
            if self._logged.get(link.name) != (now := (state, link.view.cause, writing)):
                self._logged[link.name] = now
                self._hooks.on_change()
                log.log(
                    _LEVELS[state],
                    f"{link.name} is {state}" + (f": {link.view.cause}" if link.view.cause else ""),
                    extra={
                        "event": "state",
                        "backend": link.name,
                        "state": state,
                        "cause": link.view.cause,
                        "grace_left_seconds": link.grace_left and round(link.grace_left),
                        "key_id": writing,
                    },
                )
