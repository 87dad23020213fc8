"""The daemon's socket, in each of the spellings that its users need."""

import os
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

MAX_BYTES = 107  # sun_path holds 108, with the final zero.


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
