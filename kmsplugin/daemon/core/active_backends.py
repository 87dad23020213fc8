"""Which config's backends are serving, and what follows from each change in their state."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from kmsplugin.daemon.core.backend import Backend
from kmsplugin.daemon.core.backend_set import BackendSet
from kmsplugin.daemon.core.memory import KeyCache
from kmsplugin.daemon.core.monitor import Monitor, SharedState
from kmsplugin.daemon.core.policy import Hooks, Policy
from kmsplugin.daemon.core.report import BackendReport
from kmsplugin.daemon.core.state import BackendState, lost_keys, replaced_key
from kmsplugin.daemon.errors import ConfigError, Unavailable

log = logging.getLogger("kmsplugin")
_LEVELS = {"ok": logging.INFO, "degraded": logging.WARNING, "failed": logging.ERROR}


class Status(NamedTuple):
    healthz: str
    key_id: str


class ActiveBackends:
    """The backend set that is serving, and any that a reload is preparing.

    After each change in a backend's state it updates the key cache, the answer to Status, and the log.
    """

    def __init__(self, backends: Sequence[Backend], policy: Policy, hooks: Hooks) -> None:
        self.memory = KeyCache(hooks.clock)
        self.shared = SharedState(hooks, self.memory, {}, self._on_step)
        self.serving = BackendSet(backends, policy, self.shared, None)
        self.status = Status(self.serving.writer.cause, "")
        self.writing_since = hooks.clock()
        self._waiting: list[BackendSet] = []
        self._logged: dict[str, tuple[object, ...]] = {}
        self._started = False

    async def start(self) -> None:
        await self.serving.start()
        if conflict := self.serving.conflict():
            raise ConfigError(conflict)
        self._started = True
        self._follow_config()

    def prepare(self, backends: Sequence[Backend], policy: Policy, lent: Sequence[Backend] = ()) -> BackendSet:
        """Makes a backend set beside the one that serves. Start it, and hand it to `switch` or to `abandon`."""
        self._waiting.append(BackendSet(backends, policy, self.shared, self.serving, lent))
        return self._waiting[-1]

    def switch(self, backend_set: BackendSet) -> BackendSet:
        """Returns the old set, to be stopped. Raises ConfigError if the new one is wrong, Unavailable if not ready."""
        if conflict := backend_set.conflict():
            raise ConfigError(conflict)
        if cause := backend_set.reason_to_keep(self.serving):
            raise Unavailable(cause)
        if kek_id := backend_set.dropped_key(self.serving):
            message = f"it lacks {kek_id}, which encrypts now, so what was just written could no longer be read"
            if any(not monitor.state.answered for monitor in backend_set.configured):
                raise Unavailable(f"{message}, unless a backend that has not answered yet holds it")
            raise ConfigError(
                message, "put the earlier config back, and change keys with `kmsplugin migrate --to FILE`"
            )
        old, self.serving = self.serving, backend_set
        self._waiting.remove(backend_set)
        if dropped := sorted(old.kek_ids - backend_set.kek_ids):
            message = "the new config leaves these keys out, so whatever is still stored under them cannot be read"
            log.warning(message, extra={"event": "keys_dropped", "key_ids": dropped})
        # A backend with new settings may open less than before, and the cache must not hide that.
        kept = [monitor.backend for monitor in backend_set.monitors]
        self.memory.forget_deks({kek for each in old.monitors if each.backend not in kept for kek in each.state.keks})
        self._follow_config()
        return old

    def abandon(self, backend_set: BackendSet) -> None:
        self._waiting.remove(backend_set)
        self._follow_config()

    def _follow_config(self) -> None:
        policy = self.serving.policy
        self.memory.configure(policy.cache_size, policy.cache_ttl, hierarchy=policy.hierarchy)
        self._follow_states()

    def _on_step(self, monitor: Monitor, before: BackendState) -> None:
        if monitor in self.serving.monitors:
            _log_key_changes(monitor.name, before, monitor.state)
        self._follow_states()

    def _follow_states(self) -> None:
        serving, writer = self.serving, self.serving.writer
        # A set that is waiting counts too, since it derives its intermediate keys before it serves.
        monitors = (monitor for backend_set in (serving, *self._waiting) for monitor in backend_set.monitors)
        self.memory.serve_only(frozenset(kek for monitor in monitors for kek in monitor.state.served))
        self.memory.forget_expired()
        key_id = serving.policy.key_id(writer.state.active) if writer.state.active else ""
        if key_id != self.status.key_id:
            self.writing_since = self.shared.hooks.clock()
        self.status = Status("ok" if writer.state.serves else writer.cause, key_id)
        for monitor in serving.monitors if self._started else ():
            writing = key_id if monitor is writer else None
            if self._logged.get(monitor.name) != (now := (monitor.state.health, monitor.state.cause, writing)):
                self._logged[monitor.name] = now
                _log_health(monitor.report(), writing)
                self.shared.hooks.on_health_change()


def _log_key_changes(backend: str, before: BackendState, after: BackendState) -> None:
    extra = {"backend": backend}
    if lost := sorted(after.lost - before.lost):
        log.error(lost_keys(backend, lost, after), extra={**extra, "event": "keys_lost", "key_ids": lost})
    elif gone := sorted(before.keks.keys() - after.keks.keys()):
        log.info("old keys were retired", extra={**extra, "event": "keys_retired", "key_ids": gone})
    elif before.candidate and after.candidate and after.candidate.version < before.candidate.version:
        log.error(
            f"the active key went back from {before.candidate.id} to {after.candidate.id}, and no key was lost; "
            "run `kmsplugin reencrypt` to re-encrypt every object with it",
            extra={**extra, "event": "key_went_back"},
        )
    for kek_id in sorted(after.replaced - before.replaced):
        log.error(replaced_key(kek_id), extra={**extra, "event": "key_replaced", "key_ids": [kek_id]})


def _log_health(backend: BackendReport, key_id: str | None) -> None:
    log.log(
        _LEVELS[backend.state],
        f"{backend.name} is {backend.state}" + (f": {backend.cause}" if backend.cause else ""),
        extra={
            "event": "state",
            "backend": backend.name,
            "state": backend.state,
            "cause": backend.cause,
            "grace_left_seconds": backend.grace_left_seconds and round(backend.grace_left_seconds),
            "key_id": key_id,
        },
    )
