"""Reads a bbolt file, which is what etcd keeps its data in. It trusts no number in the file.

Pages are read one by one, and not mapped: a mapped file that is cut while it is being read kills the process.
"""

import functools
import os
import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

from kmsplugin.tool.snapshot.revisions import BadSnapshot

_MAGIC = struct.pack("<I", 0xED0CDAED)
_PAGE_SIZES = tuple(1 << power for power in (12, 13, 14, 15, 16))
_HEADER = struct.Struct("<QHHI")  # The page's number, its kind, its elements, and the pages that it runs on into.
_META = struct.Struct("<4sIIIQQQQQQ")
_BRANCH_ELEMENT, _LEAF_ELEMENT, _BUCKET = struct.Struct("<IIQ"), struct.Struct("<IIII"), struct.Struct("<QQ")
_BRANCH, _LEAF, _IS_BUCKET = 0x01, 0x02, 0x01
_MAX_DEPTH = 32
_MAX_PAGE_BYTES = 256 << 20


class _Meta(NamedTuple):
    transaction: int
    page_size: int
    root: int
    freelist: int
    pages: int


def declared_size(head: bytes) -> int | None:
    """From a file's first bytes. None if it is no bbolt file, and 0 if its headers are damaged."""
    headers = [head[start + _HEADER.size :][: _META.size] for start in (0, *_PAGE_SIZES)]
    sizes = (meta.pages * meta.page_size for meta in map(_parse_meta, headers) if meta)
    return max(sizes, default=0) if any(each.startswith(_MAGIC) for each in headers) else None


def page_size_of(descriptor: int) -> int:
    """The usual size if the first header is being written just now."""
    meta = _parse_meta(os.pread(descriptor, _META.size, _HEADER.size))
    return meta.page_size if meta else _PAGE_SIZES[0]


def bytes_without_start(descriptor: int, page_size: int, start: int, end: int) -> int:
    """How much of this part of a file is the rest of a large value whose first page has been used again.

    Only a value's first page has its key, so nothing tells whose such a rest is, or whether it is plaintext.
    """
    blank, total = bytes(page_size), 0
    covered_until = 0  # The first page past the value that the last header began.
    for number in range(start // page_size, end // page_size):
        page = os.pread(descriptor, page_size, number * page_size)
        own_number, kind, _, more = _HEADER.unpack_from(page.ljust(_HEADER.size, b"\0"))
        if own_number == number and kind:
            covered_until = number + 1 + more
        elif number >= covered_until and page != blank:
            total += page_size
    return total


class Bolt:
    """The file as of its newest valid header."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._descriptor = file.fileno()
        first = self._meta(0)
        later = (self._meta(start) for start in ([first.page_size] if first else _PAGE_SIZES))
        metas = list(filter(None, (first, next(filter(None, later), None))))
        if not metas:
            raise BadSnapshot("is cut short" if size < 2 * _PAGE_SIZES[0] else "is altered: neither header is valid")
        self.both_headers = len(metas) == 2
        _, self.page_size, self._root, self._freelist, self._pages = max(metas)
        if size < self._pages * self.page_size:
            raise BadSnapshot(f"is cut short: it has {size:,} of at least {self._pages * self.page_size:,} bytes")
        self._used = bytearray(self._pages)

    def buckets(self) -> dict[bytes, bytes]:
        """Begins a pass over the file. In one pass no page may be reached twice, so no file can make it loop."""
        self._used = bytearray(self._pages)
        self._used[:2] = b"\1\1"
        return {key: value for key, value, flags in self._elements(self._page(self._root)) if flags & _IS_BUCKET}

    def elements(self, bucket: bytes) -> Iterator[tuple[bytes, bytes, int]]:
        """Each key with its value and flags, in falling order of the keys."""
        if len(bucket) < _BUCKET.size:
            raise _altered("a bucket is too short")
        root, _ = _BUCKET.unpack_from(bucket)
        # A small bucket has its one page in place.
        return self._elements(self._page(root) if root else bucket[_BUCKET.size :])

    def unreached(self) -> Iterator[tuple[int, int]]:
        """The start and end of each run of pages that this pass has not reached."""
        if self._freelist < self._pages and not self._used[self._freelist]:
            self._page(self._freelist)
        end = 0
        while (start := self._used.find(0, end)) >= 0:
            end = found if (found := self._used.find(1, start)) >= 0 else self._pages
            yield start * self.page_size, end * self.page_size

    def _elements(self, root: bytes) -> Iterator[tuple[bytes, bytes, int]]:
        previous = None
        for page, table_end in self._leaves(root, 0):
            limit = len(page)
            for at in range(table_end - _LEAF_ELEMENT.size, 0, -_LEAF_ELEMENT.size):
                flags, offset, key_size, value_size = _LEAF_ELEMENT.unpack_from(page, at)
                start = at + offset
                middle = start + key_size
                # Values lie one after the other, so none can be made to stand for many.
                if start < table_end or middle + value_size > limit:
                    raise _altered("a value lies outside its place")
                key = page[start:middle]
                if previous is not None and key >= previous:
                    raise _altered("its keys are out of order")
                previous, limit = key, start
                yield key, page[middle : middle + value_size], flags

    def _leaves(self, page: bytes, depth: int) -> Iterator[tuple[bytes, int]]:
        """The leaves under a page, last first, each with the end of its table of elements."""
        _, kind, count, _ = _HEADER.unpack_from(page.ljust(_HEADER.size))
        table_end = _HEADER.size + count * _LEAF_ELEMENT.size
        if kind not in (_BRANCH, _LEAF) or table_end > len(page) or depth > _MAX_DEPTH:
            raise _altered("a page is not what its parent says")
        if kind == _LEAF:
            yield page, table_end
            return
        for at in range(table_end - _BRANCH_ELEMENT.size, 0, -_BRANCH_ELEMENT.size):
            yield from self._leaves(self._page(_BRANCH_ELEMENT.unpack_from(page, at)[2]), depth + 1)

    def _page(self, number: int) -> bytes:
        if number >= self._pages:
            raise _altered("a page number is past its end")
        page = os.pread(self._descriptor, self.page_size, number * self.page_size)
        own_number, _, _, more = _HEADER.unpack_from(page.ljust(_HEADER.size))
        end = number + 1 + more
        if own_number != number or end > self._pages or more * self.page_size > _MAX_PAGE_BYTES:
            raise _altered("a page is not where it belongs")
        if self._used.find(1, number, end) >= 0:
            raise _altered("a page is used twice")
        self._used[number:end] = b"\1" * (1 + more)
        return os.pread(self._descriptor, (1 + more) * self.page_size, number * self.page_size) if more else page

    def _meta(self, start: int) -> _Meta | None:
        return _parse_meta(os.pread(self._descriptor, _META.size, start + _HEADER.size))


def _parse_meta(data: bytes) -> _Meta | None:
    if len(data) < _META.size:
        return None
    magic, version, page_size, _, root, _, freelist, pages, transaction, checksum = _META.unpack(data)
    sound = (magic, version, checksum) == (_MAGIC, 2, _fnv(data[:-8])) and page_size in _PAGE_SIZES and pages > 2
    return _Meta(transaction, page_size, root, freelist, pages) if sound else None


def _altered(sign: str) -> BadSnapshot:
    return BadSnapshot(f"is altered, or was copied while etcd was writing to it: {sign}")


def _fnv(data: bytes) -> int:
    """FNV-1a, of 64 bits."""
    return functools.reduce(lambda state, byte: (state ^ byte) * 0x100000001B3 % 2**64, data, 0xCBF29CE484222325)
