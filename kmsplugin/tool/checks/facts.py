"""What a survey finds out about a cluster. It is plain data with no secret in it, and None means "not seen"."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.core.report import BackendReport, Report, RestartReport
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.encryption.rules import Rules
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube.digest import digest
from kmsplugin.tool.kube.served import Served

if TYPE_CHECKING:  # These bring the API's client, which a command that reads a backup would load for nothing.
    from kmsplugin.tool.kube.apiservers import Observation
    from kmsplugin.tool.kube.records import NodeRecord


@dataclass(frozen=True)
class DaemonKeys:
    """What one node's daemon can do."""

    writes: str = ""  # A key id.
    holds: frozenset[str] = frozenset()  # The KEK ids of its backends that work.
    # Key ids that it is about to write with: a staged key, or that of a config which has been cleared for it.
    upcoming: frozenset[str] = frozenset()
    # The KEK ids of each backend that all nodes see alike: a node that holds one of them holds them all.
    shared: tuple[frozenset[str], ...] = ()
    problem: str = ""  # Why it cannot be relied on to write.
    failing_readers: tuple[str, ...] = ()
    active_seconds: float = field(default=0, compare=False)  # How long it has been writing with `writes`.
    migrating: bool = False
    lent: frozenset[str] = frozenset()  # KEK ids that it has only until a restart. They are not in `holds`.
    keyring: str = field(default="", compare=False)  # The file of its first local backend.
    code: Code = Code.NONE  # Of the problem.

    @classmethod
    def of(cls, report: Report) -> "DaemonKeys":
        working = [backend for backend in report.backends if backend.state == "ok"]
        active = keyid.parse(report.key_id)
        staged = [key.id for key in report.backends[0].keys if active and key.version > active.version]
        writer, *readers = report.backends
        problem, code = _problem_of(writer), writer.code
        if not problem and report.reload_problem:
            problem, code = report.reload_problem, Code.RELOAD_REFUSED
        return cls(
            writes=report.key_id,
            holds=frozenset(key.id for backend in working if not backend.lent for key in backend.keys),
            upcoming=frozenset(report.key_id.replace(active.kek, kek) for kek in staged) if active else frozenset(),
            shared=tuple(frozenset(key.id for key in backend.keys) for backend in working if backend.shared),
            problem=problem,
            failing_readers=tuple(filter(None, map(_problem_of, readers))),
            active_seconds=report.key_active_seconds,
            migrating=report.migrating,
            lent=frozenset(key.id for backend in working if backend.lent for key in backend.keys),
            keyring=next((backend.keyring for backend in report.backends if backend.keyring), ""),
            code=code,
        )

    @classmethod
    def after(cls, restart: RestartReport) -> "DaemonKeys":
        return cls(restart.key_id, frozenset(key.id for backend in restart.backends for key in backend.keys))

    def on_the_way_to(self, later: "DaemonKeys") -> "DaemonKeys":
        """What other nodes can count on, whether or not this daemon has been changed to `later` by then."""
        upcoming = (self.upcoming | later.upcoming | {later.writes}) - {self.writes, ""}
        return replace(self, holds=self.holds & later.holds, upcoming=upcoming)

    def opens(self, key_id: str) -> bool:
        parsed = keyid.parse(key_id)
        return parsed is not None and not self.holds.isdisjoint((parsed.kek, f"recovery:{parsed.recovery}"))


def _problem_of(backend: BackendReport) -> str:
    if backend.state == "ok":
        return ""
    return f"{backend.name} {'has failed' if backend.state == 'failed' else 'is degraded'}: {backend.cause}"


@dataclass(frozen=True)
class Apiserver:
    """One live apiserver. For one that is known only by its Lease, `address` is None and so is all the rest."""

    name: str
    address: str | None = None
    version: tuple[int, int] | None = None
    local: bool = False  # Whether it is this node's.
    rules: Rules | None = None  # Those that it has loaded.
    rules_source: str = ""  # How they are known.
    shows_file: bool = False  # Whether it shows the digest of the file that it has loaded.
    # For each KMS v2 provider whose plugin answers it, the digest of the key id that it writes with.
    key_digests: Mapping[str, str] = field(default_factory=dict)
    kms_problem: str = ""  # Its own words for why a KMS provider is unhealthy.
    wrote: frozenset[str] = frozenset()  # Such as `aescbc:v1`: what it has written with since it loaded its file.
    keys: DaemonKeys | None = None  # Its daemon's.
    started: float | None = None
    ready: bool = False
    kms_code: Code = Code.NONE


