"""A backup as a store: an etcd snapshot, a stopped member's `db`, or kine's SQLite file, however it is packed.

The file is never written to. Whatever is read from it counts only once `open_snapshot` has been left without an error.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.snapshot import archive, kine
from kmsplugin.tool.snapshot.etcdfile import EtcdFile
from kmsplugin.tool.snapshot.revisions import BadSnapshot, Snapshot


@contextlib.contextmanager
def open_snapshot(path: Path, prefix: str) -> Iterator[Snapshot]:
    """Raises KmsError for a file that is cut, altered, changing or foreign."""
    try:
        with _unchanged(path), archive.found_in(path) as found, _unchanged(found.path):
            if os.pread(found.file.fileno(), len(kine.MAGIC), 0) == kine.MAGIC:
                with kine.opened(found.file, found.log) as database:
                    yield Snapshot(database, prefix)
            else:
                _refuse_if_in_use(found.file)
                with EtcdFile(found.file, zipped=found.zipped) as snapshot:
                    yield Snapshot(snapshot, prefix)
    except BadSnapshot as error:
        raise KmsError(f"{path} {error}") from None
    except OSError as error:
        raise KmsError(f"cannot read {error.filename or path}: {error.strerror}") from None


def _refuse_if_in_use(file: IO[bytes]) -> None:
    """etcd holds its database locked for as long as it runs."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_UN)
    except BlockingIOError:
        raise BadSnapshot("is still changing: a running etcd has it open. Use `etcdctl snapshot save`") from None
    except OSError:
        pass  # Some file systems have no locks.


@contextlib.contextmanager
def _unchanged(path: Path | None) -> Iterator[None]:
    """A change explains any other fault, so it is reported in their place."""

    def stamps() -> list[tuple[int, int, int]]:
        present = filter(os.path.isfile, (path, kine.log_of(path)) if path else ())
        return [(info.st_ino, info.st_size, info.st_mtime_ns) for info in map(os.stat, present)]

    before = stamps()
    try:
        yield
    finally:
        if stamps() != before:
            raise BadSnapshot("is still changing; wait until it is written, or take a copy that holds still")
