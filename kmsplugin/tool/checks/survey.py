"""Gathers the facts about a cluster, and decides nothing."""

import contextlib
import copy
import functools
import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.core.report import Report, RestartReport
from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.tool.checks.etcds import EtcdFlags, Stores, open_stores
from kmsplugin.tool.checks.facts import Apiserver, DaemonKeys, EtcdCluster, Facts, Storage
from kmsplugin.tool.checks.identify import LocalKnowledge, down_nodes, record_of
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.checks.upgrade import upgrade_problems
from kmsplugin.tool.client import DaemonClient, KeySource
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.client import Etcd
from kmsplugin.tool.etcd.inventory import Sample, take_inventory
from kmsplugin.tool.etcd.opening import Opener
from kmsplugin.tool.etcd.resources import EVERYTHING, Resource, Selection
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube import leases
from kmsplugin.tool.kube.apiservers import ApiserverFinder, Observation
from kmsplugin.tool.kube.client import ApiError, Kube, Unauthorized, Unreachable
from kmsplugin.tool.kube.discovery import control_plane_nodes, served_resources
from kmsplugin.tool.kube.kubeconfig import KubeAccess
from kmsplugin.tool.kube.leases import Lease, LeaseWatch
from kmsplugin.tool.kube.records import LEASE, NodeRecord, annotate, encode, read_records
from kmsplugin.tool.node.find import Node, find_node
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG
from kmsplugin.tool.output import tell

_LEASES = Resource("leases", "coordination.k8s.io")
_ALWAYS_STORED = frozenset({"configmaps", "namespaces"})


@dataclass(frozen=True)
class ClusterFlags:
    """What the flags say about where the cluster is. The rest is found on this node."""

    etcd: EtcdFlags = field(default_factory=EtcdFlags)
    kube: KubeAccess = field(default_factory=KubeAccess)
    servers: tuple[str, ...] = ()
    manifest: Path | None = None
    encryption_config: Path | None = None


