"""Resources, named as an EncryptionConfiguration names them."""

import re
from dataclasses import dataclass

from kmsplugin.daemon.errors import quoted

_NAME = re.compile(r"(\*|[a-z0-9][a-z0-9-]*)(?:\.(\*|[a-z0-9](?:[a-z0-9.-]*[a-z0-9])?)?)?")


@dataclass(frozen=True, order=True)
class Resource:
    """One resource, or with `*` every resource of a group, or of every group. The core group is empty."""

    plural: str
    group: str = ""

    @classmethod
    def parse(cls, text: str) -> "Resource":
        found = _NAME.fullmatch(text)
        if text == "*":
            raise ValueError("a bare * is no resource; write '*.*' for all, or '*.' for the core group")
        if found is None or (found[2] == "*" and found[1] != "*"):
            raise ValueError(
                f"{quoted(text)} is no resource; write it in lower case as secrets, "
                "tokens.example.com, '*.example.com' or '*.*'"
            )
        return cls(found[1], found[2] or "")

    @classmethod
    def named(cls, text: str) -> "Resource":
        """As the apiserver reads a name in its file, where almost any text will do."""
        plural, _, group = text.partition(".")
        return cls(plural, group)

    @property
    def wild(self) -> bool:
        return self.plural == "*"

    def covers(self, other: "Resource") -> bool:
        return self.group in ("*", other.group) and self.plural in ("*", other.plural)

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group or self.wild else self.plural


SECRETS = Resource("secrets")
EVERYTHING = Resource("*", "*")


@dataclass(frozen=True)
class Selection:
    """The objects that `--resource` and `--namespace` choose."""

    resources: tuple[Resource, ...] = (SECRETS,)
    namespaces: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ObjectName:
    resource: Resource
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name
