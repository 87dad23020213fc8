"""Watches one backend. It is the only writer of that backend's state."""

import asyncio
import contextlib
import functools
import logging
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.core.backend import Backend, Kek
from kmsplugin.daemon.core.batching import Unwrapper
from kmsplugin.daemon.core.calls import BackendCaller, Deadline
from kmsplugin.daemon.core.memory import Intermediate, KeyCache
from kmsplugin.daemon.core.policy import Hooks, Policy
from kmsplugin.daemon.core.report import BackendReport, KeyReport
from kmsplugin.daemon.core.state import (
    BackendState,
    Event,
    Failed,
    Listed,
    Sampled,
    TimePassed,
    Worked,
    replaced_key,
    step,
)
from kmsplugin.daemon.errors import BadCiphertext, KmsError, Unavailable, UnknownKey
from kmsplugin.daemon.formats import envelope

T = TypeVar("T")
log = logging.getLogger("kmsplugin")

CANNOT_DERIVE = "this key cannot derive an intermediate key; use an AES key, or set key_hierarchy = false"
PROBE_AAD = b"kmsplugin/v1/probe"
_REFRESH_GAP = 0.5  # The least time between a refresh and one that a caller asks for.
_DERIVE_RETRY = 60.0
_LONGEST_RETRY = 30.0


class Sample(NamedTuple):
    """Something that a key is known to unwrap. It is no secret, and shows later whether the key is still the same."""

    wrapped: bytes
    aad: bytes


@dataclass(frozen=True)
class SharedState:
    """What the monitors of every config have in common, since it must outlast a reload."""

    hooks: Hooks
    memory: KeyCache
    samples: dict[str, Sample]  # By KEK id.
    on_step: Callable[["Monitor", BackendState], None]  # Is given the state before the step.


