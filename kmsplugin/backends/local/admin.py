"""Changes a keyring. Each change reads and replaces the file under its folder's lock, and keeps its form."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kmsplugin import files
from kmsplugin.backends.local import sealed
from kmsplugin.backends.local.backend import LocalBackend
from kmsplugin.backends.local.keyring import Entry, Keyring
from kmsplugin.backends.local.merge import Merge, merge
from kmsplugin.backends.local.sealed import Opened
from kmsplugin.config.schema import LocalConfig
from kmsplugin.core.backend import Kek
from kmsplugin.core.errors import ConfigError, KmsError
from kmsplugin.core.formats.recovery import PrivateKey, PublicKey
from kmsplugin.core.keyadmin import Finding, find_id, find_version

_TO_OTHERS = "`kmsplugin key export | ssh NODE kmsplugin key import`"


class LocalAdmin(LocalBackend):
    """A keyring and its archive, for an operator's commands."""

    cure = (
        "do as that says, restore the keyring, or let the daemon's user read it; on a new cluster, `kmsplugin key init`"
    )
    copied_by_hand = True

    def __init__(
        self, config: LocalConfig, recovery: PublicKey | None = None, recovery_keys: Sequence[PrivateKey] = ()
    ) -> None:
        """A sealed file is written for `recovery`. `recovery_keys` open one that this TPM did not seal."""
        super().__init__(config.keyring, config.tpm, recovery_keys)
        self._recovery = recovery

    def init(self, *, seal: bool = False) -> Kek:
        kek = self.init_if_missing(seal=seal)
        if kek is None:
            then = "`kmsplugin key seal` seals it" if seal else "`kmsplugin key rotate` adds a key"
            raise KmsError(f"keyring {self._path} exists; {then}")
        return kek

    def init_if_missing(self, *, seal: bool = False) -> Kek | None:
        # A link to nowhere counts as a keyring: its volume may not be mounted yet.
        if os.path.lexists(self._path):
            return None
        entry = Entry.generate(1)
        with self._locked(make_folder=True) as path:
            try:
                self._create(path, Opened(Keyring((entry,), 1), seal))
            except FileExistsError:
                return None
        return entry.kek

    def rotate(self, *, stage: bool) -> Kek:
        with self._locked() as path:
            ring = self._read().ring
            entry = Entry.generate(max(entry.version for entry in ring.entries) + 1)
            self._replace(path, Keyring((*ring.entries, entry), ring.active if stage else entry.version))
        return entry.kek

    def activate(self, version: int | None) -> Kek:
        with self._locked() as path:
            ring = self._read().ring
            kek = find_version(ring.keks, version or max(kek.version for kek in ring.keks))
            if version is None and kek.version == ring.active:
                raise KmsError(
                    f"nothing is staged in {self._path}: its newest key, {kek.id}, already writes. If a key was "
                    f"staged on another node, bring it here first, by running this there: {_TO_OTHERS}"
                )
            if kek.version != ring.active:
                self._replace(path, Keyring(ring.entries, kek.version))
        return kek

    def retired_with(self, kek: Kek) -> tuple[Kek, ...]:
        return (kek,)

    def named_by(self, key_id: str, transit_version: int | None, keks: tuple[Kek, ...]) -> Kek | None:
        return find_id(keks, key_id)

    def retire(self, kek: Kek) -> str:
        with self._locked() as path:
            current, entry = self._read(), self._entry(kek)
            if current.ring.active is None or entry.version >= current.ring.active:
                raise KmsError(f"{kek.id} is not older than the keyring's active key")
            archive, old = _archive_of(path), self._read_archive(path)
            kept = old.ring.entries if old else ()
            if any(other.version == entry.version and other.kek.id != kek.id for other in kept):
                raise KmsError(f"{archive} holds another keyring's version {entry.version}; rename that file")
            form = old if old and old.sealed and not current.sealed else current
            # The archive is written first: a kill between the two writes leaves the key in both files.
            files.replace_file(archive, self._encode(Keyring((*_without(kept, kek), entry), None), form), like=path)
            self._replace(path, Keyring(_without(current.ring.entries, kek), current.ring.active))
        return (
            f"Moved {kek.id} to {archive}. Back both files up, and retire it on the other nodes too. "
            "To read with it again, add the archive as a local backend."
        )

    def seal(self, confirm: Callable[[], None]) -> list[Path]:
        """Seals the keyring and its archive, or seals them anew. Puts both back if `confirm` then raises."""
        with self._locked() as path:
            found = {_archive_of(path): self._read_archive(path), path: self._read()}
            drafts = {
                file: self._encode(opened.ring, Opened(opened.ring, True, opened.recovery))
                for file, opened in found.items()
                if opened
            }
            before = {file: file.read_bytes() for file in drafts}
            try:
                for file, data in drafts.items():
                    files.replace_file(file, data, like=file)
                confirm()
            except KmsError:
                for file, data in before.items():
                    files.replace_file(file, data, like=file)
                raise
        return list(reversed(drafts))

    def export(self) -> bytes:
        return LocalBackend(self._path, self._tpm.name, self._recovery_keys)._read().ring.encode()

    def take_in(self, text: str, source: Path, *, seal: bool, with_retired: bool) -> tuple[Merge, bool]:
        """Merges another keyring's keys into this one. Also returns whether the result is sealed."""
        offered = self._open(text, source).ring
        with self._locked(make_folder=True) as path:
            current, archive = self._read() if os.path.lexists(self._path) else None, self._read_archive(path)
            if seal and current and not current.sealed:
                raise KmsError(f"--tpm is for a new keyring, and {self._path} is plain; run `kmsplugin key seal` first")
            archived = archive.ring.entries if archive else ()
            merged = merge(current.ring if current else None, archived, offered, with_retired=with_retired)
            # With a recovery key at hand, the files here may be a dead TPM's.
            if self._recovery_keys and archive and archive.sealed:
                files.replace_file(file := _archive_of(path), self._encode(archive.ring, archive), like=file)
            if current is None:
                self._create(path, Opened(merged.ring, seal))
            elif merged.added or (self._recovery_keys and current.sealed):
                self._replace(path, merged.ring)
        return merged, current.sealed if current else seal

    def audit(self, *, hierarchy: bool) -> Iterator[Finding]:
        current, path = self._read(), Path(os.path.realpath(self._path))
        for kek in current.ring.keks:
            if current.ring.active and kek.version > current.ring.active:
                mend = f"give it to every node with {_TO_OTHERS}, pass `kmsplugin check`, and `key activate` on each"
                yield Finding("warning", "staged key", f"{kek.id} is staged and does not write yet", mend)
        yield from self._audit_form(path, current)
        try:
            archive = self._read_archive(path)
        except KmsError as error:
            yield Finding("warning", "archive", str(error), "old backups may need it; restore it, or do as this says")
        else:
            yield from self._audit_form(_archive_of(path), archive) if archive else ()

    def _audit_form(self, path: Path, opened: Opened) -> Iterator[Finding]:
        again = "run `kmsplugin key seal`, and back the file up again"
        if not opened.sealed:
            if self._tpm.present():
                mend = "set recovery_public_key, and run `kmsplugin key seal`; see docs/tpm.md"
                yield Finding("warning", "sealing", f"{path} is in the clear, and this machine has a TPM", mend)
        elif opened.recovery is None:
            yield Finding("failure", "sealing", f"no recovery key opens {path}, which was altered", again)
        elif self._recovery not in (None, opened.recovery):
            stale = f"{path} opens with the recovery key {opened.recovery.fingerprint}, which is not the config's"
            yield Finding("warning", "sealing", stale, again)
        else:
            yield Finding("ok", "sealing", f"{path} opens with this TPM, or recovery key {opened.recovery.fingerprint}")

    def _open(self, text: str, path: Path) -> Opened:
        return sealed.open_keyring(text, path, self._tpm, self._recovery_keys)

    def _read_archive(self, path: Path) -> Opened | None:
        archive = _archive_of(path)
        return self._open(files.read_text(archive, "archive"), archive) if archive.exists() else None

    def _create(self, path: Path, content: Opened) -> None:
        folder = path.parent.stat()
        # Root makes the keyring for whoever owns the folder: the daemon's user.
        owner = (folder.st_uid, folder.st_gid) if os.geteuid() == 0 else None
        files.create_file(path, self._encode(content.ring, content), owner=owner)

    def _replace(self, path: Path, ring: Keyring) -> None:
        files.replace_file(path, self._encode(ring, self._read()), like=path)

    def _encode(self, ring: Keyring, form: Opened) -> bytes:
        """The bytes of `ring` in the form of another file. Sealed ones have been opened again by the TPM."""
        if not form.sealed:
            return ring.encode()
        if (recovery := self._recovery or form.recovery) is None:
            raise ConfigError(
                "sealing needs recovery_public_key in the config, since a TPM dies with its mainboard; "
                "make one off the cluster with `kmsplugin recovery-key FILE`"
            )
        data = sealed.seal(ring, self._tpm, recovery)
        if sealed.open_keyring(data.decode(), self._path, self._tpm).ring.encode() != ring.encode():
            raise self._tpm.failure("gave back other keys than it sealed; nothing was changed")
        return data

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


def _archive_of(path: Path) -> Path:
    return path.with_name(f"{path.stem}.archive{path.suffix}")


def _without(entries: tuple[Entry, ...], kek: Kek) -> tuple[Entry, ...]:
    return tuple(entry for entry in entries if entry.kek.id != kek.id)
