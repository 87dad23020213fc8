"""Looks at each apiserver: which file it has loaded, which key ids it has, and whether its plugins answer."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from kmsplugin.daemon.codes import Code
from kmsplugin.tool.kube.client import ApiError, Kube, Unreachable, Untrusted, server_time
from kmsplugin.tool.kube.digest import digest
from kmsplugin.tool.kube.leases import Lease
from kmsplugin.tool.node.processes import same_start

T = TypeVar("T")
_STARTED = "process_start_time_seconds"
_FILE = "apiserver_encryption_config_controller_last_config_info"
_RELOADED = "apiserver_encryption_config_controller_automatic_reload_last_timestamp_seconds"
_KEY_STATUS = "apiserver_envelope_encryption_key_id_hash_status_last_timestamp_seconds"
_KEY_USES = "apiserver_envelope_encryption_key_id_hash_total"
_TRANSFORMS = "apiserver_storage_transformation_operations_total"
# The first is hidden from Kubernetes 1.37 on. The second replaces it, and is there from 1.34.
_OBJECTS, _RESOURCE_OBJECTS = "apiserver_storage_objects", "apiserver_resource_objects"
_DISABLED = "disabled_metrics_total"
_METRICS = (_STARTED, _FILE, _RELOADED, _KEY_STATUS, _KEY_USES, _TRANSFORMS, _OBJECTS, _RESOURCE_OBJECTS, _DISABLED)
_ENDPOINTS = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes"
_SERVICE_NAME = "kubernetes.default.svc"
# /readyz has each provider ask for Status unless it did in the last 20 seconds. One that is older than this is gone.
_STATUS_AGE = 45.0
_LOOKS_PER_APISERVER = 8


@dataclass(frozen=True)
class Observation:
    """One run of one apiserver, as its metrics and /readyz showed it over one connection."""

    address: str
    version: tuple[int, int]
    now: float
    started: float
    identity: str | None  # The digest of its Lease's name. Before 1.34, only one with KMS or a reload tells it.
    file_digest: str | None
    reloaded: float  # When it last loaded a changed file, or 0.
    transforms: bool  # Whether it has used any EncryptionConfiguration.
    wrote: frozenset[str]
    key_digests: Mapping[str, str]
    key_writes: Mapping[str, int]  # How many objects it has written under each key id, by digest.
    kms_problem: str
    ready: bool
    stores: frozenset[str]  # The resources of which it has recently counted any objects. Empty if it does not say.
    # Whether --disabled-metrics is in use. If so, the absence of a metric shows nothing.
    metrics_disabled: bool = False
    failed_reads: bool = False  # Whether it has ever failed to decrypt a stored value.
    uncounted: frozenset[str] = frozenset()  # The resources whose count has failed, so that it may have objects or not.

    @property
    def kms_code(self) -> Code:
        """The apiserver passes on the kernel's words for why it cannot connect."""
        return Code.SOCKET_FORBIDDEN if "permission denied" in self.kms_problem else Code.NONE

    def same_apiserver(self, other: "Observation") -> bool:
        if self.identity or other.identity:
            return self.identity == other.identity
        return same_start(self.started, other.started)


class ApiserverFinder:
    """Every apiserver that the kubeconfig's address, the cluster's own list and --server lead to."""

    def __init__(self, kube: Kube, servers: Sequence[str], local: str | None) -> None:
        self._kube = kube
        self._named = list(dict.fromkeys(kube.at(server).server for server in (kube.server, *servers)))
        self._local = [local] if local else []

    def look(self, leases: Sequence[Lease]) -> tuple[list[Observation], list[str]]:
        """Asks more addresses, and the named ones again, until each Lease is accounted for: one may be a balancer.

        Also returns why each address that the user named gave no answer.
        """
        unreachable: dict[str, str] = {}
        observations: list[Observation] = []
        identities = {digest(lease.name) for lease in leases}

        def complete() -> bool:
            unnamed = sum(each.identity is None for each in observations)
            return len(identities - {each.identity for each in observations}) <= unnamed

        def visit(address: str) -> None:
            try:
                observation = self._ask(address, _look_through)
            except (Unreachable, ApiError) as error:
                # An apiserver that is starting forbids everything. If another answered, our rights are enough.
                if isinstance(error, ApiError) and error.status == 403 and not observations:
                    raise
                if address in self._named:
                    unreachable[address] = str(error)
            else:
                observations[:] = [
                    *(each for each in observations if not each.same_apiserver(observation)),
                    observation,
                ]

        for address in self._named:
            visit(address)
        # An apiserver that has no Lease yet is in the cluster's list, so that is always read.
        for address in dict.fromkeys([*self._listed(), *([] if complete() else self._local)]):
            if address not in self._named:
                visit(address)
        answering = [address for address in self._named if address not in unreachable]
        for address in answering * (_LOOKS_PER_APISERVER * len(leases)):
            if complete():
                break
            visit(address)
        return observations, list(unreachable.values())

    def _listed(self) -> list[str]:
        try:
            listing = self._kube.get(_ENDPOINTS)
        except ApiError:
            return []
        hosts = [address for endpoint in listing.get("endpoints") or () for address in endpoint["addresses"]]
        ports = [port["port"] for port in listing.get("ports") or ()]
        return [f"https://{f'[{host}]' if ':' in host else host}:{port}" for host in hosts for port in ports]

    def read_problem(self, address: str, plural: str) -> str:
        """Why an apiserver cannot list a core resource, if it cannot. Its cache answers, and no object is sent."""
        path = f"/api/v1/{plural}?resourceVersion=0&fieldSelector=metadata.name%3D-"
        try:
            self._ask(address, lambda kube: kube.request("GET", path))
        except ApiError as error:
            return "" if error.status == 403 else str(error)
        except Unreachable as error:
            return str(error)
        return ""

    def _ask(self, address: str, ask: Callable[[Kube], T]) -> T:
        try:
            return ask(self._kube.at(address))
        except Untrusted:
            if address == self._kube.server:
                raise
            # Its certificate may not name this address. Every apiserver's names the cluster's own Service.
            return ask(self._kube.at(address, _SERVICE_NAME))


