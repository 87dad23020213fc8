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
from kmsplugin.tool.etcd.inventory import take_inventory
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

    def __init__(
        self, where: ClusterFlags, daemon: SocketAddress, *, any_process: bool = False, may_log_in: bool = False
    ) -> None:
        """With `may_log_in`, a scan's trial of a restart may spend a use of a secret id. So make only one scan."""
        self.where, self._may_log_in = where, may_log_in
        self._find_node = partial(find_node, where.manifest, daemon, where.encryption_config, any_process=any_process)
        self.node = self._find_node()
        self.stores: Stores | None = None
        self.observations: Sequence[Observation] = ()
        self._daemon = daemon
        self._api_aside = ""
        self._made_by_cluster_api: bool | None = None
        self._tell_once = functools.cache(tell)
        self._watch, self._etcd_watch = LeaseWatch(), LeaseWatch()

    def find_node_again(self) -> None:
        """After its apiserver may have restarted. One that was known only as a process may be gone for a moment."""
        self.node = self._find_node() or (self.node and replace(self.node, process=None))
        self.__dict__.pop("finder", None)
        self._note_cluster_api()

    def _note_cluster_api(self) -> None:
        """Its nodes look like plain kubeadm's, but for the annotations that it puts on them."""
        if self.node and self.node.settings.maker == "kubeadm":
            with contextlib.suppress(KmsError):
                if self._made_by_cluster_api is None:
                    annotations = control_plane_nodes(self.kube).values()
                    self._made_by_cluster_api = any("cluster.x-k8s.io/machine" in each for each in annotations)
            if self._made_by_cluster_api:
                self.node = replace(self.node, settings=replace(self.node.settings, maker="cluster-api"))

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

    def setup(self, key_source: KeySource, proposed: Path | None = None) -> NodeSetup:
        """With the file in use, unless another is proposed."""
        named, own = self.where.encryption_config, self.node.settings.file_of(ENCRYPTION_FLAG) if self.node else None
        if own and not (proposed or named):
            self._tell_once(f"Found the EncryptionConfiguration {own}.")
        setup = NodeSetup.gather(proposed or named, self.node, self._daemon, key_source)
        if self.node and named and not proposed and not _same_content(named, own):
            problem = (
                f"{self.node.settings.source} gives the apiserver {own or 'no EncryptionConfiguration'}, not {named}"
            )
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
        """Gathers everything but the objects.

        With `wait_for_leases`, a Lease that looks dead is given time to show that it is not. An apiserver that shows
        its file's digest is also matched against the files in `also`.
        """
        problems = [KmsError(self._api_aside)] if self._api_aside else []
        live, apiservers, storage = list[Lease](), list[Apiserver](), Storage()
        with self._noting(problems):
            if not problems:
                live = self._watch.live(lambda: leases.from_api(self.kube), wait_for_leases=wait_for_leases)
        every = self._watch.latest if live else []
        if self.stores is not None:
            storage, live = self._storage(self.stores, current, live, wait_for_leases)
        with self._noting(problems):
            apiservers = [] if self._api_aside else self._apiservers(live, current, [*filter(None, [proposed]), *also])
        if self.stores is not None and storage.leases and not storage.named_by_node:
            storage = replace(storage, absent=self._absent(self.stores))
        host, node_names, unlisted = socket.gethostname(), list[str](), list[KmsError]()
        with self._noting(unlisted):
            node_names = [] if problems else list(control_plane_nodes(self.kube))
        stopped = self.node is not None and self.node.process is None and all(lease.host != host for lease in live)
        return Facts(
            (proposed or current).here,
            apiservers or [Apiserver(lease.host) for lease in live],
            api_problem=problems[0].cause if problems else "",
            api_remedy=problems[0].fix if problems and isinstance(problems[0], Unauthorized) else "",
            api_down=bool(problems) and isinstance(problems[0], Unreachable),
            storage=storage,
            down=down_nodes(live, every or self._etcd_watch.latest, node_names, host if self.node else ""),
            down_problem=unlisted[0].cause if unlisted else "",
            host=host,
            stopped_here=stopped,
        )

    def count(self, facts: Facts) -> Facts:
        """Adds the objects and what protects them, without decrypting any."""
        return replace(facts, groups=take_inventory(self.etcds, Selection((EVERYTHING,)), Opener(), lambda _: ()))

    def scan(self, facts: Facts, setup: NodeSetup, selection: Selection | None, opener: Opener) -> Facts:
        """Adds the objects, and what a restart or an upgrade would run. Look first, since later writes follow that."""
        groups = take_inventory(self.etcds, selection, opener, setup.providers_of)
        facts = replace(facts, groups=groups, storage=replace(facts.storage, clusters=self._clusters()))
        if isinstance(setup.key_source, DaemonClient) and isinstance(setup.report, Report):
            facts = replace(facts, restart=_try_restart(setup.key_source, self._may_log_in))
        if self.node and not facts.api_problem:
            self._note_cluster_api()
            facts = replace(facts, upgrade=list(upgrade_problems(self.node.settings, self.kube, self._daemon)))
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
        if (local := facts.local) is None:
            return

        observation = next(each for each in self.observations if each.started == local.started)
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

    def _absent(self, stores: Stores) -> list[str] | None:
        """--etcd-servers-overrides can send any built-in resource to another etcd, and only the node's flags say so."""
        counted = frozenset[str]().union(*(observation.stores for observation in self.observations))
        absent = [
            str(resource)
            for resource in layout.BUILT_IN
            if str(resource) in counted | _ALWAYS_STORED
            and not any(next(etcd.scan(etcd.prefix + layout.folder_of(resource)), None) for etcd in stores.etcds)
        ]
        return absent if absent or counted else None

    def _clusters(self) -> list[EtcdCluster]:
        return [EtcdCluster(etcd.endpoint, f"{etcd.cluster_id:x}", etcd.revision) for etcd in self.etcds]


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
