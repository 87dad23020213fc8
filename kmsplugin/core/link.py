"""The daemon's link to one backend: its bounded calls, its background refresh and its state."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from kmsplugin.core import envelope
from kmsplugin.core.backend import Backend, Kek
from kmsplugin.core.errors import BadCiphertext, Denied, KmsError, NoWritingKey, Unavailable, UnknownKey
from kmsplugin.core.lane import Lane
from kmsplugin.core.policy import Hooks, Policy
from kmsplugin.core.report import BackendReport, KeyReport, State
from kmsplugin.core.view import View

T = TypeVar("T")
log = logging.getLogger("kmsplugin")

CALLS_IN_FLIGHT = 8
REFRESH_GAP = 0.5  # The least time between a refresh and one that a caller asks for.
PROBE_AAD = b"kmsplugin/v1/probe"
CANNOT_DERIVE = "this key cannot derive an intermediate key; use an AES key, or set key_hierarchy = false"
_DERIVE_RETRY = 60.0
_LONGEST_RETRY = 30.0
_OUTCOMES = {Denied: "denied", UnknownKey: "unknown_key", BadCiphertext: "bad_ciphertext"}


class Link:
    def __init__(self, backend: Backend, name: str, policy: Policy, hooks: Hooks, *, writes: bool, view: View) -> None:
        self.backend = backend
        self.name = name
        self.writes = writes
        self.view = view
        self.on_change: Callable[[], None] = lambda: None
        self._policy = policy
        self._hooks = hooks
        self._calls = Lane(CALLS_IN_FLIGHT)
        # The refresh has a lane of its own, so that stuck misses cannot hide a backend's return.
        self._checks = Lane(2)
        self._wake = asyncio.Event()
        self._next_refresh = asyncio.Event()
        self._asked = -float("inf")
        self._derive_after = -float("inf")
        self._probe: tuple[str, bytes] | None = None

    @property
    def grace_left(self) -> float | None:
        since = self.view.failing_since
        if since is None or not self.view.answered:
            return None
        return max(0.0, since + self._policy.outage_grace - self._hooks.clock())

    @property
    def closed(self) -> bool:
        """Whether it has failed closed, or never answered."""
        return not self.view.answered or self.grace_left == 0

    @property
    def failing(self) -> bool:
        return not self.view.answered or self.view.failing_since is not None

    @property
    def state(self) -> State:
        if self.closed or (self.writes and self.view.active is None):
            return "failed"
        return "degraded" if self.failing else "ok"

    @property
    def cause(self) -> str:
        return f"{self.name}: {self.view.cause}"

    def report(self) -> BackendReport:
        view = self.view
        keys = tuple(KeyReport.of(kek, view.active) for kek in view.keks.values())
        return BackendReport(
            self.name,
            self.writes,
            self.state,
            view.cause,
            self.grace_left,
            view.credential_expires,
            keys,
            self.backend.shared,
        )

    async def call(self, operation: str, work: Callable[[], T]) -> T:
        """Calls the backend for a request. A failure that is not the request's brings on a refresh."""
        try:
            return await self._run(self._calls, operation, work)
        except (Unavailable, UnknownKey, NoWritingKey) as error:
            if operation == "wrap":
                self._probe = None
            self._wake.set()
            raise type(error)(f"{self.name}: {error}") from None

    async def refresh(self) -> None:
        """Returns once a refresh that began after this call has ended. Callers share it."""
        done = self._next_refresh
        self._asked = self._hooks.clock()
        self._wake.set()
        await done.wait()

    def asked_within(self, seconds: float) -> bool:
        return self._hooks.clock() - self._asked < seconds

    def remember(self, kek: Kek, intermediate: bytes) -> None:
        if self._policy.hierarchy and not self.closed and kek.id not in self.view.intermediates:
            self.view = self.view.with_intermediate(kek, intermediate)

    def enforce_grace(self) -> None:
        if self.closed and self.view.intermediates:
            self.view = self.view.without_secrets()

    async def keep_fresh(self) -> None:
        loop = asyncio.get_running_loop()
        retry = 1.0
        while True:
            started = loop.time()
            self._wake.clear()
            done, self._next_refresh = self._next_refresh, asyncio.Event()
            try:
                pause = await self._refresh()
                retry = 1.0
            except KmsError as error:
                self._fail(str(error))
                pause, retry = min(retry, self._policy.refresh_interval), min(2 * retry, _LONGEST_RETRY)
            self.on_change()
            done.set()
            await self._derive_others()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._wake.wait()
                await asyncio.sleep(started + REFRESH_GAP - loop.time())

    async def _refresh(self) -> float:
        """Returns the seconds until the next refresh is due."""
        listing = await self._run(self._checks, "list", self.backend.list_keys)
        before, self.view = self.view, self.view.listed(listing)
        self._log_losses(before, listing.active)
        if before.keks.keys() - self.view.keks.keys():
            if self.writes and self.view.active is None:
                self.view = replace(self.view, cause="its active key is gone")
            self.on_change()
        if not self.writes:
            self.view = replace(self.view, active=listing.active, cause="", failing_since=None)
        elif isinstance(listing.writer, NoWritingKey):
            self.view = replace(self.view, active=None, carried=None, cause=str(listing.writer), failing_since=None)
        else:
            await self._activate(listing.require_active())
        return max(0.05, min(self._policy.refresh_interval, listing.refresh_within or float("inf")))

    def _fail(self, cause: str) -> None:
        since = self._hooks.clock() if self.view.failing_since is None else self.view.failing_since
        self.view = replace(self.view, cause=cause, failing_since=since)
        self.enforce_grace()

    async def _activate(self, kek: Kek) -> None:
        if self._policy.hierarchy and (self.view.carried is None or self.view.active != kek):
            # Side by side, since a start waits for both.
            proof, made = await asyncio.gather(self._prove(kek), self._carry(kek), return_exceptions=True)
            if isinstance(proof, BaseException):
                raise proof
            if isinstance(made, BaseException):
                raise made
            key, carried = made
            self.view = replace(self.view.with_intermediate(kek, key), carried=carried)
        else:
            await self._prove(kek)
            if self._policy.hierarchy and self.view.carried is None:
                await self._activate(kek)  # The grace ran out while the backend was answering.
        self.view = replace(self.view, active=kek, cause="", failing_since=None)

    async def _carry(self, kek: Kek) -> tuple[bytes, bytes]:
        """The intermediate key, and the same wrapped by the KEK."""
        if not kek.derivable:
            raise Unavailable(CANNOT_DERIVE)
        key, aad = await self._derive(kek), envelope.carried_aad(kek.id)
        return key, await self._run(self._checks, "wrap", lambda: self.backend.wrap(kek, key, aad))

    async def _prove(self, kek: Kek) -> None:
        """Unwraps a probe. It is kept between refreshes, so new material under an old id shows too."""
        probe = self._probe
        if probe is None or probe[0] != kek.id:
            plaintext = secrets.token_bytes(32)
            wrapped = await self._run(self._checks, "wrap", lambda: self.backend.wrap(kek, plaintext, PROBE_AAD))
            probe = self._probe = kek.id, wrapped
        try:
            await self._run(self._checks, "unwrap", lambda: self.backend.unwrap(kek, probe[1], PROBE_AAD))
        except BadCiphertext:
            self._probe = None
            self.view = self.view.without_secrets()
            raise Unavailable(
                f"{kek.id} does not open what it wrapped; if its material was replaced, restore it"
            ) from None

    async def _derive(self, kek: Kek) -> bytes:
        derived = await self._run(self._checks, "derive", lambda: self.backend.derive(kek))
        return envelope.intermediate_key(derived, kek.id)

    async def _derive_others(self) -> None:
        """Best effort: a DEK whose intermediate key is not in memory still opens through the KEK."""
        if not self._policy.hierarchy or self.failing or self._hooks.clock() < self._derive_after:
            return
        for kek in sorted(self.view.keks.values(), key=lambda kek: -kek.version):
            if kek.derivable and kek.id not in self.view.intermediates:
                try:
                    self.remember(kek, await self._derive(kek))
                except KmsError as error:
                    self._derive_after = self._hooks.clock() + _DERIVE_RETRY
                    log.warning(
                        f"DEKs under {kek.id} will need the backend: {error}",
                        extra={"event": "derive_failed", "backend": self.name},
                    )
                    return
                if self._wake.is_set():
                    return

    async def _run(self, lane: Lane, operation: str, work: Callable[[], T]) -> T:
        # A backend ends its own requests. This limit is for one that fails to.
        limit = 2 * self.backend.timeout
        started, outcome = self._hooks.clock(), "unavailable"
        try:
            async with asyncio.timeout(limit):
                result = await lane.run(work)
            outcome = "ok"
            return result
        except TimeoutError:
            raise Unavailable(f"no answer in {limit:g}s") from None
        except KmsError as error:
            outcome = _OUTCOMES.get(type(error), outcome)
            raise
        finally:
            self._hooks.on_backend_call(self.name, operation, outcome, self._hooks.clock() - started)

    def _log_losses(self, before: View, active: Kek | None) -> None:
        extra = {"backend": self.name}
        gone = sorted(before.keks.keys() - self.view.keks.keys())
        if lost := sorted(self.view.lost - before.lost):
            log.error(lost_keys(self.name, lost), extra={**extra, "event": "keys_lost", "key_ids": lost})
        elif gone:
            log.info("old keys were retired", extra={**extra, "event": "keys_retired", "key_ids": gone})
        elif before.active and active and active.version < before.active.version:
            log.error(
                f"the active key went back from {before.active.id} to {active.id}, and no key was lost; "
                "run `kmsplugin reencrypt` to bring every object under it",
                extra={**extra, "event": "key_went_back"},
            )


def lost_keys(backend: str, ids: list[str]) -> str:
    return (
        f"{backend} no longer has {', '.join(ids)}; restore what was lost, "
        "or run `kmsplugin reencrypt` before any apiserver restarts"
    )
