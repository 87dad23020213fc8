"""AES-GCM and RSA-OAEP on a token. docs/formats.md gives the bytes that they make.

The binding builds a key's class from its attributes at run time, so keys are typed as Any.
"""

import hashlib
import hmac
import secrets
from collections.abc import Callable
from typing import Any

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from pkcs11.mechanisms import MGF, GCMParams, Mechanism

from kmsplugin.daemon.errors import BadCiphertext, BadPlaintext, Unavailable
from kmsplugin.daemon.formats.aead import NONCE_SIZE, NOT_AUTHENTIC, TAG_SIZE

GCM, OAEP_SHA1, OAEP_SHA256 = 1, 2, 3
GcmEncrypt = Callable[[Any, bytes, bytes, bytes], tuple[bytes, bytes]]

_LONG_IV = 16
_OAEP: dict[int, tuple[hashes.HashAlgorithm, Mechanism, MGF]] = {
    OAEP_SHA1: (hashes.SHA1(), Mechanism.SHA_1, MGF.SHA1),
    OAEP_SHA256: (hashes.SHA256(), Mechanism.SHA256, MGF.SHA256),
}
# These go through AES in the decrypting direction. GCM only ever encrypts blocks, so neither result is its
# authentication key or key stream; and an old key that may no longer encrypt still gives them.
_FINGERPRINT_BLOCK = b"kmsplugin/v1/fpr"
_DERIVE_BLOCKS = b"kmsplugin/v1/dk1kmsplugin/v1/dk2"


def aes_fingerprint_material(key: Any) -> bytes:
    return bytes(key.decrypt(_FINGERPRINT_BLOCK, mechanism=Mechanism.AES_ECB))


def aes_derive(key: Any) -> bytes:
    return bytes(key.decrypt(_DERIVE_BLOCKS, mechanism=Mechanism.AES_ECB))


def gcm_encrypt(key: Any, iv: bytes, plaintext: bytes, aad: bytes) -> tuple[bytes, bytes]:
    """Gives the output, and the IV as the token has left it."""
    writable = bytearray(iv)
    sealed = key.encrypt(plaintext, mechanism=Mechanism.AES_GCM, mechanism_param=_gcm(writable, aad))
    return bytes(sealed), bytes(writable)


def gcm_wrap(key: Any, plaintext: bytes, aad: bytes, convention: str, encrypt: GcmEncrypt) -> bytes:
    iv = {"caller": secrets.token_bytes(NONCE_SIZE), "overwritten": bytes(NONCE_SIZE)}.get(convention, b"")
    sealed, iv = encrypt(key, iv, plaintext, aad)
    length = len(plaintext) + TAG_SIZE
    if convention == "appended":
        sealed, iv = sealed[:length], sealed[length:]
    # A token that does not follow the convention has used a zero IV. Such a result must never be stored.
    if len(sealed) != length or len(iv) != (_LONG_IV if convention == "appended" else NONCE_SIZE) or not any(iv):
        raise Unavailable(f'the token does not handle the IV as gcm_iv = "{convention}" says; correct that setting')
    return bytes([GCM, len(iv)]) + iv + sealed


def gcm_unwrap(key: Any, wrapped: bytes, aad: bytes) -> bytes:
    if len(wrapped) < 2 or wrapped[0] != GCM or wrapped[1] not in (NONCE_SIZE, _LONG_IV):
        raise BadCiphertext(NOT_AUTHENTIC)
    iv, sealed = wrapped[2 : 2 + wrapped[1]], wrapped[2 + wrapped[1] :]
    if len(sealed) <= TAG_SIZE:
        raise BadCiphertext(NOT_AUTHENTIC)
    return bytes(key.decrypt(sealed, mechanism=Mechanism.AES_GCM, mechanism_param=_gcm(iv, aad)))


def oaep_wrap(public: rsa.RSAPublicKey, plaintext: bytes, aad: bytes, scheme: int) -> bytes:
    digest = _OAEP[scheme][0]
    # Tokens take no OAEP label, so the associated data travels inside.
    context = hashlib.sha256(aad).digest()
    room = _modulus_size(public) - 2 * digest.digest_size - 2 - len(context)
    if len(plaintext) > room:
        raise BadPlaintext(f"this RSA key takes a plaintext of at most {room} bytes, and this has {len(plaintext)}")
    return bytes([scheme]) + public.encrypt(context + plaintext, padding.OAEP(padding.MGF1(digest), digest, None))


def oaep_unwrap(key: Any, public: rsa.RSAPublicKey, wrapped: bytes, aad: bytes) -> bytes:
    if len(wrapped) != 1 + _modulus_size(public) or wrapped[0] not in _OAEP:
        raise BadCiphertext(NOT_AUTHENTIC)
    _, digest, mask = _OAEP[wrapped[0]]
    opened = bytes(key.decrypt(wrapped[1:], mechanism=Mechanism.RSA_PKCS_OAEP, mechanism_param=(digest, mask, None)))
    context = hashlib.sha256(aad).digest()
    if not hmac.compare_digest(opened[: len(context)], context):
        raise BadCiphertext(NOT_AUTHENTIC)
    return opened[len(context) :]


def _modulus_size(public: rsa.RSAPublicKey) -> int:
    return (public.key_size + 7) // 8


def _gcm(iv: Any, aad: bytes) -> GCMParams:
    parameters = GCMParams(b"", aad)
    parameters.nonce = iv  # The constructor refuses 16 bytes.
    return parameters
