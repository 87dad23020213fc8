"""SQLite's write-ahead log.

SQLite itself ends a log at the first damaged frame and says nothing, so we read it here.
"""

import os
import struct
from typing import IO

from kmsplugin.tool.snapshot.revisions import BadSnapshot

MAGICS = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")  # The last bit gives the byte order of the checksums' input.
_HEADER = struct.Struct(">4s4xI4x8sII")  # The magic, the size of a page, the salt, and a checksum.
_FRAME = struct.Struct(">II8sII")  # The page's number, for a commit the database's pages, the salt, and a checksum.
_MOST_BYTES = 16 << 30


def apply(log: IO[bytes], database: IO[bytes]) -> bool:
    """Writes the log's committed pages into a copy of its database. Returns whether an unfinished write is left out."""
    source, size = log.fileno(), os.fstat(log.fileno()).st_size
    if size < _HEADER.size:
        return size > 0
    head = os.pread(source, _HEADER.size, 0)
    magic, page_size, salt, *expected = _HEADER.unpack(head)
    order = ">" if magic[3] & 1 else "<"
    sums = _checksum(head[:24], order, (0, 0))
    if magic not in MAGICS or list(sums) != expected or page_size not in (1 << power for power in range(9, 17)):
        raise _damaged("its header")
    step, pending = _FRAME.size + page_size, dict[int, int]()
    starts = range(_HEADER.size, size - step + 1, step)
    for index, at in enumerate(starts):
        frame = os.pread(source, step, at)
        page, pages, own_salt, *expected = _FRAME.unpack_from(frame)
        sums = _checksum(frame[:8] + frame[_FRAME.size :], order, sums)
        if list(sums) != expected:
            return _ends_here(source, starts[index:], salt) or bool(pending)
        if own_salt != salt or not page or pages * page_size > _MOST_BYTES:
            raise _damaged(f"frame {index + 1}")
        pending[page] = at + _FRAME.size
        if pages:
            database.truncate(pages * page_size)
            for page, start in pending.items():
                if page <= pages:
                    os.pwrite(database.fileno(), os.pread(source, page_size, start), (page - 1) * page_size)
            pending.clear()
    return bool(pending) or (size - _HEADER.size) % step > 0


def _ends_here(source: int, starts: range, salt: bytes) -> bool:
    """For the frames from the first one with a wrong checksum. Raises if a finished write is among them.

    After a checkpoint, SQLite writes over the old frames under a new salt. So frames with another salt are ordinary,
    and so is a frame that was half written over an old one. A last frame that has its full length was written whole.
    """
    frames = (_FRAME.unpack(os.pread(source, _FRAME.size, at)) for at in starts)
    current = [(index, pages) for index, (_, pages, own_salt, _, _) in enumerate(frames) if own_salt == salt]
    if any(pages and (index or len(starts) == 1) for index, pages in current):
        raise _damaged(f"frame {(starts.start - _HEADER.size) // starts.step + 1}")
    return bool(current)


def _checksum(data: bytes, order: str, sums: tuple[int, int]) -> tuple[int, int]:
    first, second = sums
    for one, other in struct.iter_unpack(f"{order}II", data):
        first = (first + one + second) & 0xFFFFFFFF
        second = (second + other + first) & 0xFFFFFFFF
    return first, second


def _damaged(where: str) -> BadSnapshot:
    return BadSnapshot(f"has a -wal file that is altered at {where}, so its newest writes are lost; try another backup")
