"""Wraps with the keys in a keyring file."""

from pathlib import Path

from kmsplugin.backends.local import keyring
from kmsplugin.core.backend import Kek, Listing
from kmsplugin.core.errors import NoWritingKey, Unavailable, UnknownKey
from kmsplugin.core.formats import aead
from kmsplugin.files import read_text


class LocalBackend:
    """A keyring file as a backend."""

    name = "local"
    timeout = 3.0
    shared = False
    foreign_reader = None

    def __init__(self, path: Path) -> None:
        self._path = path
        self._parsed: tuple[str, keyring.Keyring] | None = None

    def list_keys(self) -> Listing:
        ring = self._read()
        active = next((kek for kek in ring.keks if kek.version == ring.active), None)
        return Listing(ring.keks, active or NoWritingKey(f"keyring {self._path} has no active key"))

    def wrap(self, kek: Kek, plaintext: bytes, aad: bytes) -> bytes:
        return aead.seal(self._entry(kek).subkey("wrap"), plaintext, aad)

    def unwrap(self, kek: Kek, wrapped: bytes, aad: bytes) -> bytes:
        return aead.unseal(self._entry(kek).subkey("wrap"), wrapped, aad)

    def derive(self, kek: Kek) -> bytes:
        return self._entry(kek).subkey("derive")

    def close(self) -> None:
        self._parsed = None

    def _entry(self, kek: Kek) -> keyring.Entry:
        entry = self._read().by_id.get(kek.id)
        if entry is None:
            raise UnknownKey(f"keyring {self._path} no longer has {kek.id}")
        return entry

    def _read(self) -> keyring.Keyring:
        """Reads the file on every call, so nothing is wrapped under a key that only memory holds."""
        parsed = self._parsed
        try:
            text = read_text(self._path, "keyring")
            if parsed is None or parsed[0] != text:
                parsed = self._parsed = text, keyring.decode(text, self._path)
        except Unavailable:
            self._parsed = None
            raise
        return parsed[1]
