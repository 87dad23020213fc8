"""The ciphertext that the apiserver stores. docs/formats.md gives it byte by byte."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from kmsplugin.daemon.errors import BadCiphertext
from kmsplugin.daemon.formats import aead

MAX_PLAINTEXT = 512
MAX_CIPHERTEXT = 1024  # The apiserver's limit.

_VERSION = 1
_DIRECT = bytes([_VERSION, 1])
_HIERARCHY = bytes([_VERSION, 2])
_PLAIN_TRANSIT = re.compile(rb"vault:v([1-9][0-9]{0,8}):[A-Za-z0-9+/]+={0,2}")


@dataclass(frozen=True, slots=True)
class WrappedDek:
    """What Encrypt answers, and Decrypt is handed back."""

    key_id: str
    ciphertext: bytes
    annotations: Mapping[str, bytes] = field(default_factory=dict)

    def plain_transit_version(self) -> int | None:
        """The transit key's version if vault-kubernetes-kms wrapped this DEK, else None."""
        found = _PLAIN_TRANSIT.fullmatch(self.ciphertext) if self.key_id.isdecimal() else None
        return int(found[1]) if found else None


@dataclass(frozen=True, slots=True)
class Direct:
    """A DEK wrapped by the KEK."""

    wrapped: bytes

    @staticmethod
    def aad(key_id: str) -> bytes:
        return _dek_aad(key_id, _DIRECT)

    def encode(self) -> bytes:
        return _DIRECT + self.wrapped


@dataclass(frozen=True, slots=True)
class Hierarchical:
    """A DEK sealed under the intermediate key, and that key wrapped by the KEK."""

    carried: bytes
    sealed: bytes

    @classmethod
    def seal(cls, intermediate: bytes, carried: bytes, key_id: str, dek: bytes) -> "Hierarchical":
        return cls(carried, aead.seal(intermediate, dek, _dek_aad(key_id, _hierarchy_head(carried))))

    def unseal(self, intermediate: bytes, key_id: str) -> bytes:
        # The carried key is authenticated too, so damage to it shows before the day it is needed.
        return aead.unseal(intermediate, self.sealed, _dek_aad(key_id, _hierarchy_head(self.carried)))

    def encode(self) -> bytes:
        return _hierarchy_head(self.carried) + self.sealed


def decode(ciphertext: bytes) -> Direct | Hierarchical:
    if not 2 < len(ciphertext) <= MAX_CIPHERTEXT:
        raise BadCiphertext(f"a ciphertext has 3 to {MAX_CIPHERTEXT} bytes, and this has {len(ciphertext)}")
    head, body = ciphertext[:2], ciphertext[2:]
    if head == _DIRECT:
        return Direct(body)
    if head != _HIERARCHY:
        raise BadCiphertext(
            f"unknown ciphertext format (version {head[0]}, mode {head[1]}): "
            "it was altered, or written by a newer kmsplugin"
        )
    end = 2 + int.from_bytes(body[:2])
    if not 2 < end < len(body):
        raise BadCiphertext(aead.NOT_AUTHENTIC)
    return Hierarchical(body[2:end], body[end:])


def intermediate_key(derived: bytes, kek_id: str) -> bytes:
    return aead.expand(derived, f"kmsplugin/v1/intermediate\0{kek_id}")


def carried_aad(kek_id: str) -> bytes:
    return f"kmsplugin/v1/intermediate\0{kek_id}".encode()


def _hierarchy_head(carried: bytes) -> bytes:
    return _HIERARCHY + len(carried).to_bytes(2) + carried


def _dek_aad(key_id: str, head: bytes) -> bytes:
    # No key id holds a zero byte, so the parts cannot shift.
    return f"kmsplugin/v1/dek\0{key_id}\0".encode() + head
