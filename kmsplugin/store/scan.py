"""What every source of stored values offers."""

from collections.abc import Iterator
from typing import Protocol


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
