"""The plain keyring's format. docs/formats.md describes it."""

import base64
import binascii
import contextlib
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.errors import Unavailable
from kmsplugin.daemon.files import read_bytes, without_repeats
from kmsplugin.daemon.formats import aead, keyid
from kmsplugin.daemon.formats.recovery import PublicKey

_FORMAT_V1, _FORMAT_V2 = "kmsplugin-keyring-v1", "kmsplugin-keyring-v2"
_UNREADABLE: dict[type, Code] = {FileNotFoundError: Code.KEYRING_MISSING, PermissionError: Code.KEYRING_FORBIDDEN}


@dataclass(frozen=True)
class Entry:
    version: int
    created: datetime
    material: bytes = field(repr=False)

    @classmethod
    def generate(cls, version: int) -> "Entry":
        return cls(version, datetime.now(UTC).replace(microsecond=0), secrets.token_bytes(aead.KEY_SIZE))

    @cached_property
    def kek(self) -> Kek:
        fingerprint = self.subkey(f"fingerprint/{self.version}")[:8].hex()
        return Kek(
            keyid.kek_id("local", self.version, fingerprint), self.version, self.created, algorithm="AES-256-GCM"
        )

    def subkey(self, purpose: str) -> bytes:
        return aead.expand(self.material, f"kmsplugin/v1/local/{purpose}")


@dataclass(frozen=True)
class Keyring:
    """The versions of a local KEK. It is stored as v2 only if it has a recovery key, so a v1 file stays v1."""

    entries: tuple[Entry, ...]
    active: int | None
    recovery: PublicKey | None = None

    @cached_property
    def by_id(self) -> dict[str, Entry]:
        return {entry.kek.id: entry for entry in self.entries}

    @property
    def keks(self) -> tuple[Kek, ...]:
        return tuple(replace(entry.kek, recovery=self.recovery) for entry in self.entries)

    def encode(self) -> bytes:
        keys = [
            _StoredKey(entry.version, entry.kek.id, entry.created, base64.b64encode(entry.material).decode())
            for entry in sorted(self.entries, key=lambda entry: entry.version)
        ]
        stored = _StoredV1(_FORMAT_V1, self.active, keys)
        if self.recovery:
            stored = _StoredV2(_FORMAT_V2, self.active, keys, str(self.recovery))
        return msgspec.json.format(msgspec.json.encode(stored)) + b"\n"


# Unknown fields are refused: a rewrite would drop them, and they might be somebody's keys.
class _StoredKey(msgspec.Struct, forbid_unknown_fields=True):
    version: Annotated[int, msgspec.Meta(ge=1, lt=10**9)]
    id: str
    created: Annotated[datetime, msgspec.Meta(tz=True)]
    key: str


class _StoredV1(msgspec.Struct, forbid_unknown_fields=True):
    format: str
    active: int | None
    keys: list[_StoredKey]


class _StoredV2(_StoredV1):
    recovery_public_key: str


def read_file(path: Path, what: str = "keyring") -> bytes:
    try:
        return read_bytes(path, what)
    except Unavailable as error:
        error.code = _UNREADABLE.get(type(error.__context__), Code.NONE)
        raise


def decode(data: bytes, path: Path) -> Keyring:
    with damage_explained(data, path):
        document = document_of(data)
        if (kind := document.get("format")) not in (_FORMAT_V1, _FORMAT_V2):
            newer = isinstance(kind, str) and kind.startswith("kmsplugin-keyring-")
            raise Unavailable(f"{path} is {'from a newer kmsplugin' if newer else 'not a kmsplugin keyring'}")
        stored = msgspec.convert(document, _StoredV2 if kind == _FORMAT_V2 else _StoredV1)
        entries = tuple(_entry(key) for key in stored.keys)
        versions = [entry.version for entry in entries]
        if len(set(versions)) < len(versions):
            raise ValueError("a version is listed twice")
        if not entries:
            raise ValueError("it lists no key")
        if stored.active is not None and stored.active not in versions:
            raise ValueError(f"the active version, {stored.active}, is not in it")
        return Keyring(entries, stored.active, _recovery_key(stored))


def document_of(data: bytes) -> dict[str, Any]:
    document = json.loads(data, object_pairs_hook=without_repeats)
    return document if isinstance(document, dict) else {}


@contextlib.contextmanager
def damage_explained(data: bytes, path: Path) -> Iterator[None]:
    """Turns a parser's error into words that repeat nothing of the file."""
    try:
        yield
    except json.JSONDecodeError as error:
        cause = f"it is cut short or not JSON, at line {error.lineno}" if data.strip() else "it is empty"
    except UnicodeDecodeError:
        cause = "it is not UTF-8"
    except msgspec.ValidationError as error:
        # An unknown field's name is the one piece of the file that msgspec would repeat.
        cause = "it has an unknown field" if "unknown field" in str(error) else str(error)
    except RecursionError:
        cause = "it is nested far too deeply"
    except ValueError as error:
        cause = str(error)
    else:
        return
    raise Unavailable(
        f"keyring {path} is damaged: {cause}; restore it from a backup or another node", code=Code.KEYRING_DAMAGED
    )


def _recovery_key(stored: _StoredV1) -> PublicKey | None:
    try:
        return PublicKey.parse(stored.recovery_public_key) if isinstance(stored, _StoredV2) else None
    except ValueError:
        raise ValueError("its recovery_public_key is cut short, or does not match its checksum") from None


def _entry(stored: _StoredKey) -> Entry:
    try:
        material = base64.b64decode(stored.key.encode("ascii", "replace"), validate=True)
    except binascii.Error:
        material = b""
    entry = Entry(stored.version, stored.created, material)
    # Without this check, one flipped bit would pass for a lost key and a new one.
    if len(material) != aead.KEY_SIZE or entry.kek.id != stored.id:
        raise ValueError(f"the key of version {stored.version} does not match its id")
    return entry
