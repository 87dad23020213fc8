"""Opens every chosen object, and counts them by resource and by what protects them. It keeps no content."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol

from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.opening import UNWRAPPING, Opener, Protection
from kmsplugin.tool.etcd.resources import ObjectName, Resource, Selection
from kmsplugin.tool.etcd.values import Provider
from kmsplugin.tool.progress import with_progress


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


class Sample:
    """A store that gives only the first objects of each folder."""

    def __init__(self, store: Store, size: int) -> None:
        self._store, self._size = store, size
        self.prefix = store.prefix

    def scan(self, folder: str) -> Iterator[Entry]:
        return itertools.islice(self._store.scan(folder), self._size)


EXAMPLES = 5
_UNWRAPS_AT_ONCE = 48
_MOST_WAITING, _MOST_WAITING_BYTES = 1024, 8 << 20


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
    groups: dict[tuple[Resource, Protection], ObjectGroup] = {}
    for store in stores:
        entries = chosen_entries(store, selection)
        for resource, key, protection in _opened(entries, opener, functools.cache(providers_of)):
            if (group := groups.get((resource, protection))) is None:
                group = groups[resource, protection] = ObjectGroup(resource, protection)
            group.count += 1
            if len(group.examples) < EXAMPLES:
                group.examples.append(str(name_of(key, store.prefix)))
    return sorted(groups.values(), key=lambda group: group.resource)


def _opened(
    entries: Iterable[tuple[Resource, Entry]], opener: Opener, providers_of: Callable[[Resource], Sequence[Provider]]
) -> Iterator[tuple[Resource, bytes, Protection]]:
    """An object whose DEK is still being unwrapped is set aside, so that the scan can go on and find the next DEK."""
    waiting, waiting_bytes = deque[tuple[Resource, bytes, bytes]](), 0
    pool = ThreadPoolExecutor(_UNWRAPS_AT_ONCE)

    def finish(resource: Resource, key: bytes, value: bytes) -> tuple[Resource, bytes, Protection]:
        return resource, key, opener.open(key, value, providers_of(resource))[0]

    try:
        for resource, entry in with_progress(entries, "Reading", " objects"):
            key, value = entry.key, entry.value
            protection, _ = opener.open(key, value, providers_of(resource), pool)
            if protection is not UNWRAPPING:
                yield resource, key, protection
                continue
            waiting.append((resource, key, value))
            waiting_bytes += len(value)
            while len(waiting) > _MOST_WAITING or waiting_bytes > _MOST_WAITING_BYTES:
                waiting_bytes -= len(waiting[0][2])
                yield finish(*waiting.popleft())
        yield from (finish(*each) for each in with_progress(waiting, "Decrypting", " objects"))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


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
