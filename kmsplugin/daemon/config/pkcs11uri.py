"""A PKCS#11 URI (RFC 7512), as p11tool prints one and other tools take one."""

import re
from dataclasses import dataclass
from urllib.parse import unquote, unquote_to_bytes

from kmsplugin.daemon.errors import quoted

TOKEN_ATTRIBUTES = (
    *("token", "manufacturer", "model", "serial", "slot-id", "slot-description", "slot-manufacturer"),
    *("library-manufacturer", "library-description", "library-version"),
)
_PATH = (*TOKEN_ATTRIBUTES, "object", "id", "type")
_QUERY = ("module-path", "pin-source")


@dataclass(frozen=True)
class Pkcs11Uri:
    token: dict[str, str]  # Whatever of TOKEN_ATTRIBUTES the token must have.
    label: str
    object_id: bytes | None
    module_path: str | None
    pin_source: str | None

    @classmethod
    def parse(cls, text: str) -> "Pkcs11Uri":
        """Raises ValueError without repeating any value, since one may be a PIN."""
        if not text.strip().lower().startswith("pkcs11:"):
            raise ValueError('expected one such as "pkcs11:token=k8s;object=kek"')
        path, _, query = text.strip()[len("pkcs11:") :].partition("?")
        raw = _attributes(path.split(";"), _PATH) | _attributes(query.split("&"), _QUERY)
        values = {name: unquote(value) for name, value in raw.items()}
        if not 1 <= len(values.get("object", "")) <= 64:
            raise ValueError("it needs object=LABEL, since later versions are found by that label")
        if values.get("type", "private") not in ("secret-key", "private"):
            raise ValueError("its type must be secret-key or private")
        if values.get("pin-source", "").startswith("|"):
            raise ValueError("its pin-source must be a file, not a command")
        return cls(
            {name: value for name, value in values.items() if name in TOKEN_ATTRIBUTES},
            values["object"],
            unquote_to_bytes(raw["id"]) if "id" in raw else None,
            values.get("module-path"),
            re.sub("^file:(//)?", "", values["pin-source"]) if "pin-source" in values else None,
        )


def _attributes(parts: list[str], allowed: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, equals, value in (part.strip().partition("=") for part in parts if part.strip()):
        if name == "pin-value":
            raise ValueError("it holds the PIN; put that in a file, and name the file with pin_file")
        if not equals or re.search("%(?![0-9a-fA-F]{2})", value):
            raise ValueError("each part must be name=value, with % only before two hex digits")
        if name not in allowed or name in found:
            raise ValueError(f"its attribute {quoted(name, 30)} is {'repeated' if name in found else 'not supported'}")
        found[name] = value
    return found
