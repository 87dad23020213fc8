"""Decrypts the objects in a backup."""

from collections import Counter
from dataclasses import dataclass

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.rows import Row, rows_of
from kmsplugin.tool.checks.rules import objects
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import take_inventory
from kmsplugin.tool.etcd.resources import EVERYTHING, Resource, Selection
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


def verify(snapshot: Snapshot, keys: BackupKeys) -> Verified:
    """Passes if every encrypted object that a restore would serve opens, and there is one.

    With an EncryptionConfiguration, an apiserver with that file must also be able to read every object.
    """
    groups = take_inventory([snapshot], Selection((EVERYTHING,)), keys.opener, keys.readers_of)
    facts = Facts(keys.node, groups=groups)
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


def content_of(revision: Revision, resource: Resource, keys: BackupKeys) -> bytes:
    protection, plain = keys.opener.open(revision.key, revision.value, keys.providers_of(resource))
    if plain is None:
        problem = protection.problem or f"it is under {protection.provider}"
        raise KmsError(f"it cannot be decrypted: {problem}; {objects.backup_fix(protection)}")
    return plain
