"""Reads a live etcd in small pages. It never writes a key; only `scrub` and `enable` have it compact and defragment."""

import contextlib
import re
from collections.abc import Iterator
from functools import cached_property
from typing import TypeVar

import grpc

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.etcd.dialer import Diagnosis, Dialer, EtcdLogin
from kmsplugin.tool.rpc import etcd_pb2, etcd_pb2_grpc

Q = TypeVar("Q")
A = TypeVar("A")

# etcd builds a whole page in memory before it sends any of it, and tells no value's size beforehand. So pages
# start small and grow only while their values are small.
_FIRST_PAGE = 4
# A run of large values can still fill one page. So a page has at most 100 keys, or a tenth of a long range, and never
# more than a page of `kubectl get`.
_USUAL_PAGE, _LARGEST_PAGE = 100, 500
_PAGE_BYTES = 1 << 20
_WIDE_RANGE = 2000
_DEFAULT_QUOTA = 2 << 30
_METRICS_PORT = 2381  # Where kubeadm, k3s and RKE2 have etcd serve its metrics.
_PAGE_TIMEOUT, _SHORT_TIMEOUT, _MAINTENANCE_TIMEOUT = 60.0, 10.0, 1800.0
_REFUSALS = {
    "user name is empty": Diagnosis(
        "it wants a login", "give --etcd-user and --etcd-password-file, or set ETCDCTL_USER"
    ),
    "authentication failed": Diagnosis("it rejects the user name or the password", "correct them"),
    "not supported for learner": Diagnosis(
        "it is a learner, which answers no reads", "name a voting member with --etcd"
    ),
    "permission denied": Diagnosis("this user may not read all of the apiserver's keys", "log in as one who may"),
}


class EtcdUnreachable(KmsError):
    """An endpoint gave no answer, or refused our credentials."""


class NeedsEtcdRoot(EtcdUnreachable):
    """With etcd's own authentication, only its role root may maintain it."""


class _AlreadyCompacted(Exception):
    """etcd has been compacted to that revision, or to a later one."""