@dataclass(frozen=True)
class EtcdCluster:
    endpoint: str
    cluster_id: str
    revision: int


@dataclass(frozen=True)
class Storage:
    """The etcds that were read, and the signs of whether they are all of the cluster's and no others."""

    clusters: Sequence[EtcdCluster] = ()
    unread: Sequence[str] = ()  # Why each other etcd that was named could not be read.
    named_by_node: bool = False  # This node's apiserver is set up with them.
    foreign: str = ""  # The sign that they are another cluster's, or a copy.
    leases: int = 0  # Apiservers' Leases in them, live or not.
    live_leases: int = 0
    # Resources of which the cluster has objects, and they have none. None if no apiserver has counted them all.
    absent: Sequence[str] | None = ()
    prefix: str = "/registry/"


@dataclass(frozen=True)
class ThisNode:
    """This node's EncryptionConfiguration and keys: the ones that it has now, or proposed ones."""

    file: str = ""
    rules: Rules | None = None
    problem: str = ""  # Why the rules are not known.
    has_apiserver: bool = False  # Whether an apiserver's settings were found on this machine.
    refused: bool = False  # The problem is one that would stop the apiserver.
    keys: DaemonKeys = DaemonKeys()
    # For each other KMS v2 plugin in the rules, its key id, or why it gave none.
    plugin_key_ids: Mapping[str, str] = field(default_factory=dict)
    plugin_problems: Mapping[str, str] = field(default_factory=dict)
    mount_problems: Sequence[Finding] = ()
    # What would make a restarted apiserver or a rebooted node run something else than this.
    start_problems: Sequence[Finding] = ()
    # The one of those by which a later drop-in of k3s or RKE2 takes our flags away.
    overridden: Finding | None = None


@dataclass(frozen=True)
class Facts:
    here: ThisNode
    apiservers: Sequence[Apiserver] = ()
    api_problem: str = ""  # Why the apiservers could not be asked.
    storage: Storage = Storage()
    groups: Sequence[ObjectGroup] = ()  # Decrypted with the providers and keys of `here`.
    down: Sequence[str] = ()  # The other control-plane nodes that have no live apiserver.
    down_problem: str = ""  # Why that list may be incomplete.
    host: str = ""  # This machine's name.
    stopped_here: bool = False  # This node is set up with an apiserver, which is not live.
    api_down: bool = False  # The API's problem is that it gave no answer, and not that it refused us.
    api_remedy: str = ""  # The fix, if the API's problem is that it does not accept the kubeconfig's user.
    observations: Sequence["Observation"] = ()  # What the apiservers showed, from which `apiservers` was worked out.
    records: Sequence["NodeRecord"] = ()
    unreachable: Sequence[str] = ()  # Why each apiserver's address that the user named gave no answer.
    read_problem: str = ""  # Why this node's apiserver cannot list its data, if that was tried.
    # The rest is gathered along with the objects.
    restart: RestartReport | None = None  # None if the keys are not a running daemon's.
    upgrade: Sequence[Finding] = ()  # What is wrong with the manifest that the installer would make next.
    namespaces: frozenset[str] | None = None
    served: Sequence[Served] | None = None

    @property
    def local(self) -> Apiserver | None:
        """This node's apiserver, if it is live."""
        return next((server for server in self.apiservers if server.local), None)

    @property
    def nodes(self) -> int:
        """How many control-plane nodes there are, whether live or not."""
        return len(self.apiservers) + len(self.down) + self.stopped_here

    @cached_property
    def key_ids(self) -> dict[str, str]:
        """The key id behind each digest that an apiserver may show, as far as this node can tell."""
        daemons = [self.here.keys, *(server.keys for server in self.apiservers if server.keys)]
        ids = {group.protection.key_id for group in self.groups}
        ids |= {key_id for keys in daemons for key_id in (keys.writes, *keys.upcoming, *keys.holds)}
        parsed = list(filter(None, map(keyid.parse, ids)))
        ids |= {
            keyid.key_id(kek, hierarchy=hierarchy, recovery=recovery)
            for kek in {each.kek for each in parsed}
            for hierarchy in (False, True)
            for recovery in {None, *(each.recovery for each in parsed)}
        }
        return {digest(key_id): key_id for key_id in ids if key_id}
