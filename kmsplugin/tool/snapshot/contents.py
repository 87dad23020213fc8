"""`snapshot verify`, `list` and `get`: the objects in a backup."""

import difflib
from collections import Counter
from dataclasses import dataclass

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.checks.facts import Facts, ThisNode
from kmsplugin.tool.checks.rows import Row, rows_of
from kmsplugin.tool.checks.rules import objects
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import name_of, resource_finder, take_inventory
from kmsplugin.tool.etcd.resources import EVERYTHING, ObjectName, Resource, Selection
from kmsplugin.tool.etcd.values import IDENTITY
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.snapshot.keys import BackupKeys
from kmsplugin.tool.snapshot.revisions import Revision, Snapshot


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
    groups = take_inventory([snapshot], Selection((EVERYTHING,)), keys.opener, keys.providers_of)
    facts = Facts(ThisNode(), groups=groups)
    rows, findings = rows_of(facts, lambda resource: False, None), list(objects.in_backup(facts))
    for row in rows:
        # An object for which no key was given counts as one that does not open.
        untried = (each for each in groups if each.protection.outcome == "untried")
        row.unopenable += sum(each.count for each in untried if layout.label(each.resource) == row.resource)
    encrypted = sum(group.count for group in groups if group.protection.provider != IDENTITY.name)
    if not encrypted:
        fix = "if it should be, see `kmsplugin snapshot keys`"
        findings.append(Finding("unproven", "opens", "nothing in it is encrypted, so no key was tested", fix))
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


def find(snapshot: Snapshot, chosen: ObjectName, *, deleted: bool) -> Revision:
    """With no namespace, it takes an object that has none, or else the one in `default`."""
    resource_of, ending = resource_finder(snapshot.prefix), b"/" + chosen.name.encode(errors="replace")
    every, by_namespace = set[Resource](), dict[str, dict[bool, Revision]]()
    for each in snapshot.history():
        every.add(resource := resource_of(each.key))
        if each.key.endswith(ending) and (each.current or each.deleted) and layout.chooses(chosen.resource, resource):
            by_namespace.setdefault(name_of(each.key, snapshot.prefix).namespace, {}).setdefault(each.deleted, each)
    _require_resource(chosen.resource, every)
    namespace = chosen.namespace or ("" if "" in by_namespace else "default")
    versions, called = by_namespace.get(namespace, {}), f"{chosen.resource} {chosen.name}"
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
        raise KmsError(f"it cannot be decrypted: {problem}; {objects.backup_fix(protection)}")
    return plain


def _require_resource(chosen: Resource, every: set[Resource]) -> None:
    if not any(layout.chooses(chosen, each) for each in every):
        labels = [layout.label(each) for each in every]
        close = [each for each in labels if each.startswith(f"{chosen}.")] or difflib.get_close_matches(
            str(chosen), labels, 1
        )
        raise KmsError(f"this snapshot has no {chosen}" + (f"; did you mean {close[0]}?" if close else ""))
