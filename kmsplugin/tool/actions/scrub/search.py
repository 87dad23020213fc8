"""Searches the raw bytes of a store's files for stored values. It follows no index, so it also sees free space."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import resource_finder
from kmsplugin.tool.etcd.opening import Opener, Protection
from kmsplugin.tool.etcd.raw import BEFORE_VALUE, VALUE_START, VARINT
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.etcd.values import IDENTITY, provider_name
from kmsplugin.tool.snapshot import bolt

_CHUNK, _OVERLAP, _LARGEST_VALUE = 4 << 20, 2048, 16 << 20
# A key and the length of its value: in the log as a PutRequest, and in the database as a KeyValue.
_AFTER_PREFIX = rb"[^\0-\x1f]{1,1000}(?P<end>)(?:\x12|%s)(?P<size>%s)(?=%s)" % (BEFORE_VALUE, VARINT, VALUE_START)
# kine stores a value's predecessor with no key before it, so there a value must be known by its own first bytes.
_KEYLESS = re.compile(
    rb"k8s(?:\0\n.\n.(?:([a-z0-9.]+)/)?v\w+\x12.(\w+)[\x12\x1a]|:enc:\w+:v\d:[!-~]{1,200})", re.DOTALL
)
UNKNOWN = Resource("unknown", layout.UNKNOWN_GROUP)


def in_etcd_file(path: Path, prefix: str) -> Counter[tuple[Resource, Protection]]:
    pattern = re.compile(re.escape(prefix.encode()) + _AFTER_PREFIX)
    opener, resource_of, found = Opener(), resource_finder(prefix), Counter[tuple[Resource, Protection]]()
    with path.open("rb") as file:
        for at, match in _matches(file.fileno(), pattern):
            size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match["size"]))
            key = match.string[match.start() : match.end("end")]
            value = os.pread(file.fileno(), min(size, _LARGEST_VALUE), at + match.end())
            found[resource_of(key), opener.open(key, value, ())[0]._replace(sealed_to=None)] += 1
    return found


def unidentified_bytes(database: Path) -> int:
    """How much of a database is the rest of large values that `in_etcd_file` cannot see, since their start is gone."""
    with database.open("rb") as file:
        descriptor = file.fileno()
        return bolt.bytes_without_start(descriptor, bolt.page_size_of(descriptor), 0, os.fstat(descriptor).st_size)


def in_kine_file(path: Path) -> Counter[tuple[Resource, Protection]]:
    """This sees built-in kinds in plaintext, and the provider of an encrypted value, but not its resource or key."""

    @functools.cache
    def resource_of(group: bytes | None, kind: bytes) -> Resource:
        spelled = Resource(kind.decode().lower(), (group or b"").decode())
        return next((each for each in layout.BUILT_IN if layout.may_mean(spelled, each)), UNKNOWN)

    with path.open("rb") as file:
        return Counter(
            (resource_of(match[1], match[2]), Protection(IDENTITY.name, "opens"))
            if match[2]
            else (UNKNOWN, Protection(provider_name(match[0]), "untried"))
            for _, match in _matches(file.fileno(), _KEYLESS)
        )


def _matches(descriptor: int, pattern: re.Pattern[bytes]) -> Iterator[tuple[int, re.Match[bytes]]]:
    """Each match, with the place in the file from which its positions count."""
    for at in range(0, os.fstat(descriptor).st_size, _CHUNK):
        data = os.pread(descriptor, _CHUNK + _OVERLAP, at)
        yield from ((at, match) for match in pattern.finditer(data) if match.start() < _CHUNK)
