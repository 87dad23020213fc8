"""Turns an object's stored bytes into JSON from which `kubectl create` makes it again."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError

from kmsplugin.daemon.errors import KmsError, quoted
from kmsplugin.tool.etcd.values import PROTOBUF
from kmsplugin.tool.rpc import stored_pb2

# The apiserver refuses an object that has some of the other fields. With an owner that is gone, it is collected.
_METADATA_KEPT = ("name", "generateName", "namespace", "labels", "annotations", "finalizers")
# These finalizers are added by a deletion. The annotation ties a token to one run of its account, or it is deleted.
_OF_DELETION = ("foregroundDeletion", "orphan")
_ACCOUNT_UID = "kubernetes.io/service-account.uid"
_USE_RAW = "--raw gives its bytes, which auger decodes"


@dataclass(frozen=True)
class Restorable:
    document: dict[str, Any]
    owners: list[str]  # Those that it had, and that were left out.


def restorable(plain: bytes) -> Restorable:
    try:
        document = _from_protobuf(plain.removeprefix(PROTOBUF)) if plain.startswith(PROTOBUF) else json.loads(plain)
        old = document["metadata"]
        owners = [f"{owner['kind']} {owner['name']}" for owner in old.get("ownerReferences") or ()]
        old["finalizers"] = [each for each in old.get("finalizers") or () if each not in _OF_DELETION]
        (old.get("annotations") or {}).pop(_ACCOUNT_UID, None)
    except (DecodeError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise KmsError(f"it is not in a form that kmsplugin decodes; {_USE_RAW}") from None
    return Restorable(document | {"metadata": {name: old[name] for name in _METADATA_KEPT if old.get(name)}}, owners)


def _from_protobuf(data: bytes) -> dict[str, Any]:
    typed = stored_pb2.TypedObject.FromString(data)
    kind, body = (typed.type.api_version, typed.type.kind), dict[str, Any]()
    if kind == ("v1", "Secret"):
        secret = stored_pb2.Secret.FromString(typed.object)
        about, body = (
            secret.metadata,
            {"type": secret.type, "data": _base64(secret.data), "immutable": secret.immutable},
        )
    elif kind == ("v1", "ConfigMap"):
        config = stored_pb2.ConfigMap.FromString(typed.object)
        about, texts = (
            config.metadata,
            {name: text.decode(errors="replace") for name, text in sorted(config.data.items())},
        )
        body = {"data": texts, "binaryData": _base64(config.binary_data), "immutable": config.immutable}
    else:
        raise KmsError(
            f"of the built-in kinds only Secrets and ConfigMaps are decoded, not {quoted(kind[1])}; {_USE_RAW}"
        )
    metadata = {
        "name": about.name,
        "generateName": about.generate_name,
        "namespace": about.namespace,
        "labels": dict(sorted(about.labels.items())),
        "annotations": dict(sorted(about.annotations.items())),
        "finalizers": list(about.finalizers),
        "ownerReferences": [{"kind": owner.kind, "name": owner.name} for owner in about.owners],
    }
    return {"apiVersion": "v1", "kind": kind[1], "metadata": metadata} | {name: v for name, v in body.items() if v}


def _base64(values: Mapping[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(value).decode() for name, value in sorted(values.items())}
