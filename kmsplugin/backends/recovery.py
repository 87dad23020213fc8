"""The recovery private key: its file, and the backend that reads with it."""

from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from kmsplugin import files
from kmsplugin.core.backend import Kek, Listing
from kmsplugin.core.errors import KmsError, NoWritingKey, Unavailable, UnknownKey
from kmsplugin.core.formats.envelope import WrappedDek
from kmsplugin.core.formats.recovery import PrivateKey, PublicKey

ONLINE = "the recovery private key is online; remove this backend and the file once `check --next-config` allows it"
_ONLY_READS = "a recovery backend only opens recovery annotations"


def create_key(path: Path) -> PublicKey:
    key = X25519PrivateKey.generate()
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    try:
        with files.locked_folder(path.parent):
            files.create_file(path, pem)
    except FileExistsError:
        raise KmsError(f"{path} exists, and is never overwritten; name a new file") from None
    except OSError as error:
        raise KmsError(f"cannot write {path}: {error.strerror}") from None
    return PrivateKey(key).public


def read_key(path: Path) -> PrivateKey:
    # A key that was kept in a password manager or typed from paper comes back with stray blanks.
    lines = [line.strip() for line in files.read_text(path, "recovery key").splitlines()]
    try:
        key = serialization.load_pem_private_key("\n".join(filter(None, lines)).encode(), password=None)
    except TypeError:
        raise Unavailable(f"recovery key {path} has a passphrase; remove it with `openssl pkey`") from None
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, X25519PrivateKey):
        raise Unavailable(f"{path} is not the private key file that `kmsplugin recovery-key` wrote")
    return PrivateKey(key)


class RecoveryBackend:
    """Reads with the recovery private key, while a cluster moves to a new KEK."""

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
