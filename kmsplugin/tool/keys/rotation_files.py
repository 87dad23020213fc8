"""What a node keeps between two runs of a rotation: a note beside its keyring, and a one-time key on a tmpfs."""

import contextlib
import hashlib
import os
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from kmsplugin.daemon import atomic, files
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats.recovery import PrivateKey
from kmsplugin.daemon.linux import is_in_memory

_FOLDER = Path("/run/kmsplugin-rotation")
_HOUR = 3600
# A record lasts 36 hours, so none names a key that is too old to open a copy.
_OFFERED_FOR, _OPENS_FOR = 12 * _HOUR, 48 * _HOUR


class Membership(Struct, frozen=True):
    """The last rotation that this node took part in."""

    old: str
    begun: int
    made: str | None = None  # The id of the key that this node has made for it.
    over: bool = False


class MembershipFile:
    """It is on the disk, so that a node knows after a reboot which records belong to the past."""

    def __init__(self, keyring: Path) -> None:
        keyring = keyring.resolve()
        self._path = keyring.with_name(f"{keyring.stem}.rotation.json")

    def read(self) -> Membership | None:
        if not os.path.lexists(self._path):
            return None
        try:
            return msgspec.json.decode(files.read_bytes(self._path, "the note"), type=Membership)
        except (ValueError, RecursionError):
            raise KmsError(f"{self._path} is damaged", "delete it, since it holds no key") from None

    def is_recent(self) -> bool:
        return _age(self._path) < _OPENS_FOR

    def write(self, membership: Membership) -> None:
        try:
            atomic.write_file(self._path, msgspec.json.encode(membership) + b"\n")
        except OSError as error:
            raise KmsError(f"cannot write {self._path}: {error.strerror}") from None


class _StoredKey(Struct):
    begun: int
    secret: bytes


class OneTimeKeyFile:
    """The private key to which another node seals the new KEK. It must never reach a disk."""

    def __init__(self, keyring: Path) -> None:
        self._path = _FOLDER / hashlib.sha256(os.fsencode(keyring.resolve())).hexdigest()[:16]

    def read(self, begun: int) -> PrivateKey | None:
        """None if it was lost, has expired, or was made for another rotation."""
        with contextlib.suppress(OSError, ValueError):
            stored = msgspec.json.decode(self._path.read_bytes(), type=_StoredKey)
            if stored.begun == begun and _age(self._path) < _OPENS_FOR:
                return PrivateKey(stored.secret, post_quantum=True)
        return None

    def read_or_create(self, begun: int) -> PrivateKey:
        if (key := self.read(begun)) and _age(self._path) < _OFFERED_FOR:
            return key
        self.require_folder()
        key = PrivateKey.generate(post_quantum=True)
        try:
            atomic.write_file(self._path, msgspec.json.encode(_StoredKey(begun, key.secret)))
        except OSError as error:
            raise KmsError(f"cannot write a one-time key in {_FOLDER}: {error.strerror}") from None
        return key

    def require_folder(self) -> None:
        """It makes nothing, so a dry run may call it."""
        folder = _FOLDER if _FOLDER.is_dir() else _FOLDER.parent
        if not is_in_memory(folder):
            raise KmsError(
                f"{_FOLDER} is not on a tmpfs, so a one-time key would reach the disk",
                f"run `mkdir -p {_FOLDER} && mount -t tmpfs -o mode=700 tmpfs {_FOLDER}`",
            )
        if not os.access(folder, os.W_OK):
            raise KmsError(f"cannot write a one-time key in {_FOLDER}", "run this as root")

    def destroy(self) -> None:
        self._path.unlink(missing_ok=True)


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime
