"""Finds the snapshot in a backup as it is kept: compressed, archived, piped, or in a folder. Kinds are told by content.

A snapshot is read out of order, so a packed one is unpacked first. That file has no name, and goes with the process.
"""

import bz2
import contextlib
import errno
import functools
import gzip
import io
import lzma
import os
import stat
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from kmsplugin.tool.snapshot import bolt, kine, sqlite_log
from kmsplugin.tool.snapshot.revisions import BadSnapshot, room_explained, temporary_folder

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_UNPACKED = 16 << 30  # Twice the most that etcd advises for its database.
MAX_FILES, MAX_LAYERS = 10_000, 4
_HEAD, _CHUNK = 128 << 10, 1 << 20
# A database file may be longer than its header says, since it is grown in steps. A tar has headers and padding.
_DATABASE_SLACK, _TAR_SLACK = 256 << 20, 16 << 20
_ZIP, _TAR_BLOCK = b"PK\x03\x04", 512
# `zstd --long` needs a window of up to 2 GiB, of which no more is used than the backup is long.
_open_zstd = functools.partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # pzstd begins with a frame that holds no data.
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}
_DAMAGE = (
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    tarfile.TarError,
    zipfile.BadZipFile,
    NotImplementedError,  # zipfile's, for a version or a flag that it does not know.
    OverflowError,
    ValueError,
    RecursionError,
)


@dataclass(frozen=True)
class Database:
    """The one bbolt or SQLite file of a backup."""

    file: IO[bytes]
    log: IO[bytes] | None  # SQLite's write-ahead log.
    path: Path | None  # None if it had to be unpacked.
    zipped: bool


class _Stream(io.RawIOBase):
    """A stream whose first bytes can be looked at before it is read, and which may be given a limit."""

    def __init__(self, source: IO[bytes]) -> None:
        self.head, self.allowed = source.read(_HEAD), MAX_UNPACKED
        self._unread, self._source = io.BytesIO(self.head), source

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._unread.read(size)
        data += self._source.read(size - len(data))
        self.allowed -= len(data)
        if self.allowed < 0:
            raise BadSnapshot("is altered: it unpacks to far more than its own header says")
        return data


