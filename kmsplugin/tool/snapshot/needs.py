"""`snapshot keys`: what a restore needs, and what anyone who has the file can read. It takes no key."""

from collections.abc import Callable
from dataclasses import dataclass

from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import name_of
from kmsplugin.tool.etcd.opening import Opener, Protection
from kmsplugin.tool.etcd.values import IDENTITY
from kmsplugin.tool.snapshot.plaintext import Plaintext, PlaintextCount
from kmsplugin.tool.snapshot.revisions import Snapshot


@dataclass
class KeyUse:
    provider: str
    key_id: str | None
    recovery_key: str | None
    objects: int = 0  # A restore needs the key for these.
    old_revisions: int = 0


@dataclass(frozen=True)
class Needs:
    file: str
    kind: str
    revision: int
    keys: list[KeyUse]
    plaintext: list[Plaintext]
    free_bytes: int  # Free space that is not blank, and so may hold pieces of any old value.
    caveats: tuple[str, ...]


def needs_of(snapshot: Snapshot, file: str) -> Needs:
    opener, plaintext = Opener(), PlaintextCount(snapshot.prefix)
    keys: dict[Protection, KeyUse] = {}
    for each in snapshot.history():
        plaintext.add(each)
        protection = opener.open(each.key, each.value, ())[0]
        if protection.provider != IDENTITY.name:
            use = keys.setdefault(protection, KeyUse(protection.provider, _key_id(protection), protection.sealed_to))
            use.objects += each.current
            use.old_revisions += not each.current
    leftovers = snapshot.source.leftovers()
    return Needs(
        file,
        snapshot.source.kind,
        snapshot.revision,
        sorted(keys.values(), key=lambda use: (use.provider, use.key_id or "")),
        plaintext.rows(leftovers),
        leftovers.size,
        snapshot.source.caveats,
    )


def refuse_if_needed(snapshot: Snapshot, file: str, needs: Callable[[Protection], Kek | None]) -> int:
    """For `key retire --keep-for`. Returns how many old revisions, which no restore reads, are under those keys."""
    opener, old = Opener(), 0
    for each in snapshot.history():
        protection = opener.open(each.key, each.value, ())[0]
        kek = needs(protection)
        if each.current and (kek or protection.outcome == "damaged"):
            name = name_of(each.key, snapshot.prefix)
            need = f"needs {kek.id}" if kek else "may need it, since it has a damaged record"
            raise KmsError(f"{file} {need}, as for {layout.label(name.resource)} {name}; see `kmsplugin snapshot keys`")
        old += kek is not None
    return old


def _key_id(protection: Protection) -> str | None:
    if protection.transit_version is not None:
        return f"{protection.key_id} (vault-kubernetes-kms, version {protection.transit_version})"
    return "unknown: damaged" if protection.outcome == "damaged" else protection.key_id or None
