"""Which apiservers are alive. Each renews a Lease, which can be read through the API or straight from etcd."""

import json
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from google.protobuf.message import DecodeError

from kmsplugin.tool.etcd.inventory import Store
from kmsplugin.tool.etcd.opening import Opener
from kmsplugin.tool.etcd.values import PROTOBUF, Provider
from kmsplugin.tool.kube.client import Kube, server_time
from kmsplugin.tool.rpc import stored_pb2

LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"
_IDENTITY, _HOST = "apiserver.kubernetes.io/identity", "kubernetes.io/hostname"
# A Lease is renewed every 10 seconds, and stays for an hour after its apiserver dies.
_RENEWAL = 12.0
_ALIVE = 35.0


@dataclass(frozen=True)
class Lease:
    name: str
    host: str
    revision: int
    # These are unknown for a Lease in etcd that does not open.
    uid: str = ""
    renewed: datetime | None = None
    age: float = float("inf")


def from_api(kube: Kube) -> list[Lease]:
    response = kube.request("GET", f"{LEASES}?labelSelector={_IDENTITY}%3Dkube-apiserver")
    now = server_time(response)
    leases = []
    for item in json.loads(response.data)["items"]:
        about, renewed = item["metadata"], datetime.fromisoformat(item["spec"].get("renewTime") or "1970-01-01T00Z")
        host, age = about["labels"].get(_HOST, about["name"]), (now - renewed).total_seconds()
        leases.append(Lease(about["name"], host, int(about["resourceVersion"]), about["uid"], renewed, age))
    return leases


def from_etcd(stores: Iterable[Store], opener: Opener, providers: Sequence[Provider]) -> list[Lease]:
    leases = []
    for store in stores:
        for entry in store.scan(f"{store.prefix}leases/kube-system/"):
            name = entry.key.rpartition(b"/")[2].decode(errors="backslashreplace")
            if not name.startswith("apiserver-"):
                continue
            lease = _decoded(opener.open(entry.key, entry.value, providers)[1])
            if lease is None:
                leases.append(Lease(name, name, entry.mod_revision))
            elif lease.metadata.labels.get(_IDENTITY) == "kube-apiserver":
                renewed = lease.spec.renew_time.ToDatetime(UTC)
                host, age = lease.metadata.labels.get(_HOST, name), (datetime.now(UTC) - renewed).total_seconds()
                leases.append(Lease(name, host, entry.mod_revision, lease.metadata.uid, renewed, age))
    return leases


def _decoded(plain: bytes | None) -> stored_pb2.Lease | None:
    if plain is None or not plain.startswith(PROTOBUF):
        return None
    try:
        return stored_pb2.Lease.FromString(stored_pb2.TypedObject.FromString(plain.removeprefix(PROTOBUF)).object)
    except DecodeError:
        return None


def stored_in(api_leases: Iterable[Lease], etcd_leases: Sequence[Lease]) -> bool:
    """Whether an etcd, read after the API, holds these very Leases. An old copy of it has earlier revisions."""
    return all(
        any(
            each.name == lease.name and each.uid in ("", lease.uid) and each.revision >= lease.revision
            for each in etcd_leases
        )
        for lease in api_leases
    )


class LeaseWatch:
    """Tells live Leases from dead ones. One that looks old is alive if it moves, as its node's clock may be behind."""

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, sleep: Callable[[float], None] = time.sleep
    ) -> None:
        self._clock, self._sleep = clock, sleep
        self._last: dict[str, tuple[object, float]] = {}
        self._moved: set[str] = set()
        self.latest: list[Lease] = []  # Every Lease of the last read, live or not.

    def live(self, read: Callable[[], list[Lease]], *, wait_for_leases: bool) -> list[Lease]:
        """If `wait_for_leases`, it waits one renewal for each that looks old."""
        while True:
            leases, now = read(), self._clock()
            self.latest = list(leases)
            for lease in leases:
                state = lease.renewed or lease.revision
                if self._last.setdefault(lease.name, (state, now))[0] != state:
                    self._last[lease.name] = state, now
                    self._moved.add(lease.name)
            still = {lease.name: now - self._last[lease.name][1] for lease in leases}
            live = [
                each for each in leases if each.age < _ALIVE or (each.name in self._moved and still[each.name] < _ALIVE)
            ]
            if not wait_for_leases or all(lease in live or still[lease.name] > _RENEWAL for lease in leases):
                return live
            self._sleep(1)
