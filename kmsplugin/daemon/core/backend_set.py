"""The backends of one config, in their order, each with its monitor."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.core.backend import Backend
from kmsplugin.daemon.core.monitor import Monitor, SharedState
from kmsplugin.daemon.core.policy import Policy
from kmsplugin.daemon.core.report import Notice
from kmsplugin.daemon.core.state import BackendState, Reloaded, lost_keys, replaced_key, step

FIRST_ANSWER_TIMEOUT = 2.0


class BackendSet:
    """The first backend encrypts new data, and all of them decrypt. A reload starts a second set beside this one."""

    def __init__(
        self,
        backends: Sequence[Backend],
        policy: Policy,
        shared: SharedState,
        earlier: "BackendSet | None",
        lent: Sequence[Backend] = (),
    ) -> None:
        """`lent` are backends that the config does not have, and that a restart would lose."""
        self.policy = policy
        configured, backends = len(backends), [*backends, *lent]
        names = unique_names([backend.name for backend in backends])
        self.monitors = tuple(
            Monitor(backend, name, _first_state(backend, at == 0, policy, shared, earlier), policy, shared)
            for at, (backend, name) in enumerate(zip(backends, names, strict=True))
        )
        self.writer, self.configured = self.monitors[0], self.monitors[:configured]

    @property
    def kek_ids(self) -> set[str]:
        return {kek_id for monitor in self.monitors for kek_id in monitor.state.keks}

    async def start(self) -> None:
        """Waits a little for the first answers. A backend that is down must not hold up the socket."""
        waiting = [asyncio.create_task(monitor.refresh()) for monitor in self.monitors]
        for monitor in self.monitors:
            monitor.start()
        await asyncio.wait(waiting, timeout=FIRST_ANSWER_TIMEOUT)

    async def refresh(self, on_finish: Callable[[str], None] = lambda _: None) -> None:
        """`on_finish` is told each backend's name as its refresh ends, well or badly."""

        async def refresh_one(monitor: Monitor) -> None:
            await monitor.refresh()
            on_finish(monitor.name)

        await asyncio.gather(*map(refresh_one, self.monitors))

    async def stop(self) -> None:
        await asyncio.gather(*(monitor.stop() for monitor in self.monitors))

    def conflict(self) -> str | None:
        return shared_id([(monitor.name, list(monitor.state.keks)) for monitor in self.monitors])

    def notices(self) -> Iterator[Notice]:
        for monitor in self.monitors:
            state = monitor.state
            for warning in state.warnings:
                yield Notice(f"{monitor.name}: {warning}")
            if state.credential_warning:
                yield Notice(f"{monitor.name}: {state.credential_warning}", Code.SECRET_ID_RUNNING_OUT)
            if state.lost:
                yield Notice(lost_keys(monitor.name, sorted(state.lost), state), Code.KEY_LOST)
            for kek_id in sorted(state.replaced):
                yield Notice(replaced_key(kek_id), Code.KEY_REPLACED)
        if conflict := self.conflict():
            yield Notice(conflict)

    def dropped_key(self, serving: "BackendSet") -> str | None:
        """The key with which `serving` encrypts, if this config lacks it. One that cannot be used any more may go."""
        state = serving.writer.state
        if state.active is None or not state.serves:
            return None
        return None if any(state.active.id in monitor.state.keks for monitor in self.configured) else state.active.id

    def reason_to_keep(self, serving: "BackendSet") -> str | None:
        """Why the daemon should keep `serving` for now: changing to this set would lose access to keys.

        The grace does not count, since an operator may shorten it on purpose.
        """
        if self.writer.state.active is None and serving.writer.state.active is not None:
            return self.writer.cause
        silent = {each.backend.name for each in serving.monitors if each.state.answered}
        silent -= {each.backend.name for each in self.monitors if each.state.answered}
        return next((each.cause for each in self.monitors if each.backend.name in silent), None)


def _first_state(
    backend: Backend, writes: bool, policy: Policy, shared: SharedState, earlier: BackendSet | None
) -> BackendState:
    """A backend keeps its state over a reload, so a reload in an outage neither ends nor restarts the grace."""
    before = next((each.state for each in earlier.monitors if each.backend is backend), None) if earlier else None
    if earlier is None or before is None:
        return BackendState(writes, policy.outage_grace, backend.revocable)
    writes_anew = writes and (not before.writes or (policy.hierarchy and not earlier.policy.hierarchy))
    state = step(before, Reloaded(writes, policy.outage_grace, writes_anew), shared.hooks.clock())
    for kek_id in before.replaced - state.replaced:
        shared.samples.pop(kek_id, None)
    return state


def unique_names(names: Sequence[str]) -> list[str]:
    """Tells backends of one name apart: `local`, `local#2`."""
    seen: Counter[str] = Counter()
    unique = []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return unique


def shared_id(listed: Sequence[tuple[str, Sequence[str]]]) -> str | None:
    """Given each backend's name and ids, describes the first id that two of them list."""
    owners: dict[str, str] = {}
    for name, ids in listed:
        for kek in ids:
            if owners.setdefault(kek, name) != name:
                return f"backends {owners[kek]} and {name} both list {kek}; configure each key once"
    return None
