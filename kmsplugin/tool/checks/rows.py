"""The inventory as reports show it: one row for each resource."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.verdicts.encryption import staleness
from kmsplugin.tool.checks.verdicts.objects import lacks_provider
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import EXAMPLES, ObjectGroup
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.etcd.values import IDENTITY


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


def rows_of(facts: Facts, chosen: Callable[[Resource], bool], recovery_key: str | None) -> list[Row]:
    """For each resource that is wanted or has anything encrypted. With no active key, only opening is judged."""
    active = facts.here.keys.writes
    encrypted = {group.resource for group in facts.groups if group.protection.provider != IDENTITY.name}
    rows: dict[Resource, Row] = {}
    for group in facts.groups:
        protection, unreadable = group.protection, _why_unreadable(facts, group)
        if not (chosen(group.resource) or group.resource in encrypted or unreadable):
            continue
        row = rows.setdefault(group.resource, Row(layout.label(group.resource)))
        stale = staleness(facts, group)
        row.objects += group.count
        if protection.provider == IDENTITY.name:
            row.plaintext += group.count
        elif protection.ours and protection.key_id != active:
            row.old += group.count
        elif stale:
            row.other_provider += group.count
        else:
            row.active += group.count
        row.providers = dict(Counter(row.providers) + Counter({protection.provider: group.count}))
        if protection.key_id:
            row.key_ids[protection.key_id] = row.key_ids.get(protection.key_id, 0) + group.count
        if protection.sealed_to and recovery_key in (None, protection.sealed_to) and (active or not unreadable):
            row.recoverable += group.count
        row.unopenable += group.count if unreadable else 0
        if problem := unreadable or (stale if active and chosen(group.resource) else None):
            row.offending += group.count
            row.offenders = sorted([*row.offenders, *(Offender(name, problem) for name in group.examples)])[:EXAMPLES]
    return list(rows.values())


def _why_unreadable(facts: Facts, group: ObjectGroup) -> str | None:
    if lacks_provider(facts.here.rules, group):
        return f"cannot be decrypted: the apiserver has no provider {group.protection.provider} for it"
    return f"cannot be decrypted: {group.protection.problem}" if group.protection.problem else None