class _Search(contextlib.ExitStack):
    """One pass over a backup. It keeps the first database and every SQLite log, and the names of the others."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.first: tuple[IO[bytes], Path | None] | None = None
        self.logs: dict[str, IO[bytes]] = {}
        self.zipped = False
        self._files = self._listed = self._unpacked = 0

    def folder(self, top: Path) -> None:
        def refuse(error: OSError) -> None:
            raise error

        for folder, _, names in sorted(os.walk(top, onerror=refuse)):
            for path in (Path(folder, name) for name in sorted(names)):
                # A link such as latest.db is no second backup if its target is in the folder too.
                if path.is_file() and not (path.is_symlink() and top.resolve() in path.resolve().parents):
                    self._count(0)
                    self.file(path.open("rb"), str(path), path)

    def file(self, file: IO[bytes], name: str, path: Path | None) -> None:
        regular = path is not None and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        with file:
            self._visit(_Stream(file), name, 0, path if regular else None)

    def _visit(self, stream: _Stream, name: str, layers: int, path: Path | None = None) -> None:
        """`path` is given if the stream is a whole regular file, which can be read in place."""
        head = stream.head
        if layers > MAX_LAYERS:
            raise BadSnapshot(f"is packed more than {MAX_LAYERS} times over; unpack it first")
        if _is_tar(head):
            self._tar(stream, layers + 1)
        elif head.startswith(_ZIP):
            self._zip(self._keep(stream, path), layers + 1)
        elif unpack := next((each for magic, each in _COMPRESSIONS.items() if head.startswith(magic)), None):
            self._visit(_Stream(unpack(stream)), name, layers + 1)
        elif head.startswith(sqlite_log.MAGICS) or name.endswith("-wal"):
            self.logs[name] = self._keep(stream, path)
        elif (
            size := kine.declared_size(head) if head.startswith(kine.MAGIC) else bolt.declared_size(head)
        ) is not None:
            self.names.append(name)
            if self.first is None:
                _refuse_over_limit(0 if path else size)
                stream.allowed = size + _DATABASE_SLACK
                self.first = self._keep(stream, path), path

    def _tar(self, stream: _Stream, layers: int) -> None:
        stream.allowed = _TAR_SLACK
        with tarfile.open(fileobj=stream, mode="r|", bufsize=_HEAD) as archive:
            for member in archive:
                self._count(member.size)
                stream.allowed = member.size + _TAR_SLACK
                if member.isfile() and (content := archive.extractfile(member)):
                    self._visit(_Stream(content), member.name, layers)
            # tarfile takes a damaged or missing header for the end. The true end has a second block of zeros.
            if archive.fileobj.read(_TAR_BLOCK) != bytes(_TAR_BLOCK):
                raise BadSnapshot("is a tar that is cut short or altered")
        while stream.read(_CHUNK):  # A compression's checksum comes last.
            pass

    def _zip(self, file: IO[bytes], layers: int) -> None:
        self.zipped = True
        if not zipfile.is_zipfile(file):
            raise EOFError
        archive = zipfile.ZipFile(file)
        for member in archive.infolist():
            self._count(member.file_size)  # zipfile stops at that size, so it is a true bound.
            # zipfile unpacks the other methods with no limit on memory.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
                raise BadSnapshot("is a zip with a password, or of an unknown kind; unpack it first")
            self._visit(_Stream(archive.open(member)), member.filename, layers)

    def _count(self, size: int) -> None:
        self._files, self._listed = self._files + 1, self._listed + size
        _refuse_over_limit(self._listed)
        if self._files > MAX_FILES:
            raise BadSnapshot(f"holds more than the limit of {MAX_FILES:,} files; name the snapshot itself")

    def _keep(self, stream: _Stream, path: Path | None) -> IO[bytes]:
        if path:
            return self.enter_context(path.open("rb"))
        copy = self.enter_context(tempfile.TemporaryFile(buffering=0, dir=temporary_folder()))  # noqa: SIM115
        while data := stream.read(_CHUNK):
            self._unpacked += len(data)
            _refuse_over_limit(self._unpacked)
            with room_explained():
                while data:
                    data = data[copy.write(data) :]
        return copy


@contextlib.contextmanager
def found_in(path: Path) -> Iterator[Database]:
    """The path `-` stands for standard input."""
    with _Search() as search:
        try:
            if str(path) == "-":
                if sys.stdin.isatty():
                    raise BadSnapshot("means standard input, which is a terminal; pipe a backup in")
                search.file(sys.stdin.buffer, "-", None)
            elif path.is_dir():
                search.folder(path)
            else:
                search.file(path.open("rb"), str(path), path)
                for log in filter(Path.is_file, [kine.log_of(path)]):
                    search.logs[f"{path}-wal"] = search.enter_context(log.open("rb"))
        except EOFError:
            raise BadSnapshot("is cut short: it ends in the middle of its packed data") from None
        except (*_DAMAGE, OSError) as error:
            # gzip and bz2 report damage with no errno, and a zip's wrong offset makes a seek invalid.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            raise BadSnapshot("is cut short or altered: it cannot be unpacked") from None
        if search.first is None:
            empty = path.is_file() and not path.stat().st_size
            raise BadSnapshot("is empty" if empty else "is not an etcd snapshot or kine's SQLite file, and holds none")
        if len(search.names) > 1:
            raise BadSnapshot(
                f"holds {len(search.names)} snapshots: {', '.join(search.names[:20])}. "
                + (
                    "Name one"
                    if path.is_dir()
                    else "Pipe one in, as in `tar -xOf FILE NAME | kmsplugin snapshot keys -`"
                )
            )
        yield Database(search.first[0], search.logs.get(f"{search.names[0]}-wal"), search.first[1], search.zipped)


def is_packed(head: bytes) -> bool:
    """From a file's first bytes."""
    return _is_tar(head) or head.startswith((_ZIP, *_COMPRESSIONS))


def _is_tar(head: bytes) -> bool:
    return head[257:262] == b"ustar"


def _refuse_over_limit(size: int) -> None:
    if size > MAX_UNPACKED:
        raise BadSnapshot(f"would unpack to more than the limit of {MAX_UNPACKED >> 30} GiB")
