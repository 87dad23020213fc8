"""Finds the objects of a backup by the names that kubectl takes."""

import difflib
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import name_of, resource_finder
from kmsplugin.tool.etcd.resources import ObjectName, Resource
from kmsplugin.tool.snapshot.revisions import Snapshot
from kmsplugin.tool.snapshot.spool import Spool


class Wanted(NamedTuple):
    resource: Resource  # As the user spelled it.
    name: str  # Empty for all.


@dataclass(frozen=True, order=True)
class Listed:
    resource: str
    namespace: str
    name: str


def names(snapshot: Snapshot, spelled: Resource, namespaces: Collection[str], *, deleted: bool) -> list[Listed]:
    found, every = set[ObjectName](), set[Resource]()
    for each in snapshot.history():
        name = name_of(each.key, snapshot.prefix)
        if name.resource != layout.OUTSIDE and name.resource not in layout.INTERNAL:
            every.add(name.resource)
            if (each.deleted if deleted else each.current) and (not namespaces or name.namespace in namespaces):
                found.add(name)
    meant = _meanings(spelled, every)
    return sorted(
        Listed(layout.label(each.resource), each.namespace, each.name) for each in found if each.resource in meant
    )


class Found(NamedTuple):
    name: ObjectName
    key: bytes
    value: bytes


class Search:
    """Reads a backup once for the wanted objects, and then gives them in order. It keeps none of them in memory."""

    def __init__(self, spool: Spool, namespace: str | None, *, deleted: bool) -> None:
        """`namespace` is None for all, and empty for `default` or none."""
        self._spool, self._namespace, self._deleted = spool, namespace, deleted
        self._prefix = ""
        self._requests: list[tuple[tuple[Resource, ...], str]] = []
        self.problems: list[str] = []  # Why anything was not found. It is complete once `found` has ended.

    def read(self, snapshot: Snapshot, wanted: Sequence[Wanted]) -> None:
        resource_of, every = resource_finder(snapshot.prefix), set[Resource]()

        @functools.cache
        def names_for(stored: Resource) -> set[str]:
            return {each.name for each in wanted if layout.may_mean(each.resource, stored)}

        for write in snapshot.writes():
            resource = resource_of(write.key)
            if write.value is not None:
                every.add(resource)
            if chosen := names_for(resource):
                name = name_of(write.key, snapshot.prefix)
                if "" in chosen or name.name in chosen:
                    self._spool.add(name, write)
        self._prefix = snapshot.prefix
        self._requests = list(dict.fromkeys((tuple(_meanings(spelled, every)), name) for spelled, name in wanted))

    def found(self) -> Iterator[Found]:
        for resources, asked in self._requests:
            places = (self._namespace,) if self._namespace else ("", "default")
            any_found, any_here, elsewhere = False, False, set[str]()
            for key, values in (each for resource in resources for each in self._spool.histories(resource, asked)):
                name = name_of(key, self._prefix)
                if self._namespace is not None and name.namespace not in places:
                    elsewhere.add(name.namespace)
                    continue
                any_here = True
                if (value := self._version(values, is_named=bool(asked))) is not None:
                    any_found = True
                    yield Found(name, key, value)
            if not any_found:
                called = f"{layout.label(resources[0])} {asked}".strip()
                self.problems.append(self._other_version(called) if any_here else self._absent(called, elsewhere))

    def _version(self, values: Iterator[bytes | None], *, is_named: bool) -> bytes | None:
        """The wanted one of an object's values, which come newest first, with None for a deletion."""
        newest = next(values)
        if not self._deleted:
            return newest
        if newest is not None:
            # An object that was deleted and then created again counts only if it is named.
            if not is_named:
                return None
            values = itertools.dropwhile(lambda value: value is not None, values)
        return next((value for value in values if value is not None), None)

    def _absent(self, called: str, elsewhere: Collection[str]) -> str:
        where = "" if self._namespace is None else f" in namespace {self._namespace or 'default'}"
        others = f"; there is one in {', '.join(sorted(elsewhere)[:5])}" if elsewhere else ""
        return f"this snapshot has no {called}{where}{others}"

    def _other_version(self, called: str) -> str:
        if self._deleted:
            return f"{called} has not been deleted in this snapshot; leave --deleted out"
        return f"{called} was deleted before this snapshot; --deleted gives its last version"


def _meanings(spelled: Resource, every: Collection[Resource]) -> list[Resource]:
    """A full name wins over a short one."""
    if exact := [each for each in every if layout.chooses(spelled, each)]:
        return exact
    found = sorted(each for each in every if layout.may_mean(spelled, each))
    found = [each for each in found if each in layout.BUILT_IN][:1] or found
    if len(found) > 1:
        raise KmsError(f"{spelled} could mean {' or '.join(map(layout.label, found))}; give the full name")
    if not found:
        close = difflib.get_close_matches(str(spelled), [layout.label(each) for each in every], 1)
        raise KmsError(f"this snapshot has no {spelled}" + (f"; did you mean {close[0]}?" if close else ""))
    return found
