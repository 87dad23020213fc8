"""Combines Leases, metrics, records and this node's own files into one entry for each live apiserver."""

import contextlib
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kmsplugin.tool.checks.facts import Apiserver, DaemonKeys
from kmsplugin.tool.encryption.rules import NO_ENCRYPTION, EncryptionFile, Rules
from kmsplugin.tool.etcd.values import Provider
from kmsplugin.tool.kube.apiservers import Observation
from kmsplugin.tool.kube.digest import digest
from kmsplugin.tool.kube.leases import Lease
from kmsplugin.tool.kube.records import NodeRecord, StoredKeys, StoredProvider, StoredRules
from kmsplugin.tool.node.find import Node
from kmsplugin.tool.node.processes import exact_start, same_start
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG

_SHOWS_FILE = (1, 34)
# An apiserver looks for a changed file every minute, and notes a reload only after it has tried the new providers.
_RELOAD_PERIOD, _RELOAD_LENGTH = 60.0, 15.0
# No apiserver reads its file sooner than this after it starts. Start times are rounded to 10 ms.
_START_LENGTH = 0.05
# How long another node's record of its keys counts. A keyring or a config can change with no sign that we could see.
_KEYS_TRUSTED_SECONDS = 15 * 60


@dataclass(frozen=True)
class LocalKnowledge:
    """This node's own files and the other nodes' records, from which it works out what each apiserver runs."""

    node: Node | None
    file: EncryptionFile | None  # The one in use on this node.
    other_files: Sequence[EncryptionFile]
    keys: DaemonKeys
    records: Sequence[NodeRecord]

    def apiservers(self, leases: Sequence[Lease], observations: Sequence[Observation]) -> list[Apiserver]:
        hosts = {digest(lease.name): lease.host for lease in leases}
        names = [self._name(observation, hosts) for observation in observations]
        left = sorted(set(hosts.values()) - set(names))
        anonymous = [
            at for at, observation in enumerate(observations) if names[at] is None and observation.identity is None
        ]
        if len(anonymous) == len(left) == 1:
            names[anonymous.pop()] = left.pop()
        found = [self._apiserver(name or each.address, each) for name, each in zip(names, observations, strict=True)]
        # An observation with no name stands for one of the Leases that are left, but there is no telling which.
        unseen = [" or ".join(left)] * (len(left) - len(anonymous)) if anonymous else left
        return sorted([*found, *map(Apiserver, unseen)], key=lambda server: server.name)

    def _name(self, observation: Observation, hosts: dict[str, str]) -> str | None:
        if observation.identity:
            return hosts.get(observation.identity)
        guesses = [record.host for record in self.records if is_about(record, observation)]
        guesses += [socket.gethostname()] if self._is_process(observation) else []
        return next((host for host in guesses if host in hosts.values()), None)

    def _is_process(self, observation: Observation) -> bool:
        process = self.node.process if self.node else None
        return process is not None and same_start(process.started, observation.started)

    def _apiserver(self, name: str, observation: Observation) -> Apiserver:
        local = self._is_process(observation) if self.node and self.node.process else name == socket.gethostname()
        # One run can have two records: one under its address, from before it had a Lease, and one under its host name.
        about = (record for record in self.records if is_about(record, observation))
        record = max(about, key=lambda record: record.time, default=None)
        rules, source = self._rules(observation, local, record)
        return Apiserver(
            name,
            observation.address,
            observation.version,
            local,
            rules,
            source,
            shows_file=observation.version >= _SHOWS_FILE,
            key_digests=observation.key_digests,
            kms_problem=observation.kms_problem,
            kms_code=observation.kms_code,
            wrote=observation.wrote,
            keys=self.keys if local else recorded_keys(record, observation) if record else None,
            started=observation.started,
            ready=observation.ready,
        )

    def _rules(self, observation: Observation, local: bool, record: NodeRecord | None) -> tuple[Rules | None, str]:
        for file in filter(None, (self.file, *self.other_files)):
            if file.digest == observation.file_digest:
                return file.rules, f"it shows the digest of {file.path}"
        if observation.file_digest is None and not observation.transforms:
            running = self._running_flags() if local else None
            if (observation.version >= _SHOWS_FILE and not observation.metrics_disabled) or (
                running is not None and ENCRYPTION_FLAG not in running
            ):
                return NO_ENCRYPTION, "it has no EncryptionConfiguration"
        if local and observation.file_digest is None and (own := self._unchanged_file(observation)):
            return own.rules, f"{own.path} has not changed since it was loaded"
        if record and _same_file(record, observation) and (rules := recorded_rules(record)) is not None:
            return rules, f"`kmsplugin check` on {record.host} recorded them"
        return None, ""

    def _running_flags(self) -> dict[str, str] | None:
        process = self.node.process if self.node else None
        return dict(process.settings.flags) if process and process.program == "kube-apiserver" else None

    def _unchanged_file(self, observation: Observation) -> EncryptionFile | None:
        """The file of this node's apiserver, if it is older than the moment at which that last read one."""
        if self.file is None:
            return None
        file, sources = self.file, list[Path]()
        with contextlib.suppress(OSError):
            if self.node is not None:
                running = self._running_flags() is not None and self.node.process
                settings = running.settings if running else self.node.settings
                path, sources = settings.file_of(ENCRYPTION_FLAG), list(settings.files)
                # A file that is mounted on its own stays the old one when the node's is replaced.
                if path is None or not path.samefile(file.path):
                    return None
            started = exact_start(observation.started) + _START_LENGTH
            changed = max(file.path.lstat().st_ctime, file.path.stat().st_ctime)
            if any(source.stat().st_ctime > started for source in sources):
                return None
            if not observation.reloaded:
                return file if changed < started else None
            polled_since = observation.now > observation.reloaded + _RELOAD_PERIOD + _RELOAD_LENGTH
            return file if changed < observation.reloaded - (0 if polled_since else _RELOAD_LENGTH) else None
        return None


