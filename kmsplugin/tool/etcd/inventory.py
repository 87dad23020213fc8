"""Opens every chosen object, and counts them by resource and by what protects them. It keeps no content."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.opening import Opener, Protection
from kmsplugin.tool.etcd.resources import ObjectName, Resource, Selection
from kmsplugin.tool.etcd.values import Provider


class Entry(Protocol):
    """One key and its newest value."""

    @property
    def key(self) -> bytes: ...

    @property
    def value(self) -> bytes: ...

    @property
    def mod_revision(self) -> int:
        """The revision that wrote it, which the API shows as the object's resourceVersion."""


class Store(Protocol):
    """A live etcd, or a file that holds one's data. It is only ever read."""

    @property
    def prefix(self) -> str:
        """Where the apiserver's keys begin, with a slash at each end."""

    def scan(self, folder: str) -> Iterator[Entry]:
        """Every key that begins with `folder`, which ends in a slash. It raises rather than leave one out."""


EXAMPLES = 5


@dataclass
class ObjectGroup:
    """The objects of one resource that are protected alike."""

    resource: Resource
    protection: Protection
    count: int = 0
    examples: list[str] = field(default_factory=list)


def take_inventory(
    stores: Iterable[Store],
    selection: Selection | None,
    opener: Opener,
    providers_of: Callable[[Resource], Sequence[Provider]],
) -> list[ObjectGroup]:
    """With no selection it counts every key, those outside the apiserver's prefix too."""
    groups: dict[Resource, tuple[Sequence[Provider], dict[Protection, ObjectGroup]]] = {}
    for store in stores:
        for resource, entry in chosen_entries(store, selection):
            if (known := groups.get(resource)) is None:
                known = groups[resource] = providers_of(resource), {}
            protection, _ = opener.open(entry.key, entry.value, known[0])
            if (group := known[1].get(protection)) is None:
                group = known[1][protection] = ObjectGroup(resource, protection)
            group.count += 1
            if len(group.examples) < EXAMPLES:
                group.examples.append(str(name_of(entry.key, store.prefix)))
    return [group for _, (_, alike) in sorted(groups.items(), key=lambda item: item[0]) for group in alike.values()]


def chosen_entries(store: Store, selection: Selection | None) -> Iterator[tuple[Resource, Entry]]:
    @functools.lru_cache(1024)
    def resource_if_chosen(folder: bytes) -> Resource | None:
        name = name_of(folder + b"/", store.prefix)
        return name.resource if selection is None or layout.selects(selection, name) else None

    for folder in ["/"] if selection is None else [store.prefix + each for each in layout.folders_of(selection)]:
        for entry in store.scan(folder):
            if resource := resource_if_chosen(entry.key.rpartition(b"/")[0]):
                yield resource, entry


def resource_finder(prefix: str) -> Callable[[bytes], Resource]:
    """As `name_of`, for the resource alone, and fast enough for every key of a large store."""
    in_folder = functools.lru_cache(1024)(lambda folder: name_of(folder + b"/", prefix).resource)
    return lambda etcd_key: in_folder(etcd_key.rpartition(b"/")[0])


def name_of(etcd_key: bytes, prefix: str) -> ObjectName:
    key = etcd_key.decode(errors="backslashreplace")
    if key.startswith(prefix):
        return layout.locate(key.removeprefix(prefix))
    return ObjectName(layout.OUTSIDE, "", key)
