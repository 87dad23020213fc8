"""Reads with the recovery private key."""

from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from kmsplugin.backends.recovery.keyfile import read_key
from kmsplugin.core.backend import Kek, Listing
from kmsplugin.core.errors import NoWritingKey, UnknownKey
from kmsplugin.core.formats.envelope import WrappedDek
from kmsplugin.core.formats.recovery import PublicKey

ONLINE = "the recovery private key is online; remove this backend and the file once `check --next-config` allows it"
_ONLY_READS = "a recovery backend only opens recovery annotations"


class RecoveryBackend:
    """Opens recovery annotations, while a cluster moves to a new KEK."""

    name = "recovery"
    timeout = 3.0
    shared = False

    def __init__(self, key_file: Path) -> None:
        self.foreign_reader = self
        self._path = key_file
        # Each call reads the file, so the private key leaves memory when the file leaves the node.
        self._public: PublicKey | None = None

    def list_keys(self) -> Listing:
        self._public = public = read_key(self._path).public
        kek = Kek(f"recovery:{public.fingerprint}", 1, derivable=False)
        return Listing((kek,), NoWritingKey(_ONLY_READS), warnings=(ONLINE,))

    def claim(self, wrapped: WrappedDek, keys: Collection[Kek]) -> Kek | None:
        if self._public is None:
            raise UnknownKey(f"the recovery key {self._path} cannot be read; see `kmsplugin status`")
        self._public.claim(wrapped)
        return next(iter(keys), None)

    def open_foreign(self, kek: Kek, wrapped: WrappedDek) -> bytes:
        return read_key(self._path).open(wrapped)

    def wrap(self, kek: Kek, plaintext: bytes, aad: bytes) -> NoReturn:
        raise NoWritingKey(_ONLY_READS)

    def unwrap(self, kek: Kek, wrapped: bytes, aad: bytes) -> NoReturn:
        raise UnknownKey(_ONLY_READS)

    def derive(self, kek: Kek) -> NoReturn:
        raise UnknownKey(_ONLY_READS)

    def close(self) -> None:
        pass
