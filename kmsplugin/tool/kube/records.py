"""What nodes store for each other, as annotations on the Lease kube-system/kmsplugin.

Other nodes and other releases read these types, so they are a stored format: docs/formats.md describes it, and frozen
vectors hold it. No field may be renamed or removed, and a new one needs a default. They hold no secret.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kmsplugin.tool.kube.client import ApiError, Kube, server_time
from kmsplugin.tool.kube.digest import digest
from kmsplugin.tool.kube.leases import LEASES

LEASE = "kmsplugin"
_NODE_PREFIX, _LOCK_PREFIX = "v1.node.kmsplugin.internal/", "v1.turn.kmsplugin.internal/"
ROTATION_PREFIX = "v1.rotation.kmsplugin.internal/"


class StoredProvider(Struct, frozen=True):
    name: str
    fingerprint: str
    endpoint: str


class StoredRules(Struct, frozen=True):
    by_name: dict[str, Annotated[tuple[StoredProvider, ...], Meta(min_length=1)]]


class StoredKeys(Struct, frozen=True):
    writes: str
    holds: frozenset[str]
    upcoming: frozenset[str]
    migrating: bool = False


class NodeRecord(Struct, frozen=True):
    """The rules that one run of one apiserver had loaded, and the key ids of the daemon beside it.

    No apiserver shows which keys its plugin holds, and before Kubernetes 1.34 none shows which file it has loaded.
    """

    host: str
    identity: str | None
    time: float
    started: float
    reloaded: float
    key_digests: dict[str, str]
    rules: StoredRules | None
    keys: StoredKeys
    file_digest: str | None = None


class LockRecord(Struct, frozen=True):
    """One process's hold on the cluster-wide lock."""

    host: str
    doing: str
    shared: bool  # Whether other nodes may do the same thing meanwhile.
    until: float  # By the apiserver's clock.
    process: str = ""  # Tells apart the holders on one host.


@dataclass
class Records:
    """The content of the Lease at one moment."""

    nodes: list[NodeRecord] = field(default_factory=list)
    locks: list[LockRecord] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)  # The names of annotations, which count as missing.
    now: float = 0  # By the apiserver's clock.
    version: str | None = None  # None if the Lease does not exist.
    rotation: dict[str, str] = field(default_factory=dict)  # By name. Only the holder of a keyring can read these.


def decode(annotations: Mapping[str, str]) -> Records:
    records = Records()
    for name, text in annotations.items():
        try:
            if name.startswith(_NODE_PREFIX):
                records.nodes.append(msgspec.json.decode(text, type=NodeRecord))
            elif name.startswith(_LOCK_PREFIX):
                records.locks.append(msgspec.json.decode(text, type=LockRecord))
            elif name.startswith(ROTATION_PREFIX):
                records.rotation[name] = text
        except (ValueError, RecursionError):
            records.unreadable.append(name)
    return records


def name_of(record: NodeRecord | LockRecord) -> str:
    """That of its annotation."""
    if isinstance(record, NodeRecord):
        return _NODE_PREFIX + digest(record.host)[-16:]
    return _LOCK_PREFIX + digest(f"{record.host}/{record.process}" if record.process else record.host)[-16:]


def encode(record: NodeRecord | LockRecord) -> dict[str, str]:
    """Returns the one annotation that stores the record."""
    return {name_of(record): msgspec.json.encode(record).decode()}


def read_records(kube: Kube) -> Records:
    response = kube.request("GET", f"{LEASES}?fieldSelector=metadata.name%3D{LEASE}")
    metadata: dict[str, Any] = next((item["metadata"] for item in json.loads(response.data).get("items") or ()), {})
    records = decode(metadata.get("annotations", {}))
    return replace(records, now=server_time(response).timestamp(), version=metadata.get("resourceVersion"))


def annotate(kube: Kube, annotations: Mapping[str, str | None], unchanged_since: str | None = None) -> None:
    """A value of None removes an annotation. With `unchanged_since`, a Lease at another version gives HTTP 409."""
    version = {"resourceVersion": unchanged_since} if unchanged_since else {}
    body = {"metadata": {"name": LEASE, "annotations": annotations, **version}}
    try:
        kube.send("PATCH", f"{LEASES}/{LEASE}", body, content_type="application/merge-patch+json")
    except ApiError as error:
        if error.status != 404:
            raise
        kube.send("POST", LEASES, body)
