"""Wraps with the keys in a keyring file."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path

from kmsplugin.daemon.backends.local import tpm
from kmsplugin.daemon.backends.local.keyring import Entry
from kmsplugin.daemon.backends.local.sealed import FORMAT as SEALED_FORMAT
from kmsplugin.daemon.backends.local.sealed import Opened, open_keyring
from kmsplugin.daemon.core.backend import Kek, Listing
from kmsplugin.daemon.errors import NoWritingKey, Unavailable, UnknownKey
from kmsplugin.daemon.files import read_text
from kmsplugin.daemon.formats import aead
from kmsplugin.daemon.formats.recovery import PrivateKey


class LocalBackend:
    """A keyring file as a backend, plain or sealed."""

    name = "local"
    timeout = tpm.TIMEOUT + 1
    max_calls = 8
    shared = False
    foreign_reader = None

    def __init__(self, path: Path, tpm_name: str | None = None, recovery_keys: Sequence[PrivateKey] = ()) -> None:
        """`recovery_keys` take the TPM's place altogether, so that a drill cannot pass without them."""
        self._path = path
        self._tpm, self._recovery_keys = tpm.Tpm(tpm_name), recovery_keys
        self._opened: tuple[str, Opened] | None = None
        self._opening = threading.Lock()
        self._failed = -float("inf"), ""  # When, and what went wrong.

    def list_keys(self) -> Listing:
        opened = self._read()
        active = next((kek for kek in opened.ring.keks if kek.version == opened.ring.active), None)
        damaged = f"{self._path} was altered, and the recovery key no longer opens it; run `kmsplugin key seal`"
        return Listing(
            opened.ring.keks,
            active or NoWritingKey(f"keyring {self._path} has no active key"),
            warnings=(damaged,) if opened.sealed and not opened.recovery else (),
        )

    def wrap(self, kek: Kek, plaintext: bytes, aad: bytes) -> bytes:
        return aead.seal(self._entry(kek).subkey("wrap"), plaintext, aad)

    def unwrap(self, kek: Kek, wrapped: bytes, aad: bytes) -> bytes:
        return aead.unseal(self._entry(kek).subkey("wrap"), wrapped, aad)

    def derive(self, kek: Kek) -> bytes:
        return self._entry(kek).subkey("derive")

    def prove_unsealing(self) -> None:
        if self._read().sealed:
            try:
                self._open(read_text(self._path, "keyring"), self._path)
            except Unavailable as error:
                raise Unavailable(f"its keys are only in the daemon's memory: {error}") from None

    def close(self) -> None:
        self._opened = None

    def _entry(self, kek: Kek) -> Entry:
        # A TPM may take seconds over a changed file. The next refresh waits for it, and a key in memory does not.
        known = self._opened
        if (
            known
            and kek.id in known[1].ring.by_id
            and known[1].sealed
            and SEALED_FORMAT in read_text(self._path, "keyring")
        ):
            return known[1].ring.by_id[kek.id]
        entry = self._read().ring.by_id.get(kek.id)
        if entry is None:
            raise UnknownKey(f"keyring {self._path} no longer has {kek.id}")
        return entry

    def _read(self) -> Opened:
        """Reads the file on every call, so that nothing is wrapped under the key of a file that is gone."""
        asked = time.monotonic()
        with self._opening:
            # Those who waited while the TPM hung share that one failure.
            if self._failed[0] > asked:
                raise Unavailable(self._failed[1])
            try:
                text = read_text(self._path, "keyring")
                if (opened := self._opened) is None or opened[0] != text:
                    opened = self._opened = text, self._open(text, self._path)
            except Unavailable as error:
                self._opened, self._failed = None, (time.monotonic(), str(error))
                raise
        return opened[1]

    def _open(self, text: str, path: Path) -> Opened:
        return open_keyring(text, path, None if self._recovery_keys else self._tpm, self._recovery_keys)
