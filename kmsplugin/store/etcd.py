"""Reads a live etcd in small pages. It never writes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import grpc

from kmsplugin.core.errors import ConfigError, KmsError
from kmsplugin.files import read_text
from kmsplugin.rpc import etcd_pb2, etcd_pb2_grpc

# etcd builds a whole page in memory before it sends any of it, and tells no value's size beforehand. So no page
# is ever refused, and pages start small and grow only while their values are small.
_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
_FIRST_PAGE = 4
_LARGEST_PAGE = 100
_PAGE_BYTES = 4 << 20
_WIDE_RANGE = 8 * _LARGEST_PAGE


class EtcdUnreachable(KmsError):
    """An endpoint gave no answer, or refused our credentials."""


@dataclass(frozen=True)
class EtcdLogin:
    cacert: Path | None = None
    cert: Path | None = None
    key: Path | None = None


class Etcd:
    """One etcd cluster, through one of its endpoints."""

    def __init__(self, endpoint: str, login: EtcdLogin, prefix: str) -> None:
        self.endpoint = endpoint
        self.prefix = f"/{prefix.strip('/')}/".replace("//", "/")
        self._channel = _channel(endpoint, login)
        self._kv = etcd_pb2_grpc.KVStub(self._channel)
        first = self._first_key()
        self.cluster_id: int = first.header.cluster_id
        self.revision: int = first.header.revision  # Of the last scan, once there has been one.
        self.empty = not first.kvs

    def same_cluster(self, other: "Etcd") -> bool:
        """Two etcds that were set up alike have one cluster id, so their revisions must also keep in step."""
        if self.cluster_id != other.cluster_id:
            return False
        before, theirs, after = self._first_key(), other._first_key(), self._first_key()
        in_step = before.header.revision <= theirs.header.revision <= after.header.revision
        return in_step and theirs.kvs in (before.kvs, after.kvs)

    def member_urls(self) -> set[str]:
        try:
            reply = etcd_pb2_grpc.ClusterStub(self._channel).MemberList(etcd_pb2.MemberListRequest(), timeout=10)
        except grpc.RpcError:
            return set()
        return {url for member in reply.members for url in member.client_urls}

    def scan(self, folder: str) -> Iterator[etcd_pb2.KeyValue]:
        """Every key that begins with `folder`, at one revision. The next page travels while this one is read."""
        start = folder.encode()
        ends = [_after(start)]
        request = etcd_pb2.RangeRequest(key=start, range_end=ends[-1], limit=_FIRST_PAGE)
        coming = self._kv.Range.future(request, timeout=60)
        while ends:
            try:
                page = coming.result()
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.OUT_OF_RANGE or not request.revision:
                    raise self._failure(error) from None
                request.revision = 0  # Compacted under us. Going on at the newest still sees every key.
                coming = self._kv.Range.future(request, timeout=60)
                continue
            self.revision = request.revision = request.revision or page.header.revision
            if page.more:
                request.key = page.kvs[-1].key + b"\0"
                # etcd walks the rest of the range for every page, which makes a scan quadratic. So the keys that
                # share this page's beginning are read as a range of their own. kine, which has no cluster id,
                # answers only whole folders.
                nearer = _after(_common_start(page.kvs[0].key, page.kvs[-1].key))
                if self.cluster_id and page.count > _WIDE_RANGE and nearer < ends[-1]:
                    ends.append(nearer)
            else:
                request.key = ends.pop()
            if ends:
                if page.kvs:
                    fitting = _PAGE_BYTES * len(page.kvs) // page.ByteSize()
                    request.limit = max(1, min(_LARGEST_PAGE, 2 * request.limit, fitting))
                request.range_end = ends[-1]
                coming = self._kv.Range.future(request, timeout=60)
            yield from page.kvs

    def _first_key(self) -> etcd_pb2.RangeResponse:
        start = self.prefix.encode()
        try:
            return self._kv.Range(etcd_pb2.RangeRequest(key=start, range_end=_after(start), limit=1), timeout=10)
        except grpc.RpcError as error:
            raise self._failure(error) from None

    def _failure(self, error: grpc.RpcError) -> EtcdUnreachable:
        cause = (error.details() or error.code().name).rpartition("last error: ")[2]
        return EtcdUnreachable(
            f"cannot read etcd at {self.endpoint}: {cause}; check --etcd, --cacert, --cert and --key"
        )


def _common_start(one: bytes, other: bytes) -> bytes:
    return one[: next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))]


def _after(prefix: bytes) -> bytes:
    """The first key past all that begin with `prefix`."""
    prefix = prefix.rstrip(b"\xff")
    return prefix[:-1] + bytes([prefix[-1] + 1])


def _channel(endpoint: str, login: EtcdLogin) -> grpc.Channel:
    if (login.cert is None) != (login.key is None):
        raise ConfigError("--cert and --key go together")
    scheme, _, place = endpoint.rpartition("://")
    if scheme not in ("", "http", "https", "unix", "unixs"):
        raise ConfigError(f"--etcd: expected an endpoint such as https://127.0.0.1:2379, not {scheme}://")
    target = f"unix:{place}" if scheme.startswith("unix") else place.rstrip("/")
    if scheme in ("http", "unix") or not (scheme or login.cacert or login.cert):
        return grpc.insecure_channel(target, _OPTIONS)
    pems = (
        read_text(path, flag, ConfigError).encode() if path else None
        for path, flag in ((login.cacert, "--cacert"), (login.key, "--key"), (login.cert, "--cert"))
    )
    return grpc.secure_channel(target, grpc.ssl_channel_credentials(*pems), _OPTIONS)
