"""etcd's revisions in a bbolt file: a snapshot, which ends in a checksum, or a member's `db`, which does not."""

import hashlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Self

from google.protobuf.message import DecodeError

from kmsplugin.tool.etcd.raw import BEFORE_VALUE, VALUE_START, VARINT
from kmsplugin.tool.rpc import etcd_pb2
from kmsplugin.tool.snapshot.bolt import Bolt, bytes_without_start
from kmsplugin.tool.snapshot.revisions import BadSnapshot, Leftovers, Write

_DIGEST_SIZE, _SECTOR = 32, 512
_CHUNK = 1 << 20
_REVISION = re.compile(rb"(.{8})_.{8}(t?)", re.DOTALL)
# A revision, then a KeyValue's key and the start of its value.
_LEFTOVER = re.compile(
    rb"_\0{4}.{4}\n%s(/[^\0-\x1f]{1,1000})%s%s(%s)" % (VARINT, BEFORE_VALUE, VARINT, VALUE_START), re.DOTALL
)
_OVERLAP = 2048


class EtcdFile:
    """As a context, it works out the checksum while the file is being read, and raises on leaving if that is wrong."""

    def __init__(self, file: IO[bytes], *, zipped: bool) -> None:
        self._descriptor = file.fileno()
        self.size = os.fstat(self._descriptor).st_size
        self._has_digest = self.size % _SECTOR == _DIGEST_SIZE
        snapshot = "etcd snapshot in a zip" if zipped else "etcd snapshot"
        self.kind = snapshot if self._has_digest else "etcd member's db"
        self._bolt = Bolt(file, self.size)
        pages_end = self.size - _DIGEST_SIZE if self._has_digest else self.size
        if pages_end % self._bolt.page_size:
            raise BadSnapshot("is cut short, or has something added: it does not end where a page does")
        self.caveats: tuple[str, ...] = ()
        if not self._has_digest:
            self.caveats += (
                "it has no checksum, so a change to a plaintext or aescbc value would not show",
                "etcd restores its database only with `snapshot restore --skip-hash-check`",
            )
            self.caveats += (
                () if self._bolt.both_headers else ("one header is damaged, so its last writes may be missing",)
            )

    def __enter__(self) -> Self:
        self._hasher = ThreadPoolExecutor(1)
        self._intact = self._hasher.submit(self._digest_matches)
        return self

    def __exit__(self, *_: object) -> None:
        with self._hasher:
            if not self._intact.result():
                raise BadSnapshot("is altered: it does not match its own checksum")

    def writes(self) -> Iterator[Write]:
        self._buckets = self._bolt.buckets()
        if not {b"key", b"meta"} <= self._buckets.keys():
            raise BadSnapshot("is a bbolt database, but not etcd's")
        for key, value, _ in self._bolt.elements(self._buckets[b"key"]):
            try:
                revision, pair = _REVISION.fullmatch(key), etcd_pb2.KeyValue.FromString(value)
            except DecodeError:
                revision = None
            if revision is None or not (etcd_key := pair.key):
                raise BadSnapshot("is altered: a revision in it cannot be read")
            yield Write(etcd_key, None if revision[2] else pair.value, int.from_bytes(revision[1]))

    def leftovers(self) -> Leftovers:
        for name, bucket in self._buckets.items():
            for _ in self._bolt.elements(bucket) if name != b"key" else ():
                pass
        size, pieces, found = 0, 0, list[Write]()
        for start, end in self._bolt.unreached():
            pieces += bytes_without_start(self._descriptor, self._bolt.page_size, start, end)
            for at in range(start, end, _CHUNK):
                length = min(_CHUNK, end - at)
                data = os.pread(self._descriptor, min(length + _OVERLAP, end - at), at)
                size += length if data.strip(b"\0") else 0
                found += [Write(each[1], each[2], 0) for each in _LEFTOVER.finditer(data) if each.start() < length]
        return Leftovers(size, tuple(found), pieces)

    def _digest_matches(self) -> bool:
        if not self._has_digest:
            return True
        digest, end = hashlib.sha256(), self.size - _DIGEST_SIZE
        for at in range(0, end, _CHUNK):
            digest.update(os.pread(self._descriptor, min(_CHUNK, end - at), at))
        return digest.digest() == os.pread(self._descriptor, _DIGEST_SIZE, end)
