"""Finds the objects of a backup by the names that kubectl takes."""

import difflib
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import name_of, resource_finder
from kmsplugin.tool.etcd.resources import ObjectName, Resource
from kmsplugin.tool.snapshot.revisions import Snapshot
from kmsplugin.tool.snapshot.spool import Spool, Spooled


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


def find(
    snapshot: Snapshot, wanted: Sequence[Wanted], namespace: str | None, spool: Spool, *, deleted: bool
) -> tuple[dict[ObjectName, Spooled], list[str]]:
    """Also says why anything was not found. `namespace` is None for all, and empty for `default` or none."""
    resource_of, every = resource_finder(snapshot.prefix), set[Resource]()
    names_for = functools.cache(lambda stored: {each.name for each in wanted if layout.may_mean(each.resource, stored)})
    places = (namespace,) if namespace else ("", "default")
    revisions, seen = dict[ObjectName, Spooled](), set[ObjectName]()
    for each in snapshot.history():
        every.add(resource := resource_of(each.key))
        if (each.current or each.deleted) and (chosen := names_for(resource)):
            name = name_of(each.key, snapshot.prefix)
            if "" in chosen or name.name in chosen:
                # With --deleted, an object that was deleted and then created again counts only if it is named.
                newest = name not in seen
                seen.add(name)
                if (
                    each.deleted == deleted
                    and (newest or name.name in chosen)
                    and (namespace is None or name.namespace in places)
                    and name not in revisions
                ):
                    revisions[name] = spool.add(each)
    found, problems = dict[ObjectName, Spooled](), list[str]()
    for spelled, asked in wanted:
        meant = _meanings(spelled, every)
        known = sorted((each for each in seen if each.resource in meant and asked in ("", each.name)), key=str)
        found |= (matches := {each: revisions[each] for each in known if each in revisions})
        called = f"{layout.label(meant[0])} {asked}".strip()
        if matches:
            continue
        if not any(namespace is None or each.namespace in places for each in known):
            others = sorted({each.namespace for each in known})[:5]
            where = "" if namespace is None else f" in namespace {namespace or 'default'}"
            elsewhere = f"; there is one in {', '.join(others)}" if others else ""
            problems.append(f"this snapshot has no {called}{where}{elsewhere}")
        elif deleted:
            problems.append(f"{called} has not been deleted in this snapshot; leave --deleted out")
        else:
            problems.append(f"{called} was deleted before this snapshot; --deleted gives its last version")
    return found, problems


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