class Survey:
    """The connections to one cluster. Each `look` gives fresh facts about it, and `scan` adds its objects.

    Its methods may be called in any order. It connects when it first needs to, and all that one call has found out
    reaches another only as an argument.
    """

    def __init__(
        self,
        where: ClusterFlags,
        daemon: SocketAddress,
        *,
        any_process: bool = False,
        may_log_in: bool = False,
        on_node: bool = True,
    ) -> None:
        """With `may_log_in`, each scan's trial of a restart may spend a use of a secret id.

        Without `on_node`, it does not look for an apiserver on this machine.
        """
        self.where, self._daemon = where, daemon
        self._any_process, self._may_log_in, self._on_node = any_process, may_log_in, on_node
        self.node = self._last_node = self._find_node()  # As at the start. A `setup` has it as it is then.
        self._why_no_api = ""
        self._made_by_cluster_api: bool | None = None
        self._tell_once = functools.cache(tell)
        self._watch, self._etcd_watch = LeaseWatch(), LeaseWatch()

    def without_api(self, why: str) -> "Survey":
        """One that does not ask the API, nor this node unless it names the etcd, as for a restored snapshot."""
        stores = self.stores
        other = copy.copy(self)
        other._why_no_api = why
        if stores and not stores.named_by_node:
            other._on_node = False
            other.node = other._last_node = None
            other._etcd = replace(stores, foreign="")
        return other

    @cached_property
    def _etcd(self) -> Stores | KmsError:
        try:
            stores = open_stores(self.where.etcd, self.node.settings if self.node else None)
        except KmsError as error:
            return error
        if self.node and stores.named_by_node:
            found = ", ".join(etcd.endpoint for etcd in stores.etcds)
            tell(f"Found etcd at {found} in {self.node.settings.source}.")
        return stores

    @property
    def stores(self) -> Stores | None:
        return self._etcd if isinstance(self._etcd, Stores) else None

    @property
    def etcds(self) -> list[Etcd]:
        return self.stores.etcds if self.stores else []

    @property
    def etcd_problem(self) -> KmsError | None:
        """Why there are no `stores`."""
        return self._etcd if isinstance(self._etcd, KmsError) else None

    def require_etcd(self) -> Stores:
        if isinstance(self._etcd, KmsError):
            raise self._etcd
        return self._etcd

    def node_now(self) -> Node | None:
        """Its apiserver may have restarted. One that was known only as a process may be gone for a moment."""
        node = self._last_node = self._find_node() or (self._last_node and replace(self._last_node, process=None))
        if node and node.settings.maker == "kubeadm" and self._is_cluster_api():
            return replace(node, settings=replace(node.settings, maker="cluster-api"))
        return node

    def _find_node(self) -> Node | None:
        if not self._on_node:
            return None
        where = self.where
        return find_node(where.manifest, self._daemon, where.encryption_config, any_process=self._any_process)

    def _is_cluster_api(self) -> bool:
        """Its nodes look like plain kubeadm's, but for the annotations that it puts on them."""
        if self._made_by_cluster_api is None and not self._why_no_api:
            with contextlib.suppress(KmsError):
                annotations = control_plane_nodes(self.kube.impatient()).values()
                self._made_by_cluster_api = any("cluster.x-k8s.io/machine" in each for each in annotations)
        return bool(self._made_by_cluster_api)

    def setup(self, key_source: KeySource, proposed: Path | None = None) -> NodeSetup:
        """With the file in use, unless another is proposed."""
        node, named = self.node_now(), self.where.encryption_config
        own = node.settings.file_of(ENCRYPTION_FLAG) if node else None
        if own and not (proposed or named):
            self._tell_once(f"Found the EncryptionConfiguration {own}.")
        setup = NodeSetup.gather(proposed or named, node, self._daemon, key_source)
        if node and named and not proposed and not _same_content(named, own):
            problem = f"{node.settings.source} gives the apiserver {own or 'no EncryptionConfiguration'}, not {named}"
            fix = "leave --encryption-config out, or ask with --next-encryption-config"
            return setup.with_start_problem(Finding("failed", "seen", problem, fix, code=Code.FILE_NOT_IN_USE))
        return setup

    @cached_property
    def kube(self) -> Kube:
        access = self.where.kube
        if access.kubeconfig is None and not access.in_environment:
            own = self.node.settings.kubeconfig if self.node else None
            if own is None or not os.access(own, os.R_OK):
                raise ConfigError("no kubeconfig was found", "name one with --kubeconfig")
            tell(f"Found the kubeconfig {own}.")
            access = replace(access, kubeconfig=own)

        return Kube(access)

    def _finder(self, node: Node | None) -> ApiserverFinder:
        return ApiserverFinder(self.kube, self.where.servers, node.settings.address if node and node.process else None)

    def look(
        self,
        current: NodeSetup,
        proposed: NodeSetup | None = None,
        *,
        wait_for_leases: bool = True,
        also: Sequence[NodeSetup] = (),
    ) -> Facts:
        """Gathers everything but the objects.

        With `wait_for_leases`, a Lease that looks dead is given time to show that it is not. An apiserver that shows
        its file's digest is also matched against the files in `also`.
        """
        node, host = current.node, socket.gethostname()
        facts = Facts((proposed or current).here, host=host)
        problems = [KmsError(self._why_no_api)] if self._why_no_api else []
        live, all_leases = list[Lease](), list[Lease]()
        if not problems:
            with self._noting(problems):
                live = self._watch.live(lambda: leases.from_api(self.kube), wait_for_leases=wait_for_leases)
                all_leases = self._watch.latest if live else []
        if self.stores is not None:
            storage, live = self._storage(self.stores, current, live, wait_for_leases)
            facts, all_leases = replace(facts, storage=storage), all_leases or self._etcd_watch.latest
        facts = replace(facts, apiservers=[Apiserver(lease.host) for lease in live])
        if not self._why_no_api:
            with self._noting(problems):
                facts = self._with_apiservers(facts, live, current, [*filter(None, [proposed]), *also])
        if self.stores is not None and facts.storage.leases and not facts.storage.named_by_node:
            facts = replace(facts, storage=replace(facts.storage, absent=_absent(self.stores, facts.observations)))
        node_names, unlisted = list[str](), list[KmsError]()
        if problems:
            facts = _with_api_problem(facts, problems[0])
        else:
            with self._noting(unlisted):
                node_names = list(control_plane_nodes(self.kube))
        return replace(
            facts,
            down=down_nodes(live, all_leases, node_names, host if node else ""),
            down_problem=unlisted[0].cause if unlisted else "",
            stopped_here=node is not None and node.process is None and all(lease.host != host for lease in live),
        )

    def try_reading(self, facts: Facts) -> Facts:
        """Adds whether this node's apiserver can list its Secrets and ConfigMaps."""
        if facts.local is None or facts.local.address is None or facts.local.kms_problem:
            return facts
        finder, address = self._finder(None), facts.local.address
        problem = finder.read_problem(address, "secrets") or finder.read_problem(address, "configmaps")
        return replace(facts, read_problem=problem)

    def count(self, facts: Facts) -> Facts:
        """Adds the objects and what protects them, without decrypting any."""
        return replace(facts, groups=take_inventory(self.etcds, Selection((EVERYTHING,)), Opener(), lambda _: ()))

    def scan(
        self, facts: Facts, setup: NodeSetup, selection: Selection | None, opener: Opener, *, sample: int | None = None
    ) -> Facts:
        """Adds the objects, or a `sample` of each resource, and what a restart or an upgrade would run."""
        stores = [Sample(etcd, sample) if sample else etcd for etcd in self.etcds]
        groups = take_inventory(stores, selection, opener, setup.providers_of)
        facts = replace(facts, groups=groups, storage=replace(facts.storage, clusters=self._clusters()))
        if isinstance(setup.key_source, DaemonClient) and isinstance(setup.report, Report):
            facts = replace(facts, restart=_try_restart(setup.key_source, self._may_log_in))
        if setup.node and not facts.api_problem:
            facts = replace(facts, upgrade=list(upgrade_problems(setup.node.settings, self.kube, self._daemon)))
        return self._with_names(facts)

    def _with_names(self, facts: Facts) -> Facts:
        """Adds which namespaces and resources exist, where that could explain something.

        A sound cluster needs neither.
        """
        rules = facts.here.rules
        stale = [
            group
            for group in facts.groups
            if group.protection.key_id != facts.here.keys.writes
            and (group.protection.key_id or rules is None or rules.encrypts(group.resource))
        ]
        if stale:
            keys = (entry.key for etcd in self.etcds for entry in etcd.scan(f"{etcd.prefix}namespaces/"))
            facts = replace(
                facts, namespaces=frozenset(key.rpartition(b"/")[2].decode(errors="replace") for key in keys) or None
            )
        known = {*layout.BUILT_IN, *(group.resource for group in facts.groups if group not in stale)}
        named = [*(rules.resources if rules else ()), *(group.resource for group in stale)]
        if not facts.api_problem and not all(any(map(name.covers, known)) for name in named):
            with contextlib.suppress(KmsError):
                facts = replace(facts, served=served_resources(self.kube))
        return facts

    def record(self, facts: Facts, keys: DaemonKeys) -> None:
        """Leaves in the cluster what only this node can know, for the other nodes' checks."""
        if (local := facts.local) is None or facts.storage.foreign:
            return
        observation = next(each for each in facts.observations if each.started == local.started)
        if isinstance(restart := facts.restart, RestartReport) and restart.changed_settings:
            keys = keys.on_the_way_to(DaemonKeys.after(restart))
        # Until its Lease exists, an apiserver is known by its address. Later records must replace this one.
        host = socket.gethostname() if local.name == local.address else local.name
        try:
            annotate(self.kube, encode(record_of(host, observation, local.rules, keys)))
        except KmsError as error:
            tell(f"Could not record this node's state for the other nodes' checks: {error}")

    def node_records(self) -> list[NodeRecord]:
        """What each node has recorded about itself. A missing record proves nothing, so leaving one out is safe."""
        try:
            records = read_records(self.kube)
        except ApiError:
            return []
        for name in records.unreadable:
            self._tell_once(f"Ignoring the annotation {name} of the Lease kube-system/{LEASE}, which cannot be read.")
        return records.nodes

    @contextlib.contextmanager
    def _noting(self, problems: list[KmsError]) -> Iterator[None]:
        """An API that cannot be asked is a fact like any other, unless the flag that names it is wrong."""
        try:
            yield
        except KmsError as error:
            if isinstance(error, ConfigError) and (
                self.where.kube.kubeconfig or self.where.kube.context or self.where.servers
            ):
                raise
            problems.append(error)

    def _with_apiservers(self, facts: Facts, live: list[Lease], current: NodeSetup, others: list[NodeSetup]) -> Facts:
        observations, unreachable = self._finder(current.node).look(live)
        if not observations:
            raise Unreachable("; ".join(unreachable))
        files, records = [setup.file for setup in others if setup.file], self.node_records()
        knowledge = LocalKnowledge(current.node, current.file, files, current.here.keys, records)
        return replace(
            facts,
            apiservers=knowledge.apiservers(live, observations),
            observations=observations,
            records=records,
            unreachable=unreachable,
        )

    def _storage(
        self, stores: Stores, setup: NodeSetup, api_leases: list[Lease], wait_for_leases: bool
    ) -> tuple[Storage, list[Lease]]:
        opener, stored = setup.opener(), list[Lease]()

        def read() -> list[Lease]:
            stored[:] = leases.from_etcd(stores.etcds, opener, setup.providers_of(_LEASES))
            return stored

        if api_leases and leases.stored_in(api_leases, read()):
            live, foreign = api_leases, stores.foreign
        else:
            live = self._etcd_watch.live(read, wait_for_leases=wait_for_leases and not api_leases)
            foreign = stores.foreign or (f"it lacks what {self.kube.server} has just written" if api_leases else "")
        seen = Storage(
            self._clusters(),
            stores.unread,
            stores.named_by_node,
            foreign,
            len(stored),
            len(live),
            prefix=stores.etcds[0].prefix,
        )
        return seen, api_leases or live

    def _clusters(self) -> list[EtcdCluster]:
        return [EtcdCluster(etcd.endpoint, f"{etcd.cluster_id:x}", etcd.revision) for etcd in self.etcds]


