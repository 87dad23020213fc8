"""A resource that the apiserver serves, and the names by which a user may call it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.output import tell

LIST_THEM = "`kubectl api-resources -o name` lists them"


@dataclass(frozen=True)
class Served:
    resource: Resource
    root: str
    namespaced: bool
    aliases: tuple[str, ...] = ()  # Its singular and short names.

    def path(self, namespace: str = "", name: str = "") -> str:
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        return f"{self.root}{scope}/{self.resource.plural}" + (f"/{quote(name, safe='')}" if name else "")


def meanings(name: Resource, served: Sequence[Served]) -> list[Resource]:
    """What kubectl would take the name for: it may be singular or short, lack its group, or have a version in it."""
    groups = (name.group, re.sub(r"^v[0-9]+((alpha|beta)[0-9]+)?(\.|$)", "", name.group))
    named = [each.resource for each in served if name.plural in (each.resource.plural, *each.aliases)]
    found = [each for each in named if each.group in groups] or ([] if name.group else named)
    return list(dict.fromkeys(map(layout.stored_as, found)))


def full_name(name: Resource, served: Sequence[Served]) -> Resource:
    """The name as an EncryptionConfiguration must spell it. The apiserver accepts any other, and encrypts nothing."""
    found = (
        [each.resource for each in served if name.covers(each.resource)][:1] if name.wild else meanings(name, served)
    )
    if len(found) > 1:
        raise ConfigError(f"{name} could mean {' or '.join(map(str, found))}", "give the full name")
    if found:
        return name if name.wild else found[0]
    if "." not in name.group or name.group in {each.group for each in layout.BUILT_IN}:
        raise ConfigError(
            f"the apiserver has no resource {name}",
            f"{LIST_THEM}. For a CRD that is not installed yet, give its full name, such as tokens.example.com",
        )
    tell(f"Note: the apiserver does not serve {name} yet. It will be encrypted only if its CRD has exactly that name.")
    return name
