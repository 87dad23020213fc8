"""Counts what anyone who has a backup can read: in its objects, in their old revisions, and in its free space."""

from dataclasses import dataclass

from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import resource_finder
from kmsplugin.tool.etcd.resources import SECRETS, Resource
from kmsplugin.tool.etcd.values import ENCRYPTED
from kmsplugin.tool.snapshot.revisions import Leftovers, Revision


@dataclass
class Plaintext:
    resource: str
    # Whether it is Secrets, or has encrypted values too: then its plaintext is likely to be a surprise.
    sensitive: bool = False
    objects: int = 0
    old_revisions: int = 0
    leftovers: int = 0  # In the file's free space.


class PlaintextCount:
    """Is given every revision of one backup, and then its free space."""

    def __init__(self, prefix: str) -> None:
        self._resource_of = resource_finder(prefix)
        self._rows: dict[Resource, Plaintext] = {}
        self._encrypted = {SECRETS}

    def add(self, revision: Revision) -> None:
        resource = self._resource_of(revision.key)
        if revision.value.startswith(ENCRYPTED):
            self._encrypted.add(resource)
        elif revision.current:
            self._row(resource).objects += 1
        else:
            self._row(resource).old_revisions += 1

    def rows(self, leftovers: Leftovers) -> list[Plaintext]:
        """Ask once, at the end."""
        for key, start, _ in leftovers.writes:
            if start != ENCRYPTED:
                self._row(self._resource_of(key)).leftovers += 1
        for resource, row in self._rows.items():
            row.sensitive = resource in self._encrypted
        return [row for resource, row in sorted(self._rows.items()) if resource not in layout.INTERNAL]

    def _row(self, resource: Resource) -> Plaintext:
        if resource not in self._rows:
            self._rows[resource] = Plaintext(layout.label(resource))
        return self._rows[resource]
