"""The apiserver's providers, and how each of them turns a stored value back into an object."""

import re
from dataclasses import dataclass

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import padding
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from google.protobuf.message import DecodeError
from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.errors import BadCiphertext
from kmsplugin.tool.rpc import stored_pb2

ENCRYPTED = b"k8s:enc:"
PROTOBUF = b"k8s\0"
KMS_V2 = "kms:v2:"
_CBOR = b"\xd9\xd9\xf7"
_SEED, _INFO_SIZE, _NONCE_SIZE, _BLOCK_SIZE = 1, 32, 12, 16
_SHA256 = SHA256()


@dataclass(frozen=True)
class Provider:
    """One way in which the apiserver stores a value. Nothing in it is secret."""

    # As stored values have it: `identity`, `aescbc:v1:KEY` or `kms:v2:NAME`.
    name: str
    # For aescbc, aesgcm and secretbox, a digest of the key, since two files may give one name to two keys.
    fingerprint: str = ""
    # For another KMS plugin, its endpoint. A KMS v2 provider without one is kmsplugin.
    endpoint: str = ""

    @property
    def kms_v2(self) -> bool:
        return self.name.startswith(KMS_V2)

    @property
    def ours(self) -> bool:
        return self.kms_v2 and not self.endpoint

    def is_of(self, kind: str) -> bool:
        """Whether its name begins so, as with `aescbc:v1`, or is just that."""
        return f"{self.name}:".startswith(f"{kind}:")

    @property
    def mark(self) -> bytes:
        """How its values begin."""
        return ENCRYPTED + self.name.encode() + b":"


IDENTITY = Provider("identity")
_TIMED_NAME = re.compile(rb"(\w+:v1:[^:]*T\d\d:\d\d:\d\d(?:Z|[+-]\d\d:\d\d)):")


def provider_name(value: bytes) -> str:
    """As the value alone shows it. A key's name ends at its first colon, unless that is in a time, as with k3s."""
    if not value.startswith(ENCRYPTED):
        return IDENTITY.name
    head = value[len(ENCRYPTED) : 320]
    timed = None if head.startswith(b"kms:") else _TIMED_NAME.match(head)
    return (timed[1] if timed else b":".join(head.split(b":", 3)[:3])).decode(errors="backslashreplace")


def kms_record(value: bytes) -> stored_pb2.EncryptedObject:
    try:
        record = stored_pb2.EncryptedObject.FromString(value.split(b":", 5)[5])
    except (DecodeError, IndexError):
        record = None
    if record is None or not record.key_id or not record.wrapped_dek:
        raise BadCiphertext("its KMS record is damaged")
    return record


def open_with_dek(dek: bytes, dek_type: int, data: bytes, etcd_key: bytes) -> bytes:
    try:
        if dek_type == _SEED:
            dek, data = HKDFExpand(_SHA256, 32, data[:_INFO_SIZE]).derive(dek), data[_INFO_SIZE:]
        elif dek_type:
            raise BadCiphertext("its KMS record is damaged, or from a newer Kubernetes")
        return _open_gcm(dek, data, etcd_key)
    except (InvalidTag, ValueError):
        raise BadCiphertext(
            "its DEK opens, but its body was altered, or copied from another etcd key", code=Code.OBJECT_ALTERED
        ) from None


def open_with_key(provider: Provider, key: bytes, value: bytes, etcd_key: bytes) -> bytes:
    """For aescbc, aesgcm and secretbox."""
    data = value[len(provider.mark) :]
    try:
        if provider.name.startswith("aesgcm:"):
            return _open_gcm(key, data, etcd_key)
        if provider.name.startswith("secretbox:"):
            return SecretBox(key).decrypt(data)
        return _open_cbc(key, data)
    except (InvalidTag, CryptoError, DecodeError, ValueError, TypeError):
        raise BadCiphertext(f"the file has another key for {provider.name}, or the value was altered") from None


def _open_gcm(key: bytes, data: bytes, etcd_key: bytes) -> bytes:
    return AESGCM(key).decrypt(data[:_NONCE_SIZE], data[_NONCE_SIZE:], etcd_key)


def _open_cbc(key: bytes, data: bytes) -> bytes:
    decryptor = Cipher(algorithms.AES(key), modes.CBC(data[:_BLOCK_SIZE])).decryptor()
    unpadder = padding.PKCS7(8 * _BLOCK_SIZE).unpadder()
    plain = unpadder.update(decryptor.update(data[_BLOCK_SIZE:]) + decryptor.finalize()) + unpadder.finalize()
    # CBC has no tag, and one wrong key in 256 gives good padding. So the result must at least be an object.
    if plain.startswith(PROTOBUF):
        stored_pb2.TypedObject.FromString(plain[len(PROTOBUF) :])
    elif not plain.startswith(_CBOR):
        msgspec.json.decode(plain, type=dict[str, msgspec.Raw])
    return plain
