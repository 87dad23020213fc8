"""Wraps with the keys in a keyring file."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path

from kmsplugin.daemon.backends.local import tpm
from kmsplugin.daemon.backends.local.keyring import Entry, Keyring, read_file
from kmsplugin.daemon.backends.local.sealed import Opened, open_keyring
from kmsplugin.daemon.core.backend import Kek, Listing
from kmsplugin.daemon.errors import NoWritingKey, Unavailable, UnknownKey
from kmsplugin.daemon.files import rereadable
from kmsplugin.daemon.formats import aead
from kmsplugin.daemon.formats.recovery import PrivateKey


class LocalBackend:
    """A keyring file as a backend, plain or sealed.

    A key that it has once read stays usable until it is retired, since this may be the last copy of a file that was
    deleted or replaced.
    """

    name = "local"
    timeout = tpm.TIMEOUT + 1
    max_calls = 8
    shared = False
    revocable = False
    foreign_reader = None

    def __init__(self, path: Path, tpm_name: str | None = None, recovery_keys: Sequence[PrivateKey] = ()) -> None:
        """`recovery_keys` take the TPM's place altogether, so that a drill cannot pass without them."""
        self._path = rereadable(path)
        self._tpm, self._recovery_keys = tpm.Tpm(tpm_name), recovery_keys
        self._opened: tuple[bytes, Opened] | None = None
        self._entries: dict[str, Entry] = {}
        self._active = 0  # The version that the file last had active.
        self._lost: dict[str, Entry] = {}
        self._opening = threading.Lock()
        self._failed = -float("inf"), Unavailable()  # When, and what went wrong.

    def list_keys(self) -> Listing:
        opened = self._read()
        active = next((kek for kek in opened.ring.keks if kek.version == opened.ring.active), None)
        damaged = f"{self._path} was altered, and the recovery key no longer opens it; run `kmsplugin key seal`"
        return Listing(
            opened.ring.keks,
            active or NoWritingKey(f"keyring {self._path} has no active key"),
            warnings=(damaged,) if opened.sealed and not opened.recovery else (),
            remembered=tuple(entry.kek for entry in self._lost.values()),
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
                self._open(read_file(self._path), self._path)
            except Unavailable as error:
                raise error.within("its keys are only in the daemon's memory") from None

    def close(self) -> None:
        self._opened, self._entries, self._lost = None, {}, {}

    def _entry(self, kek: Kek) -> Entry:
        entry = self._entries.get(kek.id) or self._lost.get(kek.id) or self._read().ring.by_id.get(kek.id)
        if entry is None:
            raise UnknownKey(f"keyring {self._path} no longer has {kek.id}")
        return entry

    def _read(self) -> Opened:
        """Reads the file on every call, and opens it again if it has changed."""
        asked = time.monotonic()
        with self._opening:
            # Those who waited while the TPM hung share that one failure.
            if self._failed[0] > asked:
                raise self._failed[1]
            try:
                data = read_file(self._path)
                if (opened := self._opened) is None or opened[0] != data:
                    opened = self._opened = data, self._open(data, self._path)
                    self._remember(opened[1].ring)
            except Unavailable as error:
                self._opened, self._failed = None, (time.monotonic(), error)
                raise
        return opened[1]

    def _remember(self, ring: Keyring) -> None:
        """A key that leaves the file was retired if it is older than the active one, and was lost otherwise."""
        floor = min(self._active, ring.active or 0)
        leaving = {kek_id: entry for kek_id, entry in self._entries.items() if entry.version >= floor}
        self._lost = {kek_id: entry for kek_id, entry in (self._lost | leaving).items() if kek_id not in ring.by_id}
        self._entries, self._active = ring.by_id, ring.active or 0

    def _open(self, data: bytes, path: Path) -> Opened:
        return open_keyring(data, path, None if self._recovery_keys else self._tpm, self._recovery_keys)
