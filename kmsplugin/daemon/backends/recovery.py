"""Reads with the recovery private key."""

import base64
import contextlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from kmsplugin.daemon.core.backend import Kek, Listing
from kmsplugin.daemon.errors import NoWritingKey, Unavailable, UnknownKey
from kmsplugin.daemon.files import read_text
from kmsplugin.daemon.formats.envelope import WrappedDek
from kmsplugin.daemon.formats.recovery import SECRET_SIZE, PrivateKey, PublicKey

POST_QUANTUM_LABEL = "KMSPLUGIN MLKEM768-X25519 PRIVATE KEY"
_MAX_BYTES = 64 << 10
_ONLINE = "the recovery private key is online; take this backend out with `kmsplugin migrate`, and then delete the file"
_ONLY_READS = "a recovery backend can only decrypt"


class RecoveryBackend:
    """Opens recovery annotations, while a cluster moves to a new KEK."""

    name = "recovery"
    timeout = 3.0
    max_calls = 8
    shared = False
    revocable = True

    def __init__(self, key: Path | PrivateKey) -> None:
        """`key` is a file that the config names, or a key that `kmsplugin migrate` has lent."""
        self.foreign_reader = self
        self._key = key
        self._public: PublicKey | None = None

    def list_keys(self) -> Listing:
        self._public = public = self._read().public
        kek = Kek(f"recovery:{public.fingerprint}", 1, derivable=False)
        return Listing((kek,), NoWritingKey(_ONLY_READS), warnings=(_ONLINE,) if isinstance(self._key, Path) else ())

    def claim(self, wrapped: WrappedDek, keys: Collection[Kek]) -> Kek | None:
        if self._public is None:
            raise UnknownKey("the recovery key cannot be read; see `kmsplugin status`")
        self._public.claim(wrapped)
        return next(iter(keys), None)

    def open_foreign(self, kek: Kek, wrapped: WrappedDek) -> bytes:
        return self._read().open(wrapped)

    def wrap(self, kek: Kek, plaintext: bytes, aad: bytes) -> NoReturn:
        raise NoWritingKey(_ONLY_READS)

    def unwrap(self, kek: Kek, wrapped: bytes, aad: bytes) -> NoReturn:
        raise UnknownKey(_ONLY_READS)

    def derive(self, kek: Kek) -> NoReturn:
        raise UnknownKey(_ONLY_READS)

    def close(self) -> None:
        pass

    def _read(self) -> PrivateKey:
        """Each call reads a file again, so that the key leaves memory when the file leaves the node."""
        return read_key(self._key) if isinstance(self._key, Path) else self._key


def read_key(path: Path) -> PrivateKey:
    return decode_key(read_key_text(path), path)


def read_key_text(path: Path) -> str:
    return read_text(path, "recovery key", limit=_MAX_BYTES)


def decode_key(text: str, path: Path) -> PrivateKey:
    # A key that was kept in a password manager or typed from paper comes back with stray blanks.
    text = "\n".join(filter(None, map(str.strip, text.splitlines())))
    if found := re.search(
        f"-----BEGIN {POST_QUANTUM_LABEL}-----(.*)-----END {POST_QUANTUM_LABEL}-----", text, re.DOTALL
    ):
        with contextlib.suppress(ValueError):
            body = base64.b64decode("".join(found[1].split()), validate=True)
            key = PrivateKey(body[:SECRET_SIZE], post_quantum=True)
            if body[SECRET_SIZE:].hex() == key.public.fingerprint:
                return key
        raise Unavailable(f"recovery key {path} is damaged: its checksum is wrong")
    try:
        loaded = serialization.load_pem_private_key(text.encode(), password=None)
    except TypeError:
        raise Unavailable(f"recovery key {path} has a passphrase; remove it with `openssl pkey`") from None
    except (ValueError, UnsupportedAlgorithm):
        loaded = None
    if not isinstance(loaded, X25519PrivateKey):
        raise Unavailable(
            f"{path} is not a private key from `kmsplugin recovery-key`; if it is one share, "
            "use `--join` to get the key"
        )
    return PrivateKey(loaded.private_bytes_raw())
