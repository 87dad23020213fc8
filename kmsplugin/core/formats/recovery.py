"""Sealing a DEK to an offline public key with HPKE (RFC 9180), and opening it again."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from kmsplugin.core.errors import BadCiphertext, UnknownKey
from kmsplugin.core.formats import keyid
from kmsplugin.core.formats.envelope import WrappedDek

ANNOTATION = "recovery.kmsplugin.internal"

_VERSION = b"\x01"
_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_TEXT = re.compile(r"x25519:([0-9a-f]{64}):([0-9a-f]{8})")


@dataclass(frozen=True)
class PublicKey:
    raw: bytes

    @classmethod
    def parse(cls, text: str) -> "PublicKey":
        """Raises ValueError without repeating the text, which may be a private key pasted by mistake."""
        found = _TEXT.fullmatch(text.strip())
        if found is None:
            raise ValueError("expected the public key that `kmsplugin recovery-key` printed, x25519:...")
        key = cls(bytes.fromhex(found[1]))
        # Any 32 bytes are a public key, so without this check a typo would seal every DEK to nobody.
        if key.fingerprint != found[2]:
            raise ValueError("the public key's checksum is wrong; copy it again")
        return key

    @cached_property
    def fingerprint(self) -> str:
        return keyid.fingerprint("recovery", self.raw)[:8]

    def __str__(self) -> str:
        return f"x25519:{self.raw.hex()}:{self.fingerprint}"

    def claim(self, wrapped: WrappedDek) -> None:
        """Raises UnknownKey unless the DEK was sealed to this key."""
        theirs, ours = sealed_to(wrapped), self.fingerprint
        if theirs is None:
            raise UnknownKey("this DEK was not sealed to a recovery key")
        if theirs != ours:
            raise UnknownKey(
                f"wrong recovery private key: this DEK was sealed to {theirs}, and the key file holds {ours}"
            )

    def annotate(self, wrapped: WrappedDek, dek: bytes) -> WrappedDek:
        sealed = _SUITE.encrypt(dek, X25519PublicKey.from_public_bytes(self.raw), info=_info(wrapped))
        return WrappedDek(wrapped.key_id, wrapped.ciphertext, {ANNOTATION: _VERSION + sealed})


@dataclass(frozen=True)
class PrivateKey:
    key: X25519PrivateKey = field(repr=False)

    @property
    def public(self) -> PublicKey:
        return PublicKey(self.key.public_key().public_bytes_raw())

    def open(self, wrapped: WrappedDek) -> bytes:
        self.public.claim(wrapped)
        value = wrapped.annotations[ANNOTATION]
        if not value.startswith(_VERSION):
            raise BadCiphertext("unknown recovery annotation format: altered, or from a newer kmsplugin")
        try:
            return _SUITE.decrypt(value[1:], self.key, info=_info(wrapped))
        except (InvalidTag, ValueError):
            raise BadCiphertext(
                "the recovery annotation does not open: it, the key id or the ciphertext was altered"
            ) from None


def sealed_to(wrapped: WrappedDek) -> str | None:
    """The fingerprint of the recovery key that covers this DEK, if one does."""
    parsed = keyid.parse(wrapped.key_id)
    return parsed.recovery if parsed and ANNOTATION in wrapped.annotations else None


def _info(wrapped: WrappedDek) -> bytes:
    return f"kmsplugin/v1/recovery\0{wrapped.key_id}\0".encode() + wrapped.ciphertext
