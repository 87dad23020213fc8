"""A backup's file as a store: an etcd snapshot, k3s's zip of one, a stopped member's `db`, or kine's SQLite file.

The file is never written to. Whatever is read from it counts only once `open_snapshot` has been left without an error.
"""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.snapshot import archive, bolt, kine
from kmsplugin.tool.snapshot.etcdfile import EtcdFile
from kmsplugin.tool.snapshot.revisions import BadSnapshot, Snapshot

_WRAPPERS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh": "bzip2"}


@contextlib.contextmanager
def open_snapshot(path: Path, prefix: str) -> Iterator[Snapshot]:
    """Tells the kinds apart by content. Raises KmsError for a file that is cut, altered, changing or foreign."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise BadSnapshot("is not a regular file; name the snapshot, or in a member's folder, member/snap/db")
        with path.open("rb") as file, _unchanged(path), _by_content(path, file) as source:
            yield Snapshot(source, prefix)
    except BadSnapshot as error:
        raise KmsError(f"{path} {error}") from None
    except OSError as error:
        raise KmsError(f"cannot read {path}: {error.strerror}") from None


@contextlib.contextmanager
def _by_content(path: Path, file: BinaryIO) -> Iterator["EtcdFile | kine.KineFile"]:
    head = os.pread(file.fileno(), 512, 0)
    if head.startswith(kine.MAGIC):
        with kine.opened(path) as database:
            yield database
    elif head.startswith(archive.MAGIC):
        with archive.unpacked(file) as inner, EtcdFile(inner, zipped=True) as snapshot:
            yield snapshot
    elif bolt.is_bolt(file):
        _refuse_if_in_use(file)
        with EtcdFile(file, zipped=False) as snapshot:
            yield snapshot
    elif wrapper := next((name for magic, name in _WRAPPERS.items() if head.startswith(magic)), None):
        raise BadSnapshot(f"is compressed with {wrapper}; unpack it first")
    else:
        raise BadSnapshot("is not an etcd snapshot, a zip of one, or kine's SQLite file" if head else "is empty")


def _refuse_if_in_use(file: BinaryIO) -> None:
    """etcd holds its database locked for as long as it runs."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_UN)
    except BlockingIOError:
        raise BadSnapshot("is still changing: a running etcd has it open. Use `etcdctl snapshot save`") from None
    except OSError:
        pass  # Some file systems have no locks.


@contextlib.contextmanager
def _unchanged(path: Path) -> Iterator[None]:
    """A change explains any other fault, so it is reported in their place."""

    def stamps() -> list[tuple[int, int, int]]:
        present = filter(os.path.exists, (path, kine.log_of(path)))
        return [(info.st_ino, info.st_size, info.st_mtime_ns) for info in map(os.stat, present)]

    before = stamps()
    try:
        yield
    finally:
        if stamps() != before:
            raise BadSnapshot("is still changing; wait until it is written, or take a copy that holds still")
