"""The census as reports show it: one row for each resource."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from kmsplugin.cluster.facts import Facts
from kmsplugin.cluster.judge.encryption import staleness
from kmsplugin.cluster.judge.objects import lacks_provider
from kmsplugin.store import layout
from kmsplugin.store.census import EXAMPLES, Batch
from kmsplugin.store.resources import Resource
from kmsplugin.store.values import IDENTITY


@dataclass(frozen=True, order=True)
class Offender:
    name: str
    problem: str


@dataclass
class Row:
    resource: str
    objects: int = 0
    # These four add up to `objects`.
    active: int = 0
    old: int = 0
    other_provider: int = 0
    plaintext: int = 0
    unopenable: int = 0
    recoverable: int = 0
    offending: int = 0
    offenders: list[Offender] = field(default_factory=list)
    providers: dict[str, int] = field(default_factory=dict)
    key_ids: dict[str, int] = field(default_factory=dict)


def rows_of(facts: Facts, wanted: Callable[[Resource], bool], recovery_key: str | None) -> list[Row]:
    """For each resource that is wanted or has anything encrypted. With no active key, only opening is judged."""
    active = facts.plan.keys.writes
    encrypted = {batch.resource for batch in facts.batches if batch.protection.provider != IDENTITY.name}
    rows: dict[Resource, Row] = {}
    for batch in facts.batches:
        protection, shut = batch.protection, _why_shut(facts, batch)
        if not (wanted(batch.resource) or batch.resource in encrypted or shut):
            continue
        row = rows.setdefault(batch.resource, Row(layout.label(batch.resource)))
        stale = staleness(facts, batch)
        row.objects += batch.count
        if protection.provider == IDENTITY.name:
            row.plaintext += batch.count
        elif protection.ours and protection.key_id != active:
            row.old += batch.count
        elif stale:
            row.other_provider += batch.count
        else:
            row.active += batch.count
        row.providers = dict(Counter(row.providers) + Counter({protection.provider: batch.count}))
        if protection.key_id:
            row.key_ids[protection.key_id] = row.key_ids.get(protection.key_id, 0) + batch.count
        if protection.sealed_to and recovery_key in (None, protection.sealed_to) and (active or not shut):
            row.recoverable += batch.count
        row.unopenable += batch.count if shut else 0
        if problem := shut or (stale if active and wanted(batch.resource) else None):
            row.offending += batch.count
            row.offenders = sorted([*row.offenders, *(Offender(name, problem) for name in batch.examples)])[:EXAMPLES]
    return list(rows.values())


def _why_shut(facts: Facts, batch: Batch) -> str | None:
    if lacks_provider(facts.plan.rules, batch):
        return f"does not open: the apiserver has no provider {batch.protection.provider} for it"
    return f"does not open: {batch.protection.problem}" if batch.protection.problem else None
