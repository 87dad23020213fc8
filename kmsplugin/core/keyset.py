"""The backends of one configuration, and which of them opens a given DEK."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kmsplugin.core import keyid
from kmsplugin.core.backend import Adopter, Backend, Kek
from kmsplugin.core.envelope import WrappedDek
from kmsplugin.core.errors import Unavailable, UnknownKey, quoted
from kmsplugin.core.link import Link, lost_keys
from kmsplugin.core.policy import Hooks, Policy
from kmsplugin.core.view import View

_UNKNOWN_ID_GAP = 1.0
_VERSIONS_AHEAD = 8


@dataclass(frozen=True, slots=True)
class Route:
    link: Link
    kek: Kek
    adopter: Adopter | None = None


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


class KeySet:
    def __init__(self, backends: Sequence[Backend], policy: Policy, hooks: Hooks, earlier: "KeySet | None") -> None:
        self.policy = policy
        self.links = tuple(
            Link(backend, name, policy, hooks, writes=at == 0, view=_inherit(earlier, backend, at == 0, policy))
            for at, (backend, name) in enumerate(
                zip(backends, unique_names([backend.name for backend in backends]), strict=True)
            )
        )
        self.writer = self.links[0]
        self._adopters = [(link, link.backend) for link in self.links if isinstance(link.backend, Adopter)]
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, patience: float) -> None:
        """Starts the refresh, and waits a little for the first answers."""
        waiting = [asyncio.create_task(link.refresh()) for link in self.links]
        self._tasks = [asyncio.create_task(link.keep_fresh()) for link in self.links] + waiting
        await asyncio.wait(waiting, timeout=patience)

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def conflict(self) -> str | None:
        return shared_id([(link.name, list(link.view.keks)) for link in self.links])

    def warnings(self) -> list[str]:
        found = [f"{link.name}: {warning}" for link in self.links for warning in link.view.warnings]
        found += [lost_keys(link.name, sorted(link.view.lost)) for link in self.links if link.view.lost]
        return found + [conflict for conflict in [self.conflict()] if conflict]

    def worse_than(self, current: "KeySet") -> str | None:
        """Why changing from `current` to this set would lose sight of keys, if it would.

        The grace does not count, since an operator may shorten it on purpose.
        """
        if self.writer.view.active is None and current.writer.view.active is not None:
            return self.writer.cause
        known = {link.backend.name for link in current.links if link.view.answered}
        known -= {link.backend.name for link in self.links if link.view.answered}
        return next((link.cause for link in self.links if link.backend.name in known), None)

    def knows(self, wrapped: WrappedDek) -> bool:
        return self._route(wrapped, keyid.parse(wrapped.key_id)) is not None

    async def find(self, wrapped: WrappedDek) -> Route:
        parsed = keyid.parse(wrapped.key_id)
        return self._route(wrapped, parsed) or await self._search(wrapped, parsed)

    def _route(self, wrapped: WrappedDek, parsed: keyid.KeyId | None) -> Route | None:
        """Answers from memory. A backend that works and lists the KEK comes before any other."""
        listed = None
        if parsed is not None:
            for link in self.links:
                if kek := link.view.keks.get(parsed.kek):
                    if not link.failing:
                        return Route(link, kek)
                    listed = listed or Route(link, kek)
        return self._adoption(wrapped)[0] or listed

    async def _search(self, wrapped: WrappedDek, parsed: keyid.KeyId | None) -> Route:
        """Looks again for an unknown id, since another node may have rotated first."""
        if parsed is None:
            version = wrapped.plain_transit_version()
            likely = [link for link, _ in self._adopters] if version else []
        else:
            version = parsed.version
            likely = [link for link in self.links if link.backend.name == parsed.backend]
        await asyncio.gather(*(link.refresh() for link in likely if _worth_asking(link, version or 0)))
        if route := self._route(wrapped, parsed):
            return route
        reasons = "".join(f"; {reason}" for reason in self._adoption(wrapped)[1])
        for link in (*likely, self.writer):
            if link.failing:
                raise Unavailable(f"cannot look for key id {quoted(wrapped.key_id)}: {link.cause}{reasons}")
        raise UnknownKey(f"no configured backend has key id {quoted(wrapped.key_id)}{reasons}")

    def _adoption(self, wrapped: WrappedDek) -> tuple[Route | None, list[str]]:
        reasons = []
        for link, adopter in self._adopters:
            try:
                if kek := adopter.adopt(wrapped, link.view.keks.values()):
                    return Route(link, kek, adopter), []
            except UnknownKey as reason:
                reasons.append(str(reason))
        return None, reasons


def _worth_asking(link: Link, version: int) -> bool:
    # An id just ahead of ours is what a rotation elsewhere looks like. It waits its turn for a refresh,
    # since a wrong NOT_FOUND would fail a read. Other ids get a refresh only if none was just asked for.
    newest = max((kek.version for kek in link.view.keks.values()), default=0)
    ahead = newest < version <= newest + _VERSIONS_AHEAD
    return (ahead and not link.failing) or not link.asked_within(_UNKNOWN_ID_GAP)


def _inherit(earlier: KeySet | None, backend: Backend, writes: bool, policy: Policy) -> View:
    """Carries a backend's view over a reload, so a reload in an outage neither ends nor restarts the grace."""
    link = next((link for link in earlier.links if link.backend is backend), None) if earlier else None
    if earlier is None or link is None:
        return View()
    view = replace(link.view if policy.hierarchy else link.view.without_secrets(), lost=frozenset())
    if writes and (not link.writes or (policy.hierarchy and not earlier.policy.hierarchy)):
        # It has yet to prove that it can write this way.
        return replace(view, active=None, carried=None, cause=view.cause or "no answer yet")
    return view
