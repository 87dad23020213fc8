"""The daemon's socket, in each of the spellings that its users need."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

MAX_BYTES = 107  # sun_path holds 108, with the final zero.

# What Go takes for a URL with the scheme unix: an opaque part, or a path with perhaps a host before it.
_ENDPOINT = re.compile(
    r"(?i:unix):(?:[^/?#][^?#]*|(?://[\w.~!$&'()*+,;=@-]*(?::[0-9]*)?(?=[/?#]|$)|(?!//))(?P<path>/[^?#]*)?)(?:[?#].*)?"
)


def endpoint_path(endpoint: str) -> str | None:
    """The path that the apiserver takes from a provider's endpoint, which may be empty. None if it refuses it."""
    found = _ENDPOINT.fullmatch(endpoint)
    if (
        found is None
        or re.search(r"[\x00-\x1f\x7f]", endpoint)
        or re.search("%(?![0-9a-fA-F]{2})", found["path"] or "")
    ):
        return None
    return unquote(found["path"] or "")


@dataclass(frozen=True)
class SocketAddress:
    """A path, or a name in the abstract namespace."""

    name: str
    abstract: bool = False

    @classmethod
    def parse(cls, text: str, folder: Path) -> "SocketAddress":
        """Takes a path, `unix:///path` or `unix:///@name`. A relative path starts at `folder`."""
        if text.startswith("unix:///@"):
            address = cls(text.removeprefix("unix:///@"), abstract=True)
        elif "://" in text and not text.startswith("unix:///"):
            raise ValueError("expected a path, unix:///path or unix:///@name")
        else:
            path = text.removeprefix("unix://")
            address = cls(os.path.normpath(folder.absolute() / path) if path else "")
        if not address.name or "\0" in address.name:
            raise ValueError("expected a socket's name")
        if (length := len(os.fsencode(address.name))) > MAX_BYTES:
            raise ValueError(f"{address.name} has {length} bytes, and a socket's name may have {MAX_BYTES}")
        return address

    @classmethod
    def from_endpoint(cls, endpoint: str) -> "SocketAddress | None":
        """The socket that an EncryptionConfiguration's endpoint names, if it names one."""
        try:
            path = endpoint_path(endpoint)
            return cls.parse(f"unix://{path}", Path("/")) if path else None
        except ValueError:
            return None

    def is_at(self, other: "SocketAddress | None") -> bool:
        """Whether both name one socket. Links are followed, such as the usual one from /var/run to /run."""
        if other is None or self.abstract or other.abstract:
            return self == other
        return os.path.realpath(self.name) == os.path.realpath(other.name)

    @property
    def target(self) -> str:
        """For grpcio, which decodes percent signs."""
        return ("unix-abstract:" if self.abstract else "unix:") + quote(self.name)

    @property
    def endpoint(self) -> str:
        """For an EncryptionConfiguration."""
        return ("unix:///@" if self.abstract else "unix://") + quote(self.name)

    @property
    def raw(self) -> str:
        """For connect(2)."""
        return "\0" + self.name if self.abstract else self.name

    def __str__(self) -> str:
        return "@" + self.name if self.abstract else self.name
