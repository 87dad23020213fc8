"""Decrypts the objects in a backup."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.rows import Row, rows_of
from kmsplugin.tool.checks.verdicts import objects
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import take_inventory
from kmsplugin.tool.etcd.resources import EVERYTHING, Resource, Selection
from kmsplugin.tool.etcd.values import IDENTITY
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.snapshot.keys import BackupKeys
from kmsplugin.tool.snapshot.plaintext import Plaintext, PlaintextCount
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
    # Of Secrets, and of any resource that has encrypted values too.
    plaintext: list[Plaintext]
    unidentified_bytes: int  # Free space that holds pieces of old values, of which nothing can be told.


class _Counting:
    """A snapshot as a `Store` that counts the plaintext of every revision on its way, so that one pass does both."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self.prefix = snapshot, snapshot.prefix
        self.plaintext = PlaintextCount(snapshot.prefix)

    def scan(self, folder: str) -> Iterator[Revision]:
        start = folder.encode()
        for each in self._snapshot.history():
            self.plaintext.add(each)
            if each.current and each.key.startswith(start):
                yield each


def verify(snapshot: Snapshot, keys: BackupKeys) -> Verified:
    """Passes if every encrypted object that a restore would serve opens, and there is one.

    With an EncryptionConfiguration, an apiserver with that file must also be able to read every object.
    """
    store = _Counting(snapshot)
    groups = take_inventory([store], Selection((EVERYTHING,)), keys.opener, keys.readers_of)
    leftovers = snapshot.source.leftovers()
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
        [row for row in store.plaintext.rows(leftovers) if row.sensitive],
        leftovers.unidentified,
    )


def content_of(key: bytes, value: bytes, resource: Resource, keys: BackupKeys) -> bytes:
    protection, plain = keys.opener.open(key, value, keys.providers_of(resource))
    if plain is None:
        problem = protection.problem or f"it is under {protection.provider}"
        raise KmsError(f"it cannot be decrypted: {problem}; {objects.backup_fix(protection)}")
    return plain
