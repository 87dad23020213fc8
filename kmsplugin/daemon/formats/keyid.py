"""Key ids: a KEK's id, then a suffix for each thing that changes how a DEK is protected."""

import hashlib
import re
from dataclasses import dataclass
from urllib.parse import quote

_KEY_ID = re.compile(
    r"(?P<kek>(?P<backend>[a-z0-9]+(?::[A-Za-z0-9._~%-]+)?):v(?P<version>[1-9][0-9]{0,8}):[0-9a-f]{16})"
    r"(?P<hierarchy>\+h)?(?:\+r(?P<recovery>[0-9a-f]{8}))?"
)


def backend_name(kind: str, key_name: str) -> str:
    """How the ids of a named key begin. Escaping keeps ':' and '+' free to separate an id's parts."""
    return f"{kind}:{quote(key_name, safe='')}"


def fingerprint(label: str, material: bytes) -> str:
    return hashlib.sha256(f"kmsplugin/v1/{label}/fingerprint\0".encode() + material).hexdigest()[:16]


def kek_id(backend: str, version: int, fingerprint: str) -> str:
    return f"{backend}:v{version}:{fingerprint}"


def key_id(kek: str, *, hierarchy: bool, recovery: str | None) -> str:
    return kek + ("+h" if hierarchy else "") + (f"+r{recovery}" if recovery else "")


@dataclass(frozen=True, slots=True)
class KeyId:
    kek: str
    backend: str
    version: int
    hierarchy: bool
    recovery: str | None


def parse(text: str) -> KeyId | None:
    """Returns None for an id that kmsplugin did not make."""
    found = _KEY_ID.fullmatch(text)
    if found is None:
        return None
    return KeyId(found["kek"], found["backend"], int(found["version"]), bool(found["hierarchy"]), found["recovery"])
