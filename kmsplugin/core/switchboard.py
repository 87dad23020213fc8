"""Which config's backends are serving, and what follows from each change in their state."""

from collections.abc import Sequence
from typing import NamedTuple

from kmsplugin.core import messages
from kmsplugin.core.backend import Backend
from kmsplugin.core.errors import ConfigError, Unavailable
from kmsplugin.core.lineup import Lineup
from kmsplugin.core.memory import Memory
from kmsplugin.core.monitor import Monitor, Shared
from kmsplugin.core.policy import Hooks, Policy
from kmsplugin.core.state import BackendState


class Status(NamedTuple):
    healthz: str
    key_id: str


class Switchboard:
    """Owns the lineup that serves and any that waits to, and keeps memory, Status and the log in step with them."""

    def __init__(self, backends: Sequence[Backend], policy: Policy, hooks: Hooks) -> None:
        self.memory = Memory(hooks.clock)
        self.shared = Shared(hooks, self.memory, {}, self._on_step)
        self.serving = Lineup(backends, policy, self.shared, None)
        self.status = Status(self.serving.writer.cause, "")
        self.writing_since = hooks.clock()
        self._waiting: list[Lineup] = []
        self._logged: dict[str, tuple[object, ...]] = {}
        self._started = False

    async def start(self) -> None:
        await self.serving.start()
        if conflict := self.serving.conflict():
            raise ConfigError(conflict)
        self._started = True
        self._follow_config()

    def prepare(self, backends: Sequence[Backend], policy: Policy) -> Lineup:
        """Makes a lineup beside the one that serves. Start it, and hand it to `switch` or to `abandon`."""
        self._waiting.append(Lineup(backends, policy, self.shared, self.serving))
        return self._waiting[-1]

    def switch(self, lineup: Lineup) -> Lineup:
        """Returns the old lineup, to be stopped. Raises ConfigError if the new is wrong, Unavailable if not ready."""
        if conflict := lineup.conflict():
            raise ConfigError(conflict)
        if cause := lineup.worse_than(self.serving):
            raise Unavailable(cause)
        old, self.serving = self.serving, lineup
        self._waiting.remove(lineup)
        if dropped := sorted(old.kek_ids - lineup.kek_ids):
            messages.log_dropped(dropped)
        # A backend with new settings may open less than before, and the cache must not hide that.
        kept = [monitor.backend for monitor in lineup.monitors]
        self.memory.forget_deks({kek for each in old.monitors if each.backend not in kept for kek in each.state.keks})
        self._follow_config()
        return old

    def abandon(self, lineup: Lineup) -> None:
        self._waiting.remove(lineup)
        self._follow_config()

    def _follow_config(self) -> None:
        policy = self.serving.policy
        self.memory.configure(policy.cache_size, policy.cache_ttl, hierarchy=policy.hierarchy)
        self._follow_states()

    def _on_step(self, monitor: Monitor, before: BackendState) -> None:
        if monitor in self.serving.monitors:
            messages.log_key_changes(monitor.name, before, monitor.state)
        self._follow_states()

    def _follow_states(self) -> None:
        serving, writer = self.serving, self.serving.writer
        # A waiting lineup counts too, since it derives its keys ahead of its turn.
        monitors = (monitor for lineup in (serving, *self._waiting) for monitor in lineup.monitors)
        self.memory.serve_only(frozenset(kek for monitor in monitors for kek in monitor.state.served))
        self.memory.forget_expired()
        key_id = serving.policy.key_id(writer.state.active) if writer.state.active else ""
        if key_id != self.status.key_id:
            self.writing_since = self.shared.hooks.clock()
        self.status = Status(writer.cause if writer.state.health == "failed" else "ok", key_id)
        for monitor in serving.monitors if self._started else ():
            writing = key_id if monitor is writer else None
            if self._logged.get(monitor.name) != (now := (monitor.state.health, monitor.state.cause, writing)):
                self._logged[monitor.name] = now
                messages.log_health(monitor.report(), writing)
                self.shared.hooks.on_health_change()
