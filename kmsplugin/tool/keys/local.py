"""Changes a keyring. Each change reads and replaces the file under its folder's lock, and keeps its form."""

import contextlib
import os
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kmsplugin.daemon import atomic, files
from kmsplugin.daemon.backends.local import sealed
from kmsplugin.daemon.backends.local.backend import LocalBackend
from kmsplugin.daemon.backends.local.keyring import Entry, Keyring
from kmsplugin.daemon.backends.local.sealed import Opened
from kmsplugin.daemon.config.schema import LocalConfig
from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.daemon.formats.recovery import PrivateKey, PublicKey
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.keys.admin import find_id, find_version
from kmsplugin.tool.keys.recovery import private_key_beside, private_key_file, read_or_create_key, still_on_node

_TO_OTHERS = "`kmsplugin key export | ssh NODE kmsplugin key import`"


@dataclass(frozen=True)
class MergeResult:
    ring: Keyring
    added: tuple[Entry, ...]
    retired: tuple[Entry, ...]  # Offered, and left out.


class LocalAdmin(LocalBackend):
    """A keyring and its archive, for an operator's commands."""

    fix = "restore the keyring, or let the daemon's user read it; on a new cluster, run `kmsplugin key init`"
    copied_by_hand = True

    def __init__(
        self, config: LocalConfig, recovery: PublicKey | None = None, recovery_keys: Sequence[PrivateKey] = ()
    ) -> None:
        """A sealed file is written for `recovery`. `recovery_keys` open one that this TPM did not seal."""
        super().__init__(config.keyring, config.tpm, recovery_keys)
        self._recovery = recovery

    def init(self, *, seal: bool = False, make_recovery_key: bool = False) -> Kek:
        if os.path.lexists(self._path):
            raise self._exists(seal)
        try:
            # The private key is written first, so that no keyring names a recovery key that nobody has.
            recovery = read_or_create_key(private_key_file(self._path)).public if make_recovery_key else None
            ring = Keyring((Entry.generate(1),), 1, recovery)
            atomic.create_with_folder(self._path, self._encode(ring, Opened(ring, seal)))
        except FileExistsError:
            raise self._exists(seal) from None
        except OSError as error:
            raise KmsError(f"cannot create keyring {self._path}: {error.strerror}") from None
        return ring.keks[0]

    def rotate(self, *, stage: bool) -> Kek:
        with self._locked() as path:
            ring = self._read().ring
            self._refuse_while_private_key_is_here(ring)
            entry = Entry.generate(max(entry.version for entry in ring.entries) + 1)
            ring = replace(ring, entries=(*ring.entries, entry), active=ring.active if stage else entry.version)
            self._replace(path, ring)
        return find_version(ring.keks, entry.version)

    @property
    def path(self) -> Path:
        return self._path

    def keyring(self) -> Keyring:
        return self._read().ring

    def add(self, entry: Entry) -> None:
        """Stages a key that was made for a rotation on several nodes."""
        with self._locked() as path:
            ring = self._read().ring
            self._refuse_while_private_key_is_here(ring)
            self._replace(path, merge(ring, self.archived(), Keyring((entry,), None), with_retired=True).ring)

    def prove_rotation(self, age: float) -> None:
        with self._locked() as path:
            opened = self._read()
            self._refuse_while_private_key_is_here(opened.ring)
            atomic.try_replacing(path, len(self._encode(opened.ring, opened)))

    def activate(self, version: int | None) -> Kek:
        with self._locked() as path:
            ring = self._read().ring
            kek = find_version(ring.keks, version or max(kek.version for kek in ring.keks))
            if version is None and kek.version == ring.active:
                raise KmsError(
                    f"nothing is staged in {self._path}: its newest key, {kek.id}, is already active. If a key was "
                    f"staged on another node, bring it here first, by running this there: {_TO_OTHERS}"
                )
            if kek.version != ring.active:
                self._replace(path, replace(ring, active=kek.version))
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
            atomic.replace_file(archive, self._encode(Keyring((*_without(kept, kek), entry), None), form), like=path)
            self._replace(path, replace(current.ring, entries=_without(current.ring.entries, kek)))
        return (
            f"Moved {kek.id} to {archive}. Retire it on the other nodes too. "
            "If a restored backup needs it, `kmsplugin migrate --keyring` takes the archive."
        )

    def seal(self, confirm: Callable[[], None]) -> list[Path]:
        """Seals the keyring and its archive, or seals them anew. Puts both back if `confirm` then raises."""
        with self._locked() as path:
            current = self._read()
            found = {_archive_of(path): self._read_archive(path), path: current}
            self._refuse_unused_recovery_key(*found.values())
            self._refuse_while_private_key_is_here(current.ring)
            drafts = {
                file: self._encode(opened.ring, Opened(opened.ring, True, opened.recovery or current.ring.recovery))
                for file, opened in found.items()
                if opened
            }
            before = {file: file.read_bytes() for file in drafts}
            for number, (file, data) in enumerate(drafts.items()):
                try:
                    atomic.replace_file(file, data, like=file)
                except OSError as error:
                    state = (
                        f"{_archive_of(path)} is sealed, and this file is as it was"
                        if number
                        else "nothing was changed"
                    )
                    raise KmsError(
                        f"cannot seal {file}: {error.strerror}; {state}", "fix that, and run `kmsplugin key seal` again"
                    ) from None
            try:
                confirm()
            except KmsError:
                for file, data in before.items():
                    atomic.replace_file(file, data, like=file)
                raise
        return list(reversed(drafts))

    def export(self) -> bytes:
        """The keyring with its archive's keys, since an export is taken as a backup and old snapshots need them."""
        opened = LocalBackend(self._path, self._tpm.name, self._recovery_keys)._read()
        self._refuse_unused_recovery_key(opened)
        archived = self.archived()
        for entry in archived:
            if any(entry.version == other.version for other in opened.ring.entries):
                raise KmsError(
                    f"{self.archive} holds another keyring's version {entry.version}, which cannot be exported",
                    "move that file off this node, and keep it for old backups",
                )
        return replace(opened.ring, entries=(*archived, *opened.ring.entries)).encode()

    @property
    def archive(self) -> Path:
        return _archive_of(Path(os.path.realpath(self._path)))

    def archived(self) -> tuple[Entry, ...]:
        """The keys that are in the archive, and no longer in the keyring."""
        archive, held = self._read_archive(Path(os.path.realpath(self._path))), self._read().ring.by_id
        return tuple(entry for entry in archive.ring.entries if entry.kek.id not in held) if archive else ()

    def import_keys(
        self, data: bytes, source: Path, *, seal: bool, with_retired: bool, confirm: Callable[[Collection[str]], None]
    ) -> tuple[MergeResult, bool]:
        """Merges another keyring's keys into this one. Also returns whether the result is sealed."""
        offered = (opened := self._open(data, source)).ring
        confirm(offered.by_id)
        with self._locked(make_folder=True) as path:
            current, archive = self._read() if os.path.lexists(self._path) else None, self._read_archive(path)
            if seal and current and not current.sealed:
                raise KmsError(f"--tpm is for a new keyring, and {self._path} is plain; run `kmsplugin key seal` first")
            self._refuse_unused_recovery_key(opened, current, archive)
            archived = archive.ring.entries if archive else ()
            merged = merge(current.ring if current else None, archived, offered, with_retired=with_retired)
            # A key that the other node already encrypts with is a repair, which must not wait for anything.
            if current and any(entry.version > (offered.active or entry.version) for entry in merged.added):
                self._refuse_while_private_key_is_here(current.ring)
            # With a recovery key at hand, the files here may be a dead TPM's.
            if self._recovery_keys and archive and archive.sealed:
                atomic.replace_file(file := _archive_of(path), self._encode(archive.ring, archive), like=file)
            if current is None:
                atomic.create_file(path, self._encode(merged.ring, Opened(merged.ring, seal)), for_folder_owner=True)
            elif merged.added or (self._recovery_keys and current.sealed):
                self._replace(path, merged.ring)
        return merged, current.sealed if current else seal

    def audit(self, *, hierarchy: bool) -> Iterator[Finding]:
        current, path = self._read(), Path(os.path.realpath(self._path))
        for kek in current.ring.keks:
            if current.ring.active and kek.version > current.ring.active:
                fix = (
                    f"copy it to every node with {_TO_OTHERS}. Once `kmsplugin check` passes, "
                    "run `kmsplugin key activate` on each"
                )
                yield Finding("warning", "staged key", f"{kek.id} is staged, and does not encrypt yet", fix)
        if private_key := self._private_key_here(current.ring):
            yield still_on_node(private_key)
        for draft in _drafts_beside(path):
            message = f"a command that was killed has left {draft}, which may hold keys in the clear"
            yield Finding("warning", "draft", message, f"run `{shlex.join(['rm', str(draft)])}`")
        yield from self._audit_form(path, current)
        try:
            archive = self._read_archive(path)
        except KmsError as error:
            yield Finding("warning", "archive", str(error), "restore it, since old backups may need it")
        else:
            yield from self._audit_form(_archive_of(path), archive) if archive else ()

    def _audit_form(self, path: Path, opened: Opened) -> Iterator[Finding]:
        again = "run `kmsplugin key seal`, and back the file up again"
        if not opened.sealed:
            if self._tpm.present():
                fix = "run `kmsplugin key seal`, which needs a recovery key; see docs/tpm.md"
                yield Finding("warning", "sealing", f"{path} is not sealed, and this machine has a TPM", fix)
        elif opened.recovery is None:
            yield Finding("failed", "sealing", f"no recovery key opens {path}, which was altered", again)
        elif self._recovery not in (None, opened.recovery):
            stale = f"{path} opens with the recovery key {opened.recovery.fingerprint}, which is not the config's"
            yield Finding("warning", "sealing", stale, again)
        else:
            yield Finding(
                "proven", "sealing", f"{path} opens with this TPM, or recovery key {opened.recovery.fingerprint}"
            )

    def _open(self, data: bytes, path: Path) -> Opened:
        return sealed.open_keyring(data, path, self._tpm, self._recovery_keys)

    def _read_archive(self, path: Path) -> Opened | None:
        archive = _archive_of(path)
        return self._open(files.read_bytes(archive, "archive"), archive) if archive.exists() else None

    def _refuse_unused_recovery_key(self, *keyrings: Opened | None) -> None:
        if self._recovery_keys and not any(each and each.sealed for each in keyrings):
            raise ConfigError("--recovery-key opens a sealed keyring, and this one is not sealed")

    def _private_key_here(self, ring: Keyring) -> Path | None:
        recovery = self._recovery or ring.recovery
        return private_key_beside(self._path, recovery.fingerprint if recovery else None)

    def _refuse_while_private_key_is_here(self, ring: Keyring) -> None:
        """Whoever has copied this disk can open what any later key protects, and any sealed keyring."""
        if path := self._private_key_here(ring):
            finding = still_on_node(path)
            raise KmsError(f"{finding.message}, and it would undo what this command protects", finding.fix)

    def _exists(self, seal: bool) -> KmsError:
        fix = "`kmsplugin key seal` seals it" if seal else "`kmsplugin key rotate` adds a key"
        return KmsError(f"keyring {self._path} already exists", fix)

    def _replace(self, path: Path, ring: Keyring) -> None:
        atomic.replace_file(path, self._encode(ring, self._read()), like=path)

    def _encode(self, ring: Keyring, form: Opened) -> bytes:
        """The bytes of `ring` in the form of another file. Sealed ones have been opened again by the TPM."""
        if not form.sealed:
            return ring.encode()
        if (recovery := self._recovery or form.recovery or ring.recovery) is None:
            raise ConfigError(
                "sealing needs recovery_public_key in the config, since a TPM dies with its mainboard; "
                "make one off the cluster with `kmsplugin recovery-key FILE`"
            )
        data = sealed.seal(ring, self._tpm, recovery)
        if sealed.open_keyring(data, self._path, self._tpm).ring.encode() != ring.encode():
            raise self._tpm.failure("returned different keys from those that it sealed; nothing was changed")
        return data

    @contextlib.contextmanager
    def _locked(self, *, make_folder: bool = False) -> Iterator[Path]:
        path = Path(os.path.realpath(self._path))  # Replace a link's target, not the link.
        try:
            if make_folder:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic.locked_folder(path.parent):
                for draft in _drafts_beside(path):
                    draft.unlink()
                yield path
        except OSError as error:
            raise KmsError(f"cannot change keyring {self._path}: {error.strerror}") from None


