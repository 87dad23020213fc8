"""The history that a snapshot holds, whichever file it came from."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol


class BadSnapshot(Exception):
    """Its text goes after the file's name."""


def temporary_folder() -> str:
    """Python would pass over a TMPDIR that it cannot use, and put a copy of the backup on the system's disk."""
    folder = os.environ.get("TMPDIR") or "/tmp"
    if not (Path(folder).is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise BadSnapshot(
            f"needs a temporary file, and {folder} is no folder that this user can write to; correct TMPDIR"
        )
    return folder


@contextlib.contextmanager
def room_explained() -> Iterator[None]:
    """For writing to a temporary file."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise no_room() from None


def no_room() -> BadSnapshot:
    return BadSnapshot(f"does not fit in {temporary_folder()}; set TMPDIR to a larger folder")


class Write(NamedTuple):
    key: bytes
    value: bytes | None  # None for a deletion.
    revision: int


class Revision(NamedTuple):
    """One value that a key has had."""

    key: bytes
    value: bytes
    mod_revision: int
    current: bool  # It is what a restore would serve.
    deleted: bool  # It was the key's last value before a deletion.


@dataclass(frozen=True)
class Leftovers:
    """What lies in the file's free space, where compaction leaves old values until a defragmentation."""

    size: int = 0
    writes: tuple[Write, ...] = ()  # Those that can still be made out. Each has only the start of its value.
    unidentified: int = 0  # Bytes of values whose start is gone, so that nothing says what they were.


class SnapshotFile(Protocol):
    @property
    def kind(self) -> str: ...

    @property
    def size(self) -> int: ...

    @property
    def caveats(self) -> tuple[str, ...]:
        """What about this file cannot be vouched for."""

    def writes(self) -> Iterator[Write]:
        """Newest first."""

    def leftovers(self) -> Leftovers:
        """Ask after `writes` has run to its end."""


class Snapshot:
    """A `Store` over a file's newest values, which also gives their history."""

    def __init__(self, source: SnapshotFile, prefix: str) -> None:
        self.source = source
        self.prefix = f"/{prefix.strip('/')}/".replace("//", "/")
        self.revision = 0  # Known once a pass has begun.
        self.on_progress: Callable[[int], object] = lambda size: None

    def writes(self) -> Iterator[Write]:
        """Newest first. It raises if the file has nothing under the prefix."""
        prefix, has_objects = self.prefix.encode(), False
        for write in self.source.writes():
            key, value, revision = write
            has_objects = has_objects or key.startswith(prefix)
            if revision > self.revision:
                self.revision = revision
            if value is not None:
                self.on_progress(len(key) + len(value))
            yield write
        if not has_objects:
            raise BadSnapshot(f"holds nothing under {self.prefix}, so it is no cluster's; or check --etcd-prefix")

    def history(self) -> Iterator[Revision]:
        """Every value, newest first. Its memory grows with the number of keys."""
        last_was_deletion: dict[bytes, bool] = {}
        for key, value, revision in self.writes():
            later = last_was_deletion.get(key)
            last_was_deletion[key] = value is None
            if value is not None:
                yield Revision(key, value, revision, later is None, bool(later))

    def scan(self, folder: str) -> Iterator[Revision]:
        start = folder.encode()
        return (each for each in self.history() if each.current and each.key.startswith(start))
