"""AES-256-GCM and HKDF-SHA256, as the formats use them."""

import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from kmsplugin.daemon.errors import BadCiphertext

KEY_SIZE = 32
NONCE_SIZE = 12
TAG_SIZE = 16
NOT_AUTHENTIC = "the ciphertext does not open: it was altered or cut, or belongs to another key id"


def expand(secret: bytes, info: str) -> bytes:
    return HKDF(SHA256(), KEY_SIZE, salt=None, info=info.encode()).derive(secret)


def seal(key: bytes, plaintext: bytes, aad: bytes) -> bytes:
    # A random nonce is sound for 2**32 messages under one key. An apiserver asks for one when it starts
    # and one for each new key id.
    nonce = secrets.token_bytes(NONCE_SIZE)
    return nonce + AESGCM(key).encrypt(nonce, plaintext, aad)


def unseal(key: bytes, sealed: bytes, aad: bytes) -> bytes:
    if len(sealed) < NONCE_SIZE + TAG_SIZE:
        raise BadCiphertext(NOT_AUTHENTIC)
    try:
        return AESGCM(key).decrypt(sealed[:NONCE_SIZE], sealed[NONCE_SIZE:], aad)
    except InvalidTag:
        raise BadCiphertext(NOT_AUTHENTIC) from None
