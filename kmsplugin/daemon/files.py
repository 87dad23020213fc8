"""Reading files as people save them, within a limit on their size."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from kmsplugin.daemon.errors import KmsError, Unavailable
from kmsplugin.daemon.linux import memory_file

_MAX_BYTES = 16 << 20
_MAX_SECRET_BYTES = 256 << 10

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


def rereadable(path: Path) -> Path:
    """The same path, or for a pipe, which can be read only once, that of a copy in this process's memory."""
    try:
        if not path.is_fifo():
            return path
        with path.open("rb") as pipe:
            data = pipe.read(_MAX_BYTES + 1)
    except OSError:
        return path  # Whatever reads it names the cause.
    copy = Path(f"/proc/self/fd/{memory_file()}")
    copy.chmod(0o600)
    copy.write_bytes(data)
    return copy


def read_text(path: Path, what: str, error: type[KmsError] = Unavailable, limit: int = _MAX_BYTES) -> str:
    return _decode(read_bytes(path, what, error, limit), path, what, error)


def read_standard_input(stream: BinaryIO, what: str) -> bytes:
    if len(data := stream.read(_MAX_BYTES + 1)) > _MAX_BYTES:
        raise KmsError(f"{what} on standard input is over {_MAX_BYTES >> 10:,} KiB; is it the right file?")
    return data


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


def read_bytes(path: Path, what: str, error: type[KmsError] = Unavailable, limit: int = _MAX_BYTES) -> bytes:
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
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as cause:
        line = data.count(b"\n", 0, cause.start) + 1
        raise error(f"{what} {path} is not UTF-8 at line {line}; save it as UTF-8") from None
    if "\0" in text:
        raise error(f"{what} {path} holds zero bytes: it is damaged, or UTF-16; save it as UTF-8")
    return text
