"""The records by which nodes hand a new key to each other. docs/formats.md describes them, and vectors hold them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, hmac
from msgspec import Meta, Struct

from kmsplugin.daemon.backends.local import keyring
from kmsplugin.daemon.backends.local.keyring import Entry, Keyring
from kmsplugin.daemon.errors import KmsError, quoted
from kmsplugin.daemon.formats.recovery import PrivateKey, PublicKey
from kmsplugin.tool.kube.digest import digest
from kmsplugin.tool.kube.records import ROTATION_PREFIX

_KekId = Annotated[str, Meta(pattern=r"^local:v[1-9][0-9]{0,8}:[0-9a-f]{16}\Z")]


class RotationRecord(Struct, frozen=True):
    """Where one node stands in one rotation. Times are by the apiserver's clock."""

    cluster: str
    old: _KekId
    begun: int
    host: str
    started: float  # When the node's apiserver did.
    until: float
    writes: _KekId
    newest: int
    new: _KekId | None
    public_key: str | None
    copies: dict[str, bytes]  # By the digest of each recipient's public key.


class _Signed(Struct):
    old: str
    record: str
    mac: bytes


class NotAuthentic(KmsError):
    """An annotation is no record of a node that has this keyring."""


def name_for(host: str) -> str:
    return ROTATION_PREFIX + digest(host)[-16:]


def encode(record: RotationRecord, old: Entry) -> str:
    text = msgspec.json.encode(record).decode()
    return msgspec.json.encode(_Signed(record.old, text, _mac(old, text).finalize())).decode()


def decode(name: str, annotation: str, keys: Mapping[str, Entry]) -> RotationRecord:
    """`keys` are those of this node's keyring, by id."""
    try:
        signed = msgspec.json.decode(annotation, type=_Signed)
        if signed.old not in keys:
            raise NotAuthentic(f"it is from another keyring, with the key {quoted(signed.old, 60)}")
        _mac(keys[signed.old], signed.record).verify(signed.mac)
        record = msgspec.json.decode(signed.record, type=RotationRecord)
    except InvalidSignature:
        raise NotAuthentic("it was altered") from None
    except (ValueError, RecursionError):
        raise NotAuthentic("it was altered, or cannot be read") from None
    if record.old != signed.old or name != name_for(record.host):
        raise NotAuthentic("it was moved from another node's place")
    return record


def seal_copy(new: Entry, offer: RotationRecord) -> bytes:
    """The new key, for the node whose record has offered a public key."""
    try:
        public_key = PublicKey.parse(offer.public_key or "")
    except ValueError:
        public_key = None
    if public_key is None or public_key.version != 2:
        raise KmsError(f"the record of {offer.host} has no one-time key that this release can use")
    return public_key.seal(Keyring((new,), None).encode(), _info(offer, new.kek.id))


def open_copy(copy: bytes, key: PrivateKey, offer: RotationRecord, new_id: str) -> Entry:
    """`offer` is this node's own record."""
    ring = keyring.decode(key.unseal(copy, _info(offer, new_id)), Path("from another node"))
    if list(ring.by_id) != [new_id]:
        raise KmsError(f"another node has sent a key that is not {new_id}, so nothing was imported")
    return ring.entries[0]


def _mac(old: Entry, text: str) -> hmac.HMAC:
    mac = hmac.HMAC(old.subkey("rotation"), hashes.SHA256())
    mac.update(text.encode())
    return mac


def _info(offer: RotationRecord, new_id: str) -> bytes:
    return "\0".join(["kmsplugin/v1/rotation", offer.cluster, offer.old, str(offer.begun), offer.host, new_id]).encode()
