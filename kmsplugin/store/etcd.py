"""Reads a live etcd in small pages. It never writes."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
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
# A run of large values can still fill one page. So a page has at most 100 keys, or one in 100 of a long range.
_USUAL_PAGE, _LARGEST_PAGE = 100, 500
_PAGES_AHEAD = 2
_PAGE_BYTES = 4 << 20
_WIDE_RANGE = 2000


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
        # The reply comes as bytes, since its size decides the next page's.
        self._range: grpc.UnaryUnaryMultiCallable[etcd_pb2.RangeRequest, bytes] = self._channel.unary_unary(
            "/etcdserverpb.KV/Range", etcd_pb2.RangeRequest.SerializeToString
        )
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
        """Every key that begins with `folder`, at one revision. The next pages travel while one is being read."""
        pages = self._pages(folder.encode())
        with ThreadPoolExecutor(1) as fetcher:
            coming = deque(fetcher.submit(next, pages, None) for _ in range(_PAGES_AHEAD))
            while (page := coming.popleft().result()) is not None:
                coming.append(fetcher.submit(next, pages, None))
                yield from page.kvs

    def _pages(self, start: bytes) -> Iterator[etcd_pb2.RangeResponse]:
        ends = [_after(start)]
        request = etcd_pb2.RangeRequest(key=start, limit=_FIRST_PAGE)
        largest = 0
        while ends:
            request.range_end = ends[-1]
            try:
                data = self._range(request, timeout=60)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.OUT_OF_RANGE or not request.revision:
                    raise self._failure(error) from None
                request.revision = 0  # Compacted under us. Going on at the newest still sees every key.
                continue
            page = etcd_pb2.RangeResponse.FromString(data)
            self.revision = request.revision = request.revision or page.header.revision
            largest = largest or min(_LARGEST_PAGE, max(_USUAL_PAGE, page.count // 100))
            if page.more:
                request.key = page.kvs[-1].key + b"\0"
                # etcd walks the rest of the range for every page, which makes a scan quadratic. So nearer ends are
                # stacked before the true one. kine, which has no cluster id, answers only whole folders.
                if self.cluster_id and page.count > _WIDE_RANGE:
                    ends += _nearer_ends(page.kvs[0].key, page.kvs[-1].key, ends[-1])
            else:
                request.key = ends.pop()
            if page.kvs:
                fitting = _PAGE_BYTES * len(page.kvs) // len(data)
                request.limit = max(1, min(largest, 2 * request.limit, fitting))
                yield page

    def _first_key(self) -> etcd_pb2.RangeResponse:
        start = self.prefix.encode()
        try:
            request = etcd_pb2.RangeRequest(key=start, range_end=_after(start), limit=1)
            return etcd_pb2.RangeResponse.FromString(self._range(request, timeout=10))
        except grpc.RpcError as error:
            raise self._failure(error) from None

    def _failure(self, error: grpc.RpcError) -> EtcdUnreachable:
        cause = (error.details() or error.code().name).rpartition("last error: ")[2]
        return EtcdUnreachable(
            f"cannot read etcd at {self.endpoint}: {cause}; check --etcd, --cacert, --cert and --key"
        )


def _nearer_ends(first: bytes, last: bytes, end: bytes) -> list[bytes]:
    """Ends of ever smaller ranges around a page: around its folder, or if `end` is that near, what its keys share."""
    shared = next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    folder = last.rfind(b"/", 0, shared) + 1
    for lengths in ((folder - 3, folder - 2, folder), (shared - 2, shared - 1, shared)):
        ends = {_after(last[: max(1, length)]) for length in lengths}
        if nearer := sorted((each for each in ends if each < end), reverse=True):
            return nearer
    return []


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