class Etcd:
    """One etcd cluster, through one of its endpoints."""

    def __init__(self, endpoint: str, login: EtcdLogin, prefix: str) -> None:
        self.endpoint = endpoint
        self.prefix = f"/{prefix.strip('/')}/".replace("//", "/")
        self._login, self._dialer = login, Dialer(endpoint, login)
        self._channel = self._dialer.channel()
        # The wire does not tell one reply from a stream of one. As a stream, it is sent for now and taken later.
        self._send_range: grpc.UnaryStreamMultiCallable[etcd_pb2.RangeRequest, bytes] = self._channel.unary_stream(
            "/etcdserverpb.KV/Range", etcd_pb2.RangeRequest.SerializeToString
        )
        self._token: tuple[tuple[str, str], ...] = ()
        if login.user:
            self._log_in()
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

    @property
    def is_on_this_machine(self) -> bool:
        return self._dialer.is_local()

    def through(self, endpoint: str) -> "Etcd":
        """Another member, with the same login."""
        return Etcd(endpoint, self._login, self.prefix)

    def members(self) -> list[etcd_pb2.Member]:
        return list(
            self._call(etcd_pb2_grpc.ClusterStub(self._channel).MemberList, etcd_pb2.MemberListRequest()).members
        )

    def member_urls(self) -> set[str]:
        with contextlib.suppress(EtcdUnreachable):
            return {url for member in self.members() for url in member.client_urls}
        return set()

    def compact(self, revision: int) -> None:
        request = etcd_pb2.CompactionRequest(revision=revision, physical=True)
        with contextlib.suppress(_AlreadyCompacted):
            self._call(etcd_pb2_grpc.KVStub(self._channel).Compact, request, _MAINTENANCE_TIMEOUT)

    def defragment(self) -> None:
        """This member answers no request meanwhile."""
        self._call(
            etcd_pb2_grpc.MaintenanceStub(self._channel).Defragment, etcd_pb2.DefragmentRequest(), _MAINTENANCE_TIMEOUT
        )

    def status(self) -> etcd_pb2.StatusResponse:
        return self._call(etcd_pb2_grpc.MaintenanceStub(self._channel).Status, etcd_pb2.StatusRequest())

    @cached_property
    def quota(self) -> int | None:
        """The size of the database at which etcd refuses every write. None if it has no limit, as with kine.

        If etcd does not say, it is etcd's default, or the size of a database that has already grown past that.
        """
        if not self.cluster_id:
            return None
        try:
            status = self.status()
        except EtcdUnreachable:
            return None
        quota = status.db_size_quota or self._quota_in_metrics(status.header.member_id)
        if quota:
            return quota if quota > 0 else None
        return max(_DEFAULT_QUOTA, status.db_size)

    def _quota_in_metrics(self, member_id: int) -> int:
        """0 if they do not show it. What answers on the second port may be another etcd."""
        for port in (None, _METRICS_PORT):
            text = self._dialer.metrics(port)
            found = re.search(r"^etcd_server_quota_backend_bytes (-?[0-9.e+]+)$", text, re.MULTILINE)
            if found and (port is None or f'etcd_server_id{{server_id="{member_id:x}"}}' in text):
                return int(float(found[1]))
        return 0

    def scan(self, folder: str) -> Iterator[etcd_pb2.KeyValue]:
        """Every key that begins with `folder`, at one revision. The next page travels while one is being read."""
        ends = [_after(folder.encode())]
        request = etcd_pb2.RangeRequest(key=folder.encode(), range_end=ends[0], limit=_FIRST_PAGE)
        coming, largest = None, 0
        while ends:
            page = etcd_pb2.RangeResponse()
            size = page.ParseFromString(self._reply(request, _PAGE_TIMEOUT, coming))
            self.revision = request.revision = request.revision or page.header.revision
            largest = largest or min(_LARGEST_PAGE, max(_USUAL_PAGE, page.count // 10))
            if page.more:
                request.key = page.kvs[-1].key + b"\0"
                # etcd walks the rest of the range for every page, which makes a scan quadratic. So nearer ends are
                # stacked before the true one. kine, which has no cluster id, answers only whole folders.
                if self.cluster_id and page.count > _WIDE_RANGE:
                    ends += _nearer_ends(page.kvs[0].key, page.kvs[-1].key, ends[-1])
            else:
                request.key = ends.pop()
            if page.kvs:
                fitting = _PAGE_BYTES * len(page.kvs) // size
                request.limit = max(1, min(largest, 2 * request.limit, fitting))
            if ends:
                request.range_end = ends[-1]
                coming = self._ask(request, _PAGE_TIMEOUT)
            yield from page.kvs

    def _call(self, method: "grpc.UnaryUnaryMultiCallable[Q, A]", request: Q, timeout: float = _SHORT_TIMEOUT) -> A:
        try:
            try:
                return method(request, timeout=timeout, metadata=self._token)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAUTHENTICATED or not self._token:
                    raise
            self._log_in()  # The token has expired.
            return method(request, timeout=timeout, metadata=self._token)
        except grpc.RpcError as error:
            if "has been compacted" in (error.details() or ""):
                raise _AlreadyCompacted from None
            if "permission denied" in (error.details() or ""):
                raise NeedsEtcdRoot(
                    f"etcd at {self.endpoint} lets only a user with its role root compact and defragment it",
                    "name such a user with --etcd-user and --etcd-password-file",
                ) from None
            raise self._failure(error) from None

    def _first_key(self) -> etcd_pb2.RangeResponse:
        start = self.prefix.encode()
        request = etcd_pb2.RangeRequest(key=start, range_end=_after(start), limit=1)
        return etcd_pb2.RangeResponse.FromString(self._reply(request, _SHORT_TIMEOUT))

    def _ask(self, request: etcd_pb2.RangeRequest, timeout: float) -> Iterator[bytes]:
        """The reply comes as bytes, since its size decides the next page's."""
        return self._send_range(request, timeout=timeout, metadata=self._token)

    def _reply(self, request: etcd_pb2.RangeRequest, timeout: float, coming: Iterator[bytes] | None = None) -> bytes:
        """`coming` is a reply that was sent for earlier. Its time may have run out while the caller was busy."""
        may_log_in = bool(self._token)
        while True:
            try:
                return b"".join(coming or self._ask(request, timeout))
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.OUT_OF_RANGE and request.revision:
                    request.revision = 0  # Compacted under us. Going on at the newest still sees every key.
                elif error.code() == grpc.StatusCode.UNAUTHENTICATED and may_log_in:
                    may_log_in = False
                    self._log_in()  # The token has expired.
                elif error.code() != grpc.StatusCode.DEADLINE_EXCEEDED or coming is None:
                    raise self._failure(error) from None
            coming = None

    def _log_in(self) -> None:
        request = etcd_pb2.AuthenticateRequest(name=self._login.user, password=self._login.password)
        try:
            reply = etcd_pb2_grpc.AuthStub(self._channel).Authenticate(request, timeout=_SHORT_TIMEOUT)
            self._token = (("token", reply.token),)
        except grpc.RpcError as error:
            if "authentication is not enabled" not in (error.details() or ""):
                raise self._failure(error) from None

    def _failure(self, error: grpc.RpcError) -> EtcdUnreachable:
        said = error.details() or error.code().name
        found = next((words for text, words in _REFUSALS.items() if text in said), None)
        if found is None and error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            found = self._dialer.diagnose()
        found = found or Diagnosis(f"{said.rpartition('last error: ')[2]}; check --etcd, --cacert, --cert and --key")
        return EtcdUnreachable(f"cannot read etcd at {self.endpoint}: {found.cause}", found.fix)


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
