"""Changes a keyring. Each change reads and replaces the file under its folder's lock."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from kmsplugin import files
from kmsplugin.backends.local.backend import LocalBackend
from kmsplugin.backends.local.keyring import Entry, Keyring, decode
from kmsplugin.core.backend import Kek
from kmsplugin.core.errors import KmsError
from kmsplugin.core.keyadmin import Finding, find_id, find_version


class LocalAdmin(LocalBackend):
    """A keyring, for an operator's commands."""

    cure = "restore the keyring, or let the daemon's user read it; on a new cluster, `kmsplugin key init`"
    copied_by_hand = True

    def init(self) -> Kek:
        kek = self.init_if_missing()
        if kek is None:
            raise KmsError(f"keyring {self._path} exists; `kmsplugin key rotate` adds a key")
        return kek

    def init_if_missing(self) -> Kek | None:
        # A link to nowhere counts as a keyring: its volume may not be mounted yet.
        if os.path.lexists(self._path):
            return None
        entry = Entry.generate(1)
        with self._locked(make_folder=True) as path:
            folder = path.parent.stat()
            # Root makes the keyring for whoever owns the folder: the daemon's user.
            owner = (folder.st_uid, folder.st_gid) if os.geteuid() == 0 else None
            try:
                files.create_file(path, Keyring((entry,), 1).encode(), owner=owner)
            except FileExistsError:
                return None
        return entry.kek

    def rotate(self, *, stage: bool) -> Kek:
        with self._locked() as path:
            ring = self._read()
            entry = Entry.generate(max(entry.version for entry in ring.entries) + 1)
            ring = Keyring((*ring.entries, entry), ring.active if stage else entry.version)
            files.replace_file(path, ring.encode(), like=path)
        return entry.kek

    def activate(self, version: int | None) -> Kek:
        with self._locked() as path:
            ring = self._read()
            kek = find_version(ring.keks, version or max(kek.version for kek in ring.keks))
            if version is None and kek.version == ring.active:
                raise KmsError(
                    f"nothing is staged in {self._path}: its newest key, {kek.id}, already writes. If a key was "
                    "staged on another node, copy that node's keyring here first"
                )
            if kek.version != ring.active:
                files.replace_file(path, Keyring(ring.entries, kek.version).encode(), like=path)
        return kek

    def retired_with(self, kek: Kek) -> tuple[Kek, ...]:
        return (kek,)

    def named_by(self, key_id: str, transit_version: int | None, keks: tuple[Kek, ...]) -> Kek | None:
        return find_id(keks, key_id)

    def retire(self, kek: Kek) -> str:
        with self._locked() as path:
            ring, entry = self._read(), self._entry(kek)
            if ring.active is None or entry.version >= ring.active:
                raise KmsError(f"{kek.id} is not older than the keyring's active key")
            archive = path.with_name(f"{path.stem}.archive{path.suffix}")
            kept = decode(files.read_text(archive, "archive"), archive).entries if archive.exists() else ()
            if any(other.version == entry.version and other.kek.id != kek.id for other in kept):
                raise KmsError(f"{archive} holds another keyring's version {entry.version}; rename that file")
            # The archive is written first: a kill between the two writes leaves the key in both files.
            files.replace_file(archive, Keyring((*_without(kept, kek), entry), None).encode(), like=path)
            files.replace_file(path, Keyring(_without(ring.entries, kek), ring.active).encode(), like=path)
        return (
            f"Moved {kek.id} to {archive}. Copy both files to the other nodes. "
            "To read with it again, add the archive as a local backend."
        )

    def audit(self, *, hierarchy: bool) -> Iterator[Finding]:
        listing = self.list_keys()
        for kek in listing.keys:
            if listing.active and kek.version > listing.active.version:
                yield Finding(
                    "warning",
                    "staged key",
                    f"{kek.id} is staged and does not write yet",
                    "copy the keyring to every node, pass `kmsplugin check`, and run `kmsplugin key activate` on each",
                )

    @contextlib.contextmanager
    def _locked(self, *, make_folder: bool = False) -> Iterator[Path]:
        path = Path(os.path.realpath(self._path))  # Replace a link's target, not the link.
        try:
            if make_folder:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with files.locked_folder(path.parent):
                yield path
        except OSError as error:
            raise KmsError(f"cannot change keyring {self._path}: {error.strerror}") from None


def _without(entries: tuple[Entry, ...], kek: Kek) -> tuple[Entry, ...]:
    return tuple(entry for entry in entries if entry.kek.id != kek.id)
