"""Gathers the facts about a cluster, and decides nothing."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.tool.checks.etcds import EtcdFlags, Stores, open_stores
from kmsplugin.tool.checks.facts import Apiserver, DaemonKeys, EtcdCluster, Facts, Storage
from kmsplugin.tool.checks.identify import LocalKnowledge, record_of
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.client import KeySource
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.client import Etcd
from kmsplugin.tool.etcd.inventory import take_inventory
from kmsplugin.tool.etcd.opening import Opener
from kmsplugin.tool.etcd.resources import Resource, Selection
from kmsplugin.tool.kube import leases
from kmsplugin.tool.kube.apiservers import ApiserverFinder, Observation
from kmsplugin.tool.kube.client import ApiError, Kube, Unreachable
from kmsplugin.tool.kube.discovery import control_plane_nodes
from kmsplugin.tool.kube.kubeconfig import KubeAccess
from kmsplugin.tool.kube.leases import Lease, LeaseWatch
from kmsplugin.tool.kube.records import LEASE, NodeRecord, annotate, encode, read_records
from kmsplugin.tool.node.find import find_node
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
    """The connections to one cluster. Each `look` gives fresh facts about it, and `scan` adds its objects."""

    def __init__(self, where: ClusterFlags, daemon: SocketAddress, *, any_process: bool = False) -> None:
        self.where = where
        self._find_node = partial(find_node, where.manifest, daemon, where.encryption_config, any_process=any_process)
        self.node = self._find_node()
        self.stores: Stores | None = None
        self.observations: Sequence[Observation] = ()
        self._daemon = daemon
        self._api_aside = ""
        self._tell_once = functools.cache(tell)
        self._watch, self._etcd_watch = LeaseWatch(), LeaseWatch()

    def find_node_again(self) -> None:
        """After its apiserver may have restarted. One that was known only as a process may be gone for a moment."""
        self.node = self._find_node() or (self.node and replace(self.node, process=None))
        self.__dict__.pop("finder", None)

    def open_etcds(self) -> Stores:
        self.stores = open_stores(self.where.etcd, self.node.settings if self.node else None)
        if self.node and self.stores.named_by_node:
            found = ", ".join(etcd.endpoint for etcd in self.stores.etcds)
            tell(f"Found etcd at {found} in {self.node.settings.source}.")
        return self.stores

    @property
    def etcds(self) -> list[Etcd]:
        return self.stores.etcds if self.stores else []

    def set_aside(self, why: str) -> None:
        """Goes on without the API, and without this node unless it names the etcd, as for a restored snapshot."""
        self._api_aside, self.observations = why, ()
        if self.stores and not self.stores.named_by_node:
            self.node, self.stores.foreign = None, ""

    def setup(self, key_source: KeySource, path: Path | None = None) -> NodeSetup:
        """With the file in use, unless `path` names another."""
        path = path or self.where.encryption_config
        if path is None and self.node and (found := self.node.settings.file_of(ENCRYPTION_FLAG)):
            tell(f"Found the EncryptionConfiguration {found}.")
        return NodeSetup.gather(path, self.node, self._daemon, key_source)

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

    @cached_property
    def finder(self) -> ApiserverFinder:

        return ApiserverFinder(
            self.kube, self.where.servers, self.node.settings.address if self.node and self.node.process else None
        )

    def look(
        self,
        current: NodeSetup,
        proposed: NodeSetup | None = None,
        *,
        wait_for_leases: bool = True,
        also: Sequence[NodeSetup] = (),
    ) -> Facts:
        """Everything but the objects.

        If `wait_for_leases`, a Lease that looks dead is given time to show that it is not.

        An apiserver that shows its file's digest is also matched against the files in `also`.
        """
        problems = [KmsError(self._api_aside)] if self._api_aside else []
        live, apiservers, storage = list[Lease](), list[Apiserver](), Storage()
        with self._noting(problems):
            live = (
                []
                if problems
                else self._watch.live(lambda: leases.from_api(self.kube), wait_for_leases=wait_for_leases)
            )
        if self.stores is not None:
            storage, live = self._storage(self.stores, current, live, wait_for_leases)
        with self._noting(problems):
            apiservers = [] if self._api_aside else self._apiservers(live, current, [*filter(None, [proposed]), *also])
        if self.stores is not None and storage.leases and not storage.named_by_node:
            storage = replace(storage, absent=self._absent(self.stores))
        apiservers = apiservers or [Apiserver(lease.host) for lease in live]
        return _with_problem(Facts((proposed or current).here, apiservers, storage=storage), problems)

    def scan(self, facts: Facts, setup: NodeSetup, selection: Selection | None, opener: Opener) -> Facts:
        """Look first: what is written after the look is written as the look saw."""
        groups = take_inventory(self.etcds, selection, opener, setup.providers_of)
        return replace(facts, groups=groups, storage=replace(facts.storage, clusters=self._clusters()))

    def with_down_nodes(self, facts: Facts) -> Facts:
        """Adds the control-plane nodes, other than this one, whose apiserver is not alive."""
        if facts.api_problem:
            return facts

        problems, down = list[KmsError](), set[str]()
        with self._noting(problems):
            # A Lease outlives its apiserver by an hour. A Node stays, but may have another name than its host.
            alive = {name for each in facts.apiservers for name in each.name.split(" or ")} | {socket.gethostname()}
            down = {lease.host for lease in leases.from_api(self.kube)} - alive
            nodes = control_plane_nodes(self.kube)
            if not down and len(nodes) > len(facts.apiservers) + all(not each.local for each in facts.apiservers):
                down = set(nodes) - alive
        return _with_problem(replace(facts, down=sorted(down)), problems)

    def record(self, facts: Facts, keys: DaemonKeys) -> None:
        """Leaves in the cluster what only this node can know, for the other nodes' checks."""
        if (local := facts.local) is None:
            return

        observation = next(each for each in self.observations if each.started == local.started)
        try:
            annotate(self.kube, encode(record_of(local.name, observation, local.rules, keys)))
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
            if isinstance(error, ConfigError) and (self.where.kube.kubeconfig or self.where.servers):
                raise
            problems.append(error)

    def _apiservers(self, live: list[Lease], current: NodeSetup, other_setups: list[NodeSetup]) -> list[Apiserver]:
        finder = self.finder

        self.observations = finder.look(live)
        if not self.observations:
            raise Unreachable("; ".join(finder.unreachable.values()))
        others = [setup.file for setup in other_setups if setup.file]
        knowledge = LocalKnowledge(self.node, current.file, others, current.here.keys, self.node_records())
        return knowledge.apiservers(live, self.observations)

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
        seen = Storage(self._clusters(), stores.unread, stores.named_by_node, foreign, len(stored), len(live))
        return seen, api_leases or live

    def _absent(self, stores: Stores) -> list[str]:
        """--etcd-servers-overrides can send any built-in resource to another etcd, and only the node's flags say so."""
        names = _ALWAYS_STORED.union(*(observation.stores for observation in self.observations))
        return [
            str(resource)
            for resource in layout.BUILT_IN
            if str(resource) in names
            and not any(next(etcd.scan(etcd.prefix + layout.folder_of(resource)), None) for etcd in stores.etcds)
        ]

    def _clusters(self) -> list[EtcdCluster]:
        return [EtcdCluster(etcd.endpoint, f"{etcd.cluster_id:x}", etcd.revision) for etcd in self.etcds]


def _with_problem(facts: Facts, problems: Sequence[KmsError]) -> Facts:
    if not problems:
        return facts
    first = problems[0]
    return replace(facts, api_problem=first.cause, api_down=isinstance(first, Unreachable))
