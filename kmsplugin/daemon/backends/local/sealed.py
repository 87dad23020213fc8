"""The sealed keyring's format: a plain keyring under a file key, which a TPM or a recovery key gives back."""

import base64
import contextlib
import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kmsplugin.daemon.backends.local import keyring
from kmsplugin.daemon.backends.local.keyring import Keyring
from kmsplugin.daemon.backends.local.tpm import SealedSecret, Tpm
from kmsplugin.daemon.errors import BadCiphertext, Unavailable
from kmsplugin.daemon.formats import aead
from kmsplugin.daemon.formats.recovery import PrivateKey, PublicKey

FORMAT = "kmsplugin-keyring-sealed-v1"
_LABEL = b"kmsplugin/v1/keyring"
_DIGEST_SIZE = 32


# The two copies of the file key stay text until one is needed, so that damage to one leaves the other usable.
class _ToTpm(msgspec.Struct, forbid_unknown_fields=True):
    parent: str
    public: str
    private: str


class _ToRecovery(msgspec.Struct, forbid_unknown_fields=True):
    public_key: str
    file_key: str

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(f"{self.public_key}\0{self.file_key}".encode()).digest()


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    format: str
    tpm: _ToTpm
    recovery: _ToRecovery
    keyring: bytes


@dataclass(frozen=True)
class Opened:
    """A keyring file of either form."""

    ring: Keyring
    sealed: bool = False
    # The key that also opens a sealed file. None if that copy has been altered.
    recovery: PublicKey | None = None


def seal(ring: Keyring, tpm: Tpm, recovery: PublicKey) -> bytes:
    # A new file key for each write, so that a replaced recovery key and an old copy open nothing newer.
    file_key = secrets.token_bytes(aead.KEY_SIZE)
    held = tpm.seal(file_key)
    to_recovery = _ToRecovery(str(recovery), _text(recovery.seal(file_key, _LABEL)))
    to_tpm = _ToTpm(_text(held.parent), _text(held.public), _text(held.private))
    stored = _Stored(FORMAT, to_tpm, to_recovery, aead.seal(file_key, to_recovery.digest + ring.encode(), _LABEL))
    return msgspec.json.format(msgspec.json.encode(stored)) + b"\n"


def open_keyring(data: bytes, path: Path, tpm: Tpm | None, recovery_keys: Sequence[PrivateKey] = ()) -> Opened:
    """A sealed file is opened by the recovery key that it names, if that is given, and else by the TPM."""
    with keyring.damage_explained(data, path):
        document = keyring.document_of(data)
        if document.get("format") != FORMAT:
            return Opened(keyring.decode(data, path))
        stored = msgspec.convert(document, _Stored)
        file_key = _file_key(stored, path, tpm, recovery_keys)
        try:
            content = aead.unseal(file_key, stored.keyring, _LABEL)
        except BadCiphertext:
            raise ValueError("its sealed keys were altered") from None
        intact = content[:_DIGEST_SIZE] == stored.recovery.digest
        recovery = PublicKey.parse(stored.recovery.public_key) if intact else None
        return Opened(keyring.decode(content[_DIGEST_SIZE:], path), True, recovery)


def _file_key(stored: _Stored, path: Path, tpm: Tpm | None, recovery_keys: Sequence[PrivateKey]) -> bytes:
    for key in recovery_keys:
        with contextlib.suppress(BadCiphertext, ValueError):
            return key.unseal(_bytes(stored.recovery.file_key), _LABEL)
    causes, fix = [], ""
    if recovery_keys:
        theirs, ours = stored.recovery.public_key[-8:], [key.public.fingerprint for key in recovery_keys]
        wrong = f"it needs the recovery key {theirs!a}, not {', '.join(ours)}"
        causes.append("its copy for the recovery key is damaged" if theirs in ours else wrong)
    if tpm is not None:
        try:
            return tpm.unseal(SealedSecret(*map(_bytes, msgspec.structs.astuple(stored.tpm))))
        except Unavailable as error:
            causes.append(error.cause)
            fix = error.fix
    raise Unavailable(f"cannot unseal keyring {path}: {'; and '.join(causes)}", fix)


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)