def _look_through(kube: Kube) -> Observation:
    try:
        version = re.match(r"v([0-9]+)\.([0-9]+)", kube.get("/version").get("gitVersion", ""))
        # The first /readyz brings the key ids up to date. The metric is set before the Encrypt that follows it, and
        # only the second shows that this worked.
        first = _unreadiness(kube)
        response = kube.request("GET", "/metrics")
        problem = first or _unreadiness(kube)
    finally:
        kube.close()
    now = server_time(response).timestamp()
    samples = _samples(response.data.decode(errors="replace"))
    written = [each for each in samples[_TRANSFORMS] if each.labels.get("transformation_type") == "to_storage"]
    reloaded = max((each.value for each in samples[_RELOADED] if each.labels.get("status") == "success"), default=0)
    prefixes = {each.labels.get("transformer_prefix", "") for each in written}
    key_writes = Counter[str]()
    for each in samples[_KEY_USES]:
        if each.labels.get("transformation_type") == "to_storage":
            key_writes[each.labels["key_id_hash"]] += int(each.value)
    counts = {
        f"{each.labels['resource']}.{each.labels.get('group', '')}".rstrip("."): each.value
        for each in (*samples[_OBJECTS], *samples[_RESOURCE_OBJECTS])
    }
    labels = (each.labels for name in (_KEY_STATUS, _FILE, _RELOADED) for each in samples[name])
    return Observation(
        address=kube.server,
        version=(int(version[1]), int(version[2])) if version else (0, 0),
        now=now,
        started=max((each.value for each in samples[_STARTED]), default=0),
        identity=next(filter(None, (each.get("apiserver_id_hash") for each in labels)), None),
        file_digest=next((each.labels.get("hash") for each in samples[_FILE] if each.value), None),
        reloaded=reloaded,
        transforms=bool(samples[_TRANSFORMS] or samples[_KEY_STATUS]),
        # The counts go on across a reload, and then say nothing about the file that is loaded.
        wrote=frozenset(each[8:-1] for each in prefixes if each.startswith("k8s:enc:") and not reloaded),
        # Old ids stay listed, so each provider's newest sample is the one that counts.
        key_digests={
            f"kms:v2:{each.labels.get('provider_name')}": each.labels["key_id_hash"]
            for each in sorted(samples[_KEY_STATUS], key=lambda each: each.value)
            if now - each.value < _STATUS_AGE
        },
        key_writes=key_writes,
        failed_reads=any(each.labels.get("status", "OK") != "OK" for each in samples[_TRANSFORMS]),
        kms_problem=problem or "",
        ready=problem is None,
        stores=frozenset(resource for resource, count in counts.items() if count > 0),
        uncounted=frozenset(resource for resource, count in counts.items() if count < 0),
        metrics_disabled=any(each.value for each in samples[_DISABLED]),
    )


def _samples(text: str) -> Mapping[str, list[Sample]]:
    samples = defaultdict(list)
    chosen = "\n".join(line for line in text.splitlines() if line.startswith(_METRICS))
    for family in text_string_to_metric_families(chosen):
        for sample in family.samples:
            samples[sample.name].append(sample)
    return samples


def _unreadiness(kube: Kube) -> str | None:
    """None if it is ready. Else why a KMS provider is unhealthy, if one is, which only that check's own path gives."""
    try:
        kube.request("GET", "/readyz")
        return None
    except ApiError as error:
        if error.status != 500:
            raise
        checks = re.findall(r"^\[-\](kms-provider\S*) failed", error.text, re.MULTILINE)
    for check in checks:
        try:
            kube.request("GET", f"/readyz/{check}")
        except ApiError as error:
            if error.status != 500:
                return f"its check {check} fails, and `kubectl get --raw /readyz/{check}` gives the reason"
            return " ".join(error.text.removeprefix("internal server error:").split())[:500]
    return ""
