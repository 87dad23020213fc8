"""`snapshot verify`, `list` and `get`: the objects in a backup."""

import difflib
from collections import Counter
from dataclasses import dataclass

from kmsplugin.backups.keys import BackupKeys
from kmsplugin.cluster.facts import Facts, Plan
from kmsplugin.cluster.jobs.rows import Row, rows_of
from kmsplugin.cluster.judge import objects
from kmsplugin.cluster.judge.findings import Finding
from kmsplugin.core.errors import KmsError
from kmsplugin.store import layout
from kmsplugin.store.census import name_of, resource_finder, take_census
from kmsplugin.store.resources import EVERYTHING, ObjectName, Resource, Selection
from kmsplugin.store.snapshot.revisions import Revision, Snapshot
from kmsplugin.store.values import IDENTITY


@dataclass(frozen=True)
class Verified:
    ok: bool
    kind: str
    revision: int
    encrypted: int
    deks: int
    key_ids: dict[str, int]
    resources: list[Row]
    findings: list[Finding]
    caveats: tuple[str, ...]


@dataclass(frozen=True, order=True)
class Listed:
    resource: str
    namespace: str
    name: str


def verify(snapshot: Snapshot, keys: BackupKeys) -> Verified:
    """Passes if every encrypted object that a restore would serve opens, and there is one."""
    batches = take_census([snapshot], Selection((EVERYTHING,)), keys.opener, keys.providers_of)
    facts = Facts(Plan(), batches=batches)
    rows, findings = rows_of(facts, lambda resource: False, None), list(objects.in_backup(facts))
    for row in rows:
        # An object for which no key was given counts as one that does not open.
        untried = (each for each in batches if each.protection.outcome == "untried")
        row.unopenable += sum(each.count for each in untried if layout.label(each.resource) == row.resource)
    encrypted = sum(batch.count for batch in batches if batch.protection.provider != IDENTITY.name)
    if not encrypted:
        cure = "if it should be, see `kmsplugin snapshot keys`"
        findings.append(Finding("unproven", "opens", "nothing in it is encrypted, so no key was put to the test", cure))
    key_ids = dict(sum((Counter(row.key_ids) for row in rows), Counter[str]()))
    source = snapshot.source
    return Verified(
        not findings,
        source.kind,
        snapshot.revision,
        encrypted,
        keys.opener.deks,
        key_ids,
        rows,
        findings,
        source.caveats,
    )


def names(snapshot: Snapshot, selection: Selection, *, deleted: bool) -> list[Listed]:
    found, every = set[Listed](), set[Resource]()
    for each in snapshot.history():
        name = name_of(each.key, snapshot.prefix)
        if name.resource != layout.OUTSIDE and name.resource not in layout.INTERNAL:
            every.add(name.resource)
            if (each.deleted if deleted else each.current) and layout.selects(selection, name):
                found.add(Listed(layout.label(name.resource), name.namespace, name.name))
    for chosen in selection.resources:
        _require_resource(chosen, every)
    return sorted(found)


def find(snapshot: Snapshot, wanted: ObjectName, *, deleted: bool) -> Revision:
    """With no namespace, it takes an object that has none, or else the one in `default`."""
    resource_of, ending = resource_finder(snapshot.prefix), b"/" + wanted.name.encode(errors="replace")
    every, by_namespace = set[Resource](), dict[str, dict[bool, Revision]]()
    for each in snapshot.history():
        every.add(resource := resource_of(each.key))
        if each.key.endswith(ending) and (each.current or each.deleted) and layout.chooses(wanted.resource, resource):
            by_namespace.setdefault(name_of(each.key, snapshot.prefix).namespace, {}).setdefault(each.deleted, each)
    _require_resource(wanted.resource, every)
    namespace = wanted.namespace or ("" if "" in by_namespace else "default")
    versions, called = by_namespace.get(namespace, {}), f"{wanted.resource} {wanted.name}"
    if deleted in versions:
        return versions[deleted]
    if versions:
        raise KmsError(
            f"{called} has not been deleted in this snapshot; leave --deleted out"
            if deleted
            else f"{called} was deleted before this snapshot; --deleted gives its last version"
        )
    elsewhere = f"; there is one in {', '.join(sorted(by_namespace)[:5])}" if by_namespace else ""
    raise KmsError(f"this snapshot has no {called} in namespace {namespace}{elsewhere}")


def content_of(revision: Revision, resource: Resource, keys: BackupKeys) -> bytes:
    protection, plain = keys.opener.open(revision.key, revision.value, keys.providers_of(resource))
    if plain is None:
        problem = protection.problem or f"it is under {protection.provider}"
        raise KmsError(f"it does not open: {problem}; {objects.backup_cure(protection)}")
    return plain


def _require_resource(chosen: Resource, every: set[Resource]) -> None:
    if not any(layout.chooses(chosen, each) for each in every):
        labels = [layout.label(each) for each in every]
        close = [each for each in labels if each.startswith(f"{chosen}.")] or difflib.get_close_matches(
            str(chosen), labels, 1
        )
        raise KmsError(f"this snapshot has no {chosen}" + (f"; did you mean {close[0]}?" if close else ""))
