"""Reading files as people save them, and writing files that must never be half there."""

import codecs
import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from kmsplugin.core.errors import KmsError, Unavailable

_MAX_BYTES = 16 << 20
_MAX_SECRET_BYTES = 256 << 10
_LOCK_PATIENCE = 30.0
# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)

Stamp = tuple[int, int, int, int]


@dataclass(frozen=True)
class Secret:
    """The one line of a credential file. Two are equal only if the file was left alone between them."""

    value: str = field(repr=False)
    stamp: Stamp

    def is_current(self, path: Path) -> bool:
        try:
            return _stamp(path.stat()) == self.stamp
        except OSError:
            return False


def read_text(path: Path, what: str, error: type[KmsError] = Unavailable, limit: int = _MAX_BYTES) -> str:
    return _decode(read_bytes(path, what, error, limit), path, what, error)


def read_text_from(stream: BinaryIO, what: str) -> str:
    if len(data := stream.read(_MAX_BYTES + 1)) > _MAX_BYTES:
        raise KmsError(f"{what} on standard input is over {_MAX_BYTES >> 10:,} KiB; is it the right file?")
    return _decode(data, Path("on standard input"), what, KmsError)


def read_secret(path: Path, what: str) -> Secret:
    data, stamp = _read(path, what, Unavailable, _MAX_SECRET_BYTES)
    value = _decode(data, path, what, Unavailable).strip()
    if not value:
        raise Unavailable(f"{what} {path} is empty")
    if "\n" in value:
        raise Unavailable(f"{what} {path} has several lines; it must hold the secret and nothing else")
    if not value.isprintable():
        raise Unavailable(f"{what} {path} holds a control or invisible character; save it again as plain text")
    return Secret(value, stamp)


def read_bytes(path: Path, what: str, error: type[KmsError], limit: int) -> bytes:
    return _read(path, what, error, limit)[0]


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For json.loads, which would keep the last of two fields: the first may hold a key."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a field is given twice")
    return fields


def _read(path: Path, what: str, error: type[KmsError], limit: int) -> tuple[bytes, Stamp]:
    try:
        with path.open("rb") as file:
            info = os.fstat(file.fileno())
            data = file.read(limit + 1)
    except OSError as cause:
        raise error(f"cannot read {what} {path}: {cause.strerror}") from None
    if len(data) > limit:
        raise error(f"{what} {path} is over {limit >> 10:,} KiB; is it the right file?")
    return data, _stamp(info)


def _stamp(info: os.stat_result) -> Stamp:
    return info.st_dev, info.st_ino, info.st_mtime_ns, info.st_size


def _decode(data: bytes, path: Path, what: str, error: type[KmsError]) -> str:
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as cause:
        line = data.count(b"\n", 0, cause.start) + 1
        raise error(f"{what} {path} is not UTF-8 at line {line}; save it as UTF-8") from None
    if "\0" in text:
        raise error(f"{what} {path} holds zero bytes: it is damaged, or UTF-16; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Locks the folder itself: the file is replaced on each write, and a lock file would need an owner."""
    with _opened(folder) as descriptor:
        deadline = time.monotonic() + _LOCK_PATIENCE
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise KmsError(f"another process keeps {folder} locked; find it with lslocks") from None
                time.sleep(0.01)
        yield


def replace_file(path: Path, data: bytes, *, like: Path) -> None:
    """Replaces `path` whole or not at all, with the owner, mode and ACL of `like`. Hold the folder's lock."""
    model = like.stat()
    with _draft(path, data, (model.st_uid, model.st_gid)) as (draft, descriptor):
        os.fchmod(descriptor, stat.S_IMODE(model.st_mode))
        with contextlib.suppress(OSError):  # Not every file system has attributes.
            for name in os.listxattr(like):
                with contextlib.suppress(OSError):
                    os.setxattr(descriptor, name, os.getxattr(like, name))
        os.fsync(descriptor)
        draft.replace(path)


def write_private(path: Path, data: bytes) -> None:
    """Makes or replaces a private file, whole or not at all, and makes its folder if need be."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _draft(path, data, None) as (draft, descriptor):
        os.fsync(descriptor)
        draft.replace(path)


def create_file(path: Path, data: bytes, *, owner: tuple[int, int] | None = None) -> None:
    """Makes a private file, whole or not at all, or raises FileExistsError. Hold the folder's lock."""
    with _draft(path, data, owner) as (draft, descriptor):
        os.fsync(descriptor)
        try:
            path.hardlink_to(draft)
        except PermissionError:
            # FAT, as on a USB stick, has no links.
            if os.path.lexists(path):
                raise FileExistsError from None
            draft.rename(path)


@contextlib.contextmanager
def _draft(path: Path, data: bytes, owner: tuple[int, int] | None) -> Iterator[tuple[Path, int]]:
    # The name is fixed, so the next write clears away what a killed one left.
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(descriptor, "wb") as file:
            info = os.fstat(descriptor)
            if owner is not None and owner != (info.st_uid, info.st_gid):
                os.fchown(descriptor, *owner)
            file.write(data)
            file.flush()
            yield draft, descriptor
    finally:
        draft.unlink(missing_ok=True)
    with _opened(path.parent) as folder:
        os.fsync(folder)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