class Monitor:
    """Refreshes a backend's keys in the background, probes that they work, and times its grace."""

    def __init__(self, backend: Backend, name: str, state: BackendState, policy: Policy, shared: SharedState) -> None:
        self.backend = backend
        self.name = name
        self.state = state
        on_call, limit = functools.partial(shared.hooks.on_backend_call, name), 2 * backend.timeout
        self.requests = BackendCaller(backend.max_calls, limit, on_call)
        self.unwrapper = Unwrapper(backend, self.requests)
        # The refresh has slots of its own, so that stuck requests cannot hide a backend's return.
        self._refreshes = BackendCaller(2, limit, on_call)
        self._policy, self._shared, self._clock = policy, shared, shared.hooks.clock
        self._task: asyncio.Task[None] | None = None
        self._grace_timer: asyncio.TimerHandle | None = None
        self._wake = asyncio.Event()
        self._next_refresh = asyncio.Event()
        self._asked = self._derive_after = -float("inf")
        self._wraps = not state.writes or state.active is not None  # Whether its right to wrap has been seen.

    @property
    def cause(self) -> str:
        return f"{self.name}: {self.state.cause}"

    def start(self) -> None:
        self._task = asyncio.create_task(self._keep_fresh())
        self._time_grace()

    async def stop(self) -> None:
        """Wakes whoever waits for a refresh, and returns once the backend's calls have ended."""
        for pending in (self._task, self._grace_timer):
            if pending is not None:
                pending.cancel()
        self._next_refresh.set()
        await self.unwrapper.drain()
        await asyncio.gather(self.requests.drain(), self._refreshes.drain())

    async def refresh(self) -> None:
        """Returns once a refresh that began after this call has ended, or the monitor has stopped."""
        self._asked = self._clock()
        self._wake.set()
        await self._next_refresh.wait()

    def asked_within(self, seconds: float) -> bool:
        return self._clock() - self._asked < seconds

    def refresh_after_failure(self, operation: str) -> None:
        """A request has failed through no fault of its own, so look at the backend now."""
        self._wraps &= operation != "wrap"
        self._wake.set()

    def report(self) -> BackendReport:
        state = self.state
        grace_left = None if state.closes_at is None else max(0.0, state.closes_at - self._clock())
        keys = tuple(KeyReport.of(kek, state.active) for kek in state.keks.values())
        return BackendReport(
            self.name,
            state.writes,
            state.health,
            state.cause,
            grace_left,
            state.credential_expires,
            keys,
            self.backend.shared,
            only_in_memory=state.only_in_memory,
            credential_warning=state.credential_warning,
            code=state.code,
        )

    def _apply(self, event: Event) -> None:
        before, self.state = self.state, step(self.state, event, self._clock())
        self._time_grace()
        self._shared.on_step(self, before)

    def _time_grace(self) -> None:
        if self._grace_timer is not None:
            self._grace_timer.cancel()
        if (closes_at := self.state.closes_at) is not None and not self.state.closed:
            self._grace_timer = asyncio.get_running_loop().call_later(
                closes_at - self._clock(), self._apply, TimePassed()
            )

    async def _keep_fresh(self) -> None:
        loop, retry = asyncio.get_running_loop(), 1.0
        while True:
            started = loop.time()
            self._wake.clear()
            done, self._next_refresh = self._next_refresh, asyncio.Event()
            try:
                pause, retry = await self._refresh(), 1.0
            except KmsError as error:
                self._apply(Failed(str(error), error.code))
                pause, retry = min(retry, self._policy.refresh_interval), min(2 * retry, _LONGEST_RETRY)
            finally:
                done.set()
            await self._derive_others()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._wake.wait()
                await asyncio.sleep(started + _REFRESH_GAP - loop.time())

    async def _refresh(self) -> float:
        """Returns the seconds until the next refresh is due."""
        listing = await self._call("list", self.backend.list_keys)
        self._apply(Listed(listing))
        kek = self.state.candidate
        for other in self.state.keks.values():
            if other != kek and (other.id in self.state.replaced or not other.id_shows_material):
                with contextlib.suppress(UnknownKey):
                    await self._opens_sample(other)
        if not self.state.writes:
            self._apply(Worked(await self._probe_reader()))
        elif isinstance(listing.writer, Unavailable):
            raise listing.writer
        elif kek is None:
            self._apply(Worked(None))
        else:
            await self._prove_writer(kek)
        return max(0.05, min(self._policy.refresh_interval, listing.refresh_within or float("inf")))

    async def _prove_writer(self, kek: Kek) -> None:
        known = self._shared.memory.intermediate(kek.id)
        # Side by side, since a start waits for both.
        proof, made = await asyncio.gather(
            self._round_trip(kek), self._writing_intermediate(kek, known), return_exceptions=True
        )
        if isinstance(proof, BaseException):
            raise proof
        if isinstance(made, BaseException):
            raise made
        # The cache takes secrets only of a backend that is not closed, so this order matters. Nothing runs in between.
        self._apply(Worked(kek))
        if made is not None:
            self._shared.memory.keep_intermediate(kek.id, made)

    async def _round_trip(self, kek: Kek) -> None:
        if kek.id not in self._shared.samples or not self._wraps:
            plaintext = secrets.token_bytes(32)
            wrapped = await self._call("wrap", lambda: self.backend.wrap(kek, plaintext, PROBE_AAD))
            self._wraps = True
            # An earlier sample stays: a new one would open with new material too, and hide that the old is gone.
            self._shared.samples.setdefault(kek.id, Sample(wrapped, PROBE_AAD))
        if not await self._opens_sample(kek):
            raise Unavailable(replaced_key(kek.id), code=Code.KEY_REPLACED)

    async def _probe_reader(self) -> Kek | None:
        """Has a backend that only reads use its right to unwrap. Returns the key that it showed to exist."""
        kek = self.state.candidate or max(self.state.keks.values(), key=lambda each: each.version, default=None)
        if kek is None:
            return None

        def refuses_noise() -> None:
            # It may not wrap, so there may be nothing that opens. Being told so takes the same right.
            with contextlib.suppress(BadCiphertext):
                self.backend.unwrap(kek, secrets.token_bytes(60), PROBE_AAD)

        try:
            await (self._opens_sample(kek) if kek.id in self._shared.samples else self._call("unwrap", refuses_noise))
        except UnknownKey:
            return None
        return kek

    async def _opens_sample(self, kek: Kek) -> bool:
        if (sample := self._shared.samples.get(kek.id)) is None:
            return True
        opened = True
        try:
            await self._call("unwrap", lambda: self.backend.unwrap(kek, *sample))
        except BadCiphertext:
            opened = False
        if opened == (kek.id in self.state.replaced):
            self._apply(Sampled(kek.id, opened))
        return opened

    async def _writing_intermediate(self, kek: Kek, known: Intermediate | None) -> Intermediate | None:
        if not self._policy.hierarchy:
            return None
        if known is not None and known.wrapped is not None:
            return known
        if not kek.derivable:
            raise Unavailable(CANNOT_DERIVE)
        key, aad = await self._derive(kek), envelope.carried_aad(kek.id)
        return Intermediate(key, await self._call("wrap", lambda: self.backend.wrap(kek, key, aad)))

    async def _derive_others(self) -> None:
        """Best effort: a DEK whose intermediate key is not in memory still opens through the KEK."""
        if not self._policy.hierarchy or self.state.failing or self._clock() < self._derive_after:
            return
        for kek in sorted(self.state.keks.values(), key=lambda kek: -kek.version):
            if kek.derivable and kek.id not in self.state.replaced and not self._shared.memory.intermediate(kek.id):
                try:
                    self._shared.memory.keep_intermediate(kek.id, Intermediate(await self._derive(kek)))
                except KmsError as error:
                    self._derive_after = self._clock() + _DERIVE_RETRY
                    message = f"DEKs under {kek.id} will need the backend: {error}"
                    log.warning(message, extra={"event": "derive_failed", "backend": self.name})
                    return
                if self._wake.is_set():
                    return

    async def _derive(self, kek: Kek) -> bytes:
        return envelope.intermediate_key(await self._call("derive", lambda: self.backend.derive(kek)), kek.id)

    async def _call(self, operation: str, work: Callable[[], T]) -> T:
        return await self._refreshes.call(operation, work, Deadline.after(self.backend.timeout))
