"""Keeps chosen values of a backup out of memory until they are printed, in another order than the backup's."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from kmsplugin.tool.snapshot.revisions import Revision, room_explained

_IN_MEMORY = 8 << 20


class Spooled(NamedTuple):
    key: bytes
    offset: int
    size: int


class Spool:
    """Values as the backup stores them, so still encrypted. Past a few megabytes they go to a file with no name."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def add(self, revision: Revision) -> Spooled:
        with room_explained():
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(revision.value)
        return Spooled(revision.key, offset, len(revision.value))

    def value_of(self, spooled: Spooled) -> bytes:
        self._file.seek(spooled.offset)
        return self._file.read(spooled.size)


@contextlib.contextmanager
def new_spool() -> Iterator[Spool]:
    with tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=os.environ.get("TMPDIR") or "/tmp") as file:
        yield Spool(file)
