"""`key retire`: takes keys out of use, once no apiserver can write under them and nothing is stored under them."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.tool.actions.key_guards import cannot_see
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.checks.verdicts import next_event, retirement, visibility
from kmsplugin.tool.client import KeySource
from kmsplugin.tool.etcd.opening import Opener, Protection
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.keys.admin import KeyAdmin, find_id, find_version
from kmsplugin.tool.progress import wait_while

BACKUPS = (
    "etcd backups taken before the last rewrite still need this key. "
    "`kmsplugin snapshot keys` shows which keys a backup needs."
)
_CLEARED = (
    "Nothing was changed. The backend {name} can now be removed from the config. On each node, "
    "`kmsplugin check --next-config FILE` confirms that a config without it is safe."
)
_SHOWN = 10


@dataclass(frozen=True)
class Retirement:
    key_ids: list[str]
    scanned: int
    message: str
    unseen_apiservers: list[str]


@dataclass(frozen=True)
class RetiringKeys:
    """The keys to retire: some versions of a backend, or all of one that only reads."""

    admin: KeyAdmin
    keks: tuple[Kek, ...]
    newest: Kek | None  # What to hand to the backend's `retire`. None if the whole backend goes.

    @classmethod
    def choose(cls, admin: KeyAdmin, version: int | None, *, writes: bool) -> "RetiringKeys":
        listing = admin.list_keys()
        kek = find_version(listing.keys, version) if version else None
        if not writes and (kek is None or listing.active is None or kek.version >= listing.active.version):
            return cls(admin, listing.keys, None)
        if kek is None:
            raise ConfigError(
                "name a version. Only a backend that no longer encrypts, chosen with --backend, "
                "can be retired as a whole"
            )
        active = listing.require_active()
        if kek.version >= active.version:
            state = "the active key" if kek.version == active.version else "staged, and other nodes may encrypt with it"
            raise KmsError(f"{kek.id} is {state}; only a version older than the active one can be retired")
        return cls(admin, admin.retired_with(kek), kek)

    def needed_by(self, protection: Protection) -> Kek | None:
        return self.admin.named_by(protection.key_id, protection.transit_version, self.keks)


def retire(retiring: RetiringKeys, survey: Survey, key_source: KeySource, wait: float, *, force: bool) -> Retirement:
    """The survey's etcds are open already."""
    began, ids = time.monotonic(), {kek.id for kek in retiring.keks}
    setup = survey.setup(key_source)
    if writing := find_id(retiring.keks, setup.here.keys.writes):
        raise KmsError(f"the daemon still encrypts with {writing.id}; see `kmsplugin status`")
    facts = survey.look(setup)
    _refuse([*visibility.of_etcds(facts), *next_event.of_down_nodes(facts)])

    def scan() -> Facts:
        # Every key, under any prefix: two clusters may share one etcd and one KEK. Nothing needs opening.
        scanned = survey.scan(facts, setup, None, Opener())
        uses = retirement.uses(scanned, retiring.needed_by)
        _refuse(
            [*uses, *retirement.storage(scanned), *next_event.of_restart(scanned), *next_event.of_down_nodes(scanned)]
        )
        return scanned

    def writers() -> list[Finding]:
        return list(retirement.writers(facts, ids, setup.here.keys.active_seconds + time.monotonic() - began))

    def look_again() -> list[str]:
        nonlocal facts
        facts = survey.look(setup)
        return list(map(str, writers()))

    def refuse_if_unseen() -> None:
        unseen = retirement.unseen_apiservers(facts)
        if not force and (unseen or (facts.api_problem and survey.node)):
            problem = facts.api_problem or "it is older than 1.29, or its address must be given with --server"
            raise cannot_see(f"apiserver {', '.join(unseen) or facts.host} may still encrypt with that key", problem)

    if writers():
        scan()  # Better to hear of a refusal now than after the wait. Only the scan that follows the wait can allow.
        refuse_if_unseen()
        wait_while(look_again, wait)
    facts = scan()
    refuse_if_unseen()
    if retiring.newest is not None:
        survey.record(facts, replace(setup.here.keys, holds=setup.here.keys.holds - ids))
    message = retiring.admin.retire(retiring.newest) if retiring.newest else _CLEARED.format(name=retiring.admin.name)
    scanned = sum(group.count for group in facts.groups)
    return Retirement([kek.id for kek in retiring.keks], scanned, message, retirement.unseen_apiservers(facts))


def _refuse(findings: Iterable[Finding]) -> None:
    if lines := list(map(str, findings)):
        raise KmsError("\n".join(lines[:_SHOWN]) + (f"\nand {len(lines) - _SHOWN} more" if lines[_SHOWN:] else ""))