def record_of(host: str, observation: Observation, rules: Rules | None, keys: DaemonKeys) -> NodeRecord:
    return NodeRecord(
        host=host,
        identity=observation.identity,
        time=observation.now,
        started=observation.started,
        reloaded=observation.reloaded,
        key_digests=dict(observation.key_digests),
        rules=None
        if rules is None
        else StoredRules(
            {
                name: tuple(StoredProvider(each.name, each.fingerprint, each.endpoint) for each in providers)
                for name, providers in rules.by_name.items()
            }
        ),
        keys=StoredKeys(keys.writes, keys.holds, keys.upcoming, keys.migrating),
        file_digest=observation.file_digest,
    )


def is_about(record: NodeRecord, observation: Observation) -> bool:
    return (
        bool(record.started)
        and same_start(record.started, observation.started)
        and record.identity in (None, observation.identity)
    )


def _same_file(record: NodeRecord, observation: Observation) -> bool:
    """Whether the apiserver still has the file that it had when the record was written."""
    if record.file_digest and observation.file_digest:
        return record.file_digest == observation.file_digest
    return record.reloaded == observation.reloaded and (bool(observation.reloaded) or not observation.metrics_disabled)


def recorded_rules(record: NodeRecord) -> Rules | None:
    if record.rules is None:
        return None
    return Rules(
        {
            name: tuple(Provider(each.name, each.fingerprint, each.endpoint) for each in providers)
            for name, providers in record.rules.by_name.items()
        }
    )


def recorded_keys(record: NodeRecord, observation: Observation) -> DaemonKeys | None:
    if abs(observation.now - record.time) > _KEYS_TRUSTED_SECONDS:
        return None
    if record.key_digests == observation.key_digests:
        return DaemonKeys(record.keys.writes, record.keys.holds, record.keys.upcoming, migrating=record.keys.migrating)
    # Its apiserver has switched keys since, so what the record says about the present and the next key is out of date.
    return DaemonKeys(holds=record.keys.holds, migrating=record.keys.migrating)


def down_nodes(live: Sequence[Lease], leases: Sequence[Lease], node_names: Sequence[str], this_host: str) -> list[str]:
    """The other control-plane nodes with no live apiserver. A Lease outlives its apiserver by an hour; a Node stays."""

    def short(name: str) -> str:
        return name.lower().partition(".")[0]

    dead = {lease.host for lease in leases} - {lease.host for lease in live} - {this_host}
    known = {short(host) for host in (*(lease.host for lease in leases), this_host)}
    unmatched = [name for name in node_names if short(name) not in known]
    # Some clouds give Nodes other names than their hosts have. Then only the number of Nodes tells anything.
    named_alike = len(unmatched) < len(node_names)
    return sorted({*dead, *(unmatched if named_alike or (len(unmatched) > len(live) and not dead) else ())})
