"""`kmsplugin check`."""

import contextlib
import socket
from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from kmsplugin import __version__
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.checks import verdicts
from kmsplugin.tool.checks.facts import Apiserver, EtcdCluster, Facts
from kmsplugin.tool.checks.metrics import write_metrics
from kmsplugin.tool.checks.risks import risks_of
from kmsplugin.tool.checks.rows import Row, rows_of
from kmsplugin.tool.checks.summary import ActiveKey, ClusterIdentity
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.checks.verdicts import causes, encryption, visibility
from kmsplugin.tool.checks.verdicts.encryption import ALL_ENCRYPTED
from kmsplugin.tool.client import DaemonClient, KeySource
from kmsplugin.tool.commands.cluster_options import with_cluster
from kmsplugin.tool.commands.options import command, file_option, json_option, path_option, refuse_flags
from kmsplugin.tool.commands.reports import print_rows
from kmsplugin.tool.finding import Finding, all_proven, print_findings, tally
from kmsplugin.tool.keys.in_process import opened_keys
from kmsplugin.tool.output import print_json, say


@dataclass(frozen=True)
class ApiserverEvidence:
    name: str
    address: str | None
    version: str | None
    this_node: bool
    key_ids: dict[str, str]  # By provider. A digest stands for an id that this node does not know.
    writers: dict[str, str] | None  # The provider that writes each resource of its file.
    known_by: str

    @classmethod
    def of(cls, facts: Facts, server: Apiserver) -> "ApiserverEvidence":
        loaded = server.rules
        return cls(
            server.name,
            server.address,
            visibility.version_of(server) or None,
            server.local,
            {provider: facts.key_ids.get(digest, digest) for provider, digest in server.key_digests.items()},
            None if loaded is None else {name: providers[0].name for name, providers in loaded.by_name.items()},
            server.rules_source,
        )


@dataclass(frozen=True)
class Evidence:
    ok: bool
    time: datetime
    version: str
    host: str
    cluster: ClusterIdentity
    change: bool  # Whether it is about a proposed change.
    key_id: str | None
    key: ActiveKey | None
    etcd: list[EtcdCluster]
    apiservers: list[ApiserverEvidence]
    key_ids: dict[str, int]
    resources: list[Row]
    findings: list[Finding]
    unmatched: list[str]  # Names in this node's file that the apiserver does not serve.


@command("kmsplugin check --next-encryption-config new.yaml")
@file_option("--next-encryption-config", help="Check whether this node's apiserver can safely load this file now.")
@file_option("--next-config", help="Check whether this node's daemon can safely load this config now.")
@path_option(
    "--metrics-file", help="Also write the verdict and the counts here, for node_exporter's textfile collector."
)
@json_option
@with_cluster()
@with_config
def check(
    source: ConfigSource,
    where: ClusterFlags,
    next_encryption_config: Path | None,
    next_config: Path | None,
    metrics_file: Path | None,
    as_json: bool,
) -> int:
    """Prove that the whole cluster is encrypted and readable, or that a change is safe.

    It decrypts every object in etcd, checks that every apiserver can read what the others write, and checks that
    everything which should be encrypted is under the active key. For a proposed change, the last check is left out.

    Exits with 0 only if all of that is proven.
    """
    if next_config:
        refuse_flags("--next-config names the keys", keyring=source.keyring)
    if next_config or next_encryption_config:
        refuse_flags("the metrics are about the cluster as it is", metrics_file=metrics_file)
    result = None
    try:
        # A run that writes metrics is a timer's, which must not spend a secret id's uses.
        result = _check(source, where, next_encryption_config, next_config, may_log_in=metrics_file is None)
    finally:
        # A check that could not run must not leave an earlier pass in the file.
        if metrics_file:
            write_metrics(metrics_file, result.resources if result else None, ok=bool(result and result.ok))
    if as_json:
        print_json(result, ok=result.ok)
    else:
        _print(result)
    return 0 if result.ok else 1


def _check(
    source: ConfigSource,
    where: ClusterFlags,
    next_encryption_config: Path | None,
    next_config: Path | None,
    *,
    may_log_in: bool,
) -> Evidence:
    config = ConfigSource(next_config).load() if next_config else source.load() if source.keyring else None
    address = source.address()
    if config is not None and source.socket is None and not config.address.is_at(address):
        raise KmsError(f"{next_config} moves the socket from {address}, where the apiserver looks, to {config.address}")
    with opened_keys(config) if config else contextlib.nullcontext() as next_keys:
        return _gather(
            Survey(where, address, any_process=True, may_log_in=may_log_in),
            DaemonClient(address),
            next_encryption_config,
            next_keys,
            change=bool(next_config or next_encryption_config),
        )


def _gather(
    survey: Survey, daemon: KeySource, next_file: Path | None, next_keys: KeySource | None, *, change: bool
) -> Evidence:
    """Without `change`, the cluster as it is must pass with `next_keys` in place of the daemon's."""
    time = datetime.now(UTC).replace(microsecond=0)
    survey.require_etcd()
    current = survey.setup(daemon)
    proposed = survey.setup(next_keys or daemon, next_file) if next_file or next_keys else None
    judged = proposed or current
    facts = survey.scan(survey.look(current, proposed), judged, ALL_ENCRYPTED.scope, judged.opener())
    findings = verdicts.check_change(facts) if change else causes.explained(facts, verdicts.check(facts))
    if isinstance(current.report, Report):
        # The trial of a restart has just looked the secret id up, so the daemon is asked once more.
        findings += risks_of(daemon.refresh())
    ok, keys = all_proven(findings), current.here.keys
    survey.record(facts, keys.on_the_way_to(facts.here.keys) if ok and change else keys)
    rows = rows_of(facts, lambda resource: ALL_ENCRYPTED.covers(facts, resource), None)
    if change:
        # What is under an old key does not speak against a change, unless it would not open.
        rows = [
            replace(row, offending=row.unopenable, offenders=row.offenders if row.unopenable else []) for row in rows
        ]
    return Evidence(
        ok=ok,
        time=time,
        version=__version__,
        host=socket.gethostname(),
        cluster=ClusterIdentity.of(survey, facts),
        change=change,
        key_id=facts.here.keys.writes or None,
        key=ActiveKey.of(judged.report, facts, time) if isinstance(judged.report, Report) else None,
        etcd=list(facts.storage.clusters),
        apiservers=[ApiserverEvidence.of(facts, server) for server in facts.apiservers],
        key_ids=dict(sum((Counter(row.key_ids) for row in rows), Counter[str]())),
        resources=rows,
        findings=findings,
        unmatched=list(map(str, encryption.unmatched(facts))),
    )


def _print(result: Evidence) -> None:
    say(f"Active key: {result.key_id or 'none'}")
    for etcd in result.etcd:
        say(f"etcd: {etcd.endpoint}, cluster {etcd.cluster_id}, revision {etcd.revision}")
    for server in result.apiservers:
        about = filter(None, (server.name, server.version, server.address, "this node" if server.this_node else ""))
        say(f"Apiserver: {', '.join(about)}")
    print_rows(result.resources)
    print_findings(result.findings)
    for name in result.unmatched:
        say(f"Note: the EncryptionConfiguration names {name}, which matches nothing that the apiserver serves.")
    if result.ok:
        say("OK: this node can safely make the change now." if result.change else "OK: all is proven.")
    else:
        caution = " Do not make this change yet." if result.change else ""
        say(f"{tally(result.findings)}.{caution} See the fixes above.")