def _with_api_problem(facts: Facts, problem: KmsError) -> Facts:
    remedy = problem.fix if isinstance(problem, Unauthorized) else ""
    return replace(facts, api_problem=problem.cause, api_remedy=remedy, api_down=isinstance(problem, Unreachable))


def _absent(stores: Stores, observations: Sequence[Observation]) -> list[str] | None:
    """--etcd-servers-overrides can send any built-in resource to another etcd, and only the node's flags say so."""
    counted = frozenset[str]().union(*(observation.stores for observation in observations))
    uncounted = frozenset[str]().union(*(observation.uncounted for observation in observations))
    missing = [
        str(resource)
        for resource in layout.BUILT_IN
        if str(resource) in counted | uncounted | _ALWAYS_STORED
        and not any(next(etcd.scan(etcd.prefix + layout.folder_of(resource)), None) for etcd in stores.etcds)
    ]
    if absent := [resource for resource in missing if resource in counted | _ALWAYS_STORED]:
        return absent
    return [] if counted and not missing else None


def _try_restart(daemon: DaemonClient, may_log_in: bool) -> RestartReport:
    try:
        return daemon.try_restart(may_log_in=may_log_in)
    except KmsError as error:
        return RestartReport(config_problem=f"the trial of a restart did not finish: {error}")


def _same_content(one: Path, other: Path | None) -> bool:
    """True too if that cannot be told, as for a user who may read only the copy that they have named."""
    try:
        return other is not None and one.read_bytes() == other.read_bytes()
    except PermissionError:
        return True
    except OSError:
        return False