def _archive_of(path: Path) -> Path:
    return path.with_name(f"{path.stem}.archive{path.suffix}")


def _drafts_beside(path: Path) -> list[Path]:
    """What a killed command has left. No key that was ever used is only in such a file."""
    return [draft for draft in map(atomic.draft_of, (path, _archive_of(path))) if os.path.lexists(draft)]


def _without(entries: tuple[Entry, ...], kek: Kek) -> tuple[Entry, ...]:
    return tuple(entry for entry in entries if entry.kek.id != kek.id)


def merge(ours: Keyring | None, archived: tuple[Entry, ...], offered: Keyring, *, with_retired: bool) -> MergeResult:
    """What an import makes of two keyrings. It never drops a key, nor changes the active or the recovery key."""
    held = ours.entries if ours else ()
    known = {entry.version: entry.kek.id for entry in (*archived, *held)}
    for entry in offered.entries:
        if known.get(entry.version, entry.kek.id) != entry.kek.id:
            raise KmsError(
                f"version {entry.version} is {known[entry.version]} here, and {entry.kek.id} in the import; nothing "
                "was changed. Each node made a key of its own. To end up with one, see "
                "docs/migration.md#two-keyrings"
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
    return MergeResult(replace(ours or offered, entries=(*held, *added)), added, retired)
