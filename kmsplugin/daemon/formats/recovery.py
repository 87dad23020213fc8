"""Sealing a DEK to an offline public key with HPKE (RFC 9180), and opening it again."""

import base64
import hashlib
import re
import secrets
from dataclasses import dataclass, field
from functools import cached_property

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey, MLKEM768PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from kmsplugin.daemon.errors import BadCiphertext, UnknownKey
from kmsplugin.daemon.formats import keyid
from kmsplugin.daemon.formats.envelope import WrappedDek

ANNOTATION = "recovery.kmsplugin.internal"
SECRET_SIZE = 32

_X25519_SIZE, _MLKEM_SEED_SIZE = 32, 64
# By the annotation's version: 1 is X25519, and 2 adds ML-KEM-768.
_SUITES = {
    version: hpke.Suite(kem, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    for version, kem in ((1, hpke.KEM.X25519), (2, hpke.KEM.MLKEM768_X25519))
}
_TEXT = re.compile(r"(?:x25519:([0-9a-f]{64})|mlkem768x25519:([A-Za-z0-9+/]{1621}[AQgw]==)):([0-9a-f]{8})")


@dataclass(frozen=True)
class PublicKey:
    """An X25519 key, or an ML-KEM-768 key followed by one."""

    raw: bytes

    @classmethod
    def parse(cls, text: str) -> "PublicKey":
        """Raises ValueError without repeating the text, which may be a private key pasted by mistake."""
        found = _TEXT.fullmatch(text.strip())
        if found is None:
            raise ValueError("expected the public key that `kmsplugin recovery-key` printed, whole and on one line")
        key = cls(bytes.fromhex(found[1]) if found[1] else base64.b64decode(found[2]))
        # Any 32 bytes are a public key, so without this check a typo would seal every DEK to nobody.
        if key.fingerprint != found[3]:
            raise ValueError("the public key's checksum is wrong; copy it again")
        key._for_hpke()
        return key

    @property
    def version(self) -> int:
        return 1 if len(self.raw) == _X25519_SIZE else 2

    @cached_property
    def fingerprint(self) -> str:
        return keyid.fingerprint("recovery", self.raw)[:8]

    def __str__(self) -> str:
        key = (
            f"x25519:{self.raw.hex()}" if self.version == 1 else f"mlkem768x25519:{base64.b64encode(self.raw).decode()}"
        )
        return f"{key}:{self.fingerprint}"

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
        sealed = self.seal(dek, _info(self.version, wrapped))
        return WrappedDek(wrapped.key_id, wrapped.ciphertext, {ANNOTATION: sealed})

    def seal(self, secret: bytes, info: bytes) -> bytes:
        return bytes([self.version]) + _SUITES[self.version].encrypt(secret, self._for_hpke(), info=info)

    def _for_hpke(self) -> X25519PublicKey | hpke.MLKEM768X25519PublicKey:
        classic = X25519PublicKey.from_public_bytes(self.raw[-_X25519_SIZE:])
        if self.version == 1:
            return classic
        return hpke.MLKEM768X25519PublicKey(MLKEM768PublicKey.from_public_bytes(self.raw[:-_X25519_SIZE]), classic)


@dataclass(frozen=True)
class PrivateKey:
    """32 bytes: the X25519 key itself, or if `post_quantum`, the seed of both halves."""

    secret: bytes = field(repr=False)
    post_quantum: bool = False

    @classmethod
    def generate(cls, *, post_quantum: bool) -> "PrivateKey":
        secret = secrets.token_bytes(SECRET_SIZE) if post_quantum else X25519PrivateKey.generate().private_bytes_raw()
        return cls(secret, post_quantum)

    @cached_property
    def public(self) -> PublicKey:
        return PublicKey(b"".join(half.public_key().public_bytes_raw() for half in self._halves if half))

    def open(self, wrapped: WrappedDek) -> bytes:
        self.public.claim(wrapped)
        return self.unseal(wrapped.annotations[ANNOTATION], _info(self.public.version, wrapped))

    def unseal(self, value: bytes, info: bytes) -> bytes:
        version, (lattice, classic) = self.public.version, self._halves
        # The key decides the version, so no annotation can talk a post-quantum key down to its classic half.
        if value[:1] != bytes([version]):
            raise BadCiphertext("unknown recovery annotation format: altered, or from a newer kmsplugin")
        key = hpke.MLKEM768X25519PrivateKey(lattice, classic) if lattice else classic
        try:
            return _SUITES[version].decrypt(value[1:], key, info=info)
        except (InvalidTag, ValueError):
            raise BadCiphertext(
                "the recovery annotation does not open: it, the key id or the ciphertext was altered"
            ) from None

    @cached_property
    def _halves(self) -> tuple[MLKEM768PrivateKey | None, X25519PrivateKey]:
        if not self.post_quantum:
            return None, X25519PrivateKey.from_private_bytes(self.secret)
        # As X-Wing expands its seed, so that other implementations of this KEM take the same 32 bytes.
        seeds = hashlib.shake_256(self.secret).digest(_MLKEM_SEED_SIZE + _X25519_SIZE)
        lattice, classic = seeds[:_MLKEM_SEED_SIZE], seeds[_MLKEM_SEED_SIZE:]
        return MLKEM768PrivateKey.from_seed_bytes(lattice), X25519PrivateKey.from_private_bytes(classic)


def sealed_to(wrapped: WrappedDek) -> str | None:
    """The fingerprint of the recovery key that covers this DEK, if one does."""
    parsed = keyid.parse(wrapped.key_id)
    return parsed.recovery if parsed and ANNOTATION in wrapped.annotations else None


def _info(version: int, wrapped: WrappedDek) -> bytes:
    return f"kmsplugin/v{version}/recovery\0{wrapped.key_id}\0".encode() + wrapped.ciphertext
