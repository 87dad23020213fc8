"""Opens every chosen object, and counts them by resource and by what protects them. It keeps no content."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from kmsplugin.store import layout
from kmsplugin.store.opening import Opener, Protection
from kmsplugin.store.resources import ObjectName, Resource, Selection
from kmsplugin.store.scan import Entry, Store
from kmsplugin.store.values import Provider

EXAMPLES = 5


@dataclass
class Batch:
    """The objects of one resource that are protected alike."""

    resource: Resource
    protection: Protection
    count: int = 0
    examples: list[str] = field(default_factory=list)


def take_census(
    stores: Iterable[Store],
    selection: Selection | None,
    opener: Opener,
    providers_of: Callable[[Resource], Sequence[Provider]],
) -> list[Batch]:
    """With no selection it counts every key, those outside the apiserver's prefix too."""
    batches: dict[Resource, tuple[Sequence[Provider], dict[Protection, Batch]]] = {}
    for store in stores:
        for resource, entry in chosen_entries(store, selection):
            if (known := batches.get(resource)) is None:
                known = batches[resource] = providers_of(resource), {}
            protection, _ = opener.open(entry.key, entry.value, known[0])
            if (batch := known[1].get(protection)) is None:
                batch = known[1][protection] = Batch(resource, protection)
            batch.count += 1
            if len(batch.examples) < EXAMPLES:
                batch.examples.append(str(name_of(entry.key, store.prefix)))
    return [batch for _, (_, alike) in sorted(batches.items(), key=lambda item: item[0]) for batch in alike.values()]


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
