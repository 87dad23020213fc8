"""`key retire`: takes keys out of use, once no apiserver can write under them and nothing is stored under them."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from kmsplugin.client import Keyholder
from kmsplugin.cluster.facts import Facts
from kmsplugin.cluster.jobs.waiting import wait_while
from kmsplugin.cluster.judge import retirement, sight
from kmsplugin.cluster.judge.findings import Finding
from kmsplugin.cluster.survey import Survey
from kmsplugin.core.backend import Kek
from kmsplugin.core.errors import ConfigError, KmsError
from kmsplugin.core.keyadmin import KeyAdmin, find_id, find_version
from kmsplugin.store.opening import Opener, Protection

BACKUPS = "etcd backups taken before the last rewrite still need this key. `kmsplugin snapshot keys` tells which."
_CLEARED = (
    "Nothing was changed. The backend {name} may now leave the config: on each node, "
    "`kmsplugin check --next-config FILE` confirms the file without it."
)
_SHOWN = 10


@dataclass(frozen=True)
class Retirement:
    key_ids: list[str]
    scanned: int
    message: str
    unseen_apiservers: list[str]


@dataclass(frozen=True)
class Going:
    """The keys that would go: some versions of a backend, or all of one that only reads."""

    admin: KeyAdmin
    keks: tuple[Kek, ...]
    newest: Kek | None  # What to hand to the backend's `retire`. None if the whole backend goes.

    @classmethod
    def choose(cls, admin: KeyAdmin, version: int | None, *, writes: bool) -> "Going":
        listing = admin.list_keys()
        kek = find_version(listing.keys, version) if version else None
        if not writes and (kek is None or listing.active is None or kek.version >= listing.active.version):
            return cls(admin, listing.keys, None)
        if kek is None:
            raise ConfigError("name a version; only a backend that just reads, chosen with --backend, can go whole")
        active = listing.require_active()
        if kek.version >= active.version:
            state = "the active key" if kek.version == active.version else "staged, and other nodes may write with it"
            raise KmsError(f"{kek.id} is {state}; only a version older than the active one can retire")
        return cls(admin, admin.retired_with(kek), kek)

    def needed_by(self, protection: Protection) -> Kek | None:
        return self.admin.named_by(protection.key_id, protection.transit_version, self.keks)


def retire(going: Going, survey: Survey, keyholder: Keyholder, wait: float) -> Retirement:
    """The survey's etcds are open already."""
    began, ids = time.monotonic(), {kek.id for kek in going.keks}
    setup = survey.setup(keyholder)
    if writing := find_id(going.keks, setup.plan.keys.writes):
        raise KmsError(f"the daemon still writes with {writing.id}; see `kmsplugin status`")
    facts = survey.look(setup)
    _refuse(sight.of_etcds(facts))

    def scan() -> Facts:
        # Every key, under any prefix: two clusters may share one etcd and one KEK. Nothing needs opening.
        scanned = survey.scan(facts, setup, None, Opener(lambda provider, wrapped: None))
        uses = retirement.uses(scanned, going.needed_by)
        _refuse([*uses, *retirement.storage(scanned)])
        return scanned

    def writers() -> list[Finding]:
        return list(retirement.writers(facts, ids, setup.plan.keys.active_seconds + time.monotonic() - began))

    def look_again() -> list[str]:
        nonlocal facts
        facts = survey.look(setup)
        return list(map(str, writers()))

    if writers():
        scan()  # Better to hear of a refusal now than after the wait. Only the scan that follows the wait can allow.
        wait_while(look_again, wait, survey.tell)
    facts = scan()
    if going.newest is not None:
        survey.record(facts, replace(setup.plan.keys, holds=setup.plan.keys.holds - ids))
    message = going.admin.retire(going.newest) if going.newest else _CLEARED.format(name=going.admin.name)
    scanned = sum(batch.count for batch in facts.batches)
    return Retirement([kek.id for kek in going.keks], scanned, message, retirement.unwatched(facts))


def _refuse(findings: Iterable[Finding]) -> None:
    if lines := list(map(str, findings)):
        raise KmsError("\n".join(lines[:_SHOWN]) + (f"\nand {len(lines) - _SHOWN} more" if lines[_SHOWN:] else ""))
