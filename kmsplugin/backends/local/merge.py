"""What an import makes of two keyrings. It never drops a key, nor changes which one writes."""

from dataclasses import dataclass

from kmsplugin.backends.local.keyring import Entry, Keyring
from kmsplugin.core.errors import KmsError


@dataclass(frozen=True)
class Merge:
    ring: Keyring
    added: tuple[Entry, ...]
    retired: tuple[Entry, ...]  # Offered, and left out.


def merge(ours: Keyring | None, archived: tuple[Entry, ...], offered: Keyring, *, with_retired: bool) -> Merge:
    held = ours.entries if ours else ()
    known = {entry.version: entry.kek.id for entry in (*archived, *held)}
    for entry in offered.entries:
        if known.get(entry.version, entry.kek.id) != entry.kek.id:
            raise KmsError(
                f"version {entry.version} is {known[entry.version]} here, and {entry.kek.id} in the import; nothing "
                "was changed. Each node made a key of its own. Keep both: save the other keyring as a second local "
                "backend, and see docs/migration.md"
            )
    lacking = [entry for entry in offered.entries if not ours or entry.kek.id not in ours.by_id]
    # A key that is older than the writer, and not here, has been retired even if the archive has left the node.
    writer = ours.active or 0 if ours else 0
    retired = tuple(
        entry for entry in lacking if not with_retired and (entry.version in known or entry.version < writer)
    )
    added = tuple(entry for entry in lacking if entry not in retired)
    if ours is None and (not added or any(entry.version == offered.active for entry in retired)):
        raise KmsError("the import is older than this node's archive, which has retired its keys; import a newer one")
    return Merge(Keyring((*held, *added), ours.active if ours else offered.active), added, retired)
