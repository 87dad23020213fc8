"""`check`: asks the judge about the whole cluster, as it is or as it would be after a change on this node."""

import socket
from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from kmsplugin import __version__
from kmsplugin.client import Keyholder
from kmsplugin.cluster import judge
from kmsplugin.cluster.facts import Apiserver, EtcdCluster, Facts
from kmsplugin.cluster.jobs.rows import Row, rows_of
from kmsplugin.cluster.judge import sight
from kmsplugin.cluster.judge.encryption import ALL_ENCRYPTED
from kmsplugin.cluster.judge.findings import Finding, all_proven
from kmsplugin.cluster.survey import Survey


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
        rules = server.rules
        return cls(
            server.name,
            server.address,
            sight.spelt(server) or None,
            server.local,
            {provider: facts.key_ids.get(digest, digest) for provider, digest in server.key_digests.items()},
            None if rules is None else {name: providers[0].name for name, providers in rules.by_name.items()},
            server.rules_source,
        )


@dataclass(frozen=True)
class Evidence:
    ok: bool
    time: datetime
    version: str
    host: str
    change: bool  # Whether it is about a proposed change.
    key_id: str | None
    etcd: list[EtcdCluster]
    apiservers: list[ApiserverEvidence]
    key_ids: dict[str, int]
    resources: list[Row]
    findings: list[Finding]


def check(survey: Survey, daemon: Keyholder, next_file: Path | None, next_keys: Keyholder | None) -> Evidence:
    time = datetime.now(UTC).replace(microsecond=0)
    survey.open_etcds()
    current = survey.setup(daemon)
    proposed = survey.setup(next_keys or daemon, next_file) if next_file or next_keys else None
    judged = proposed or current
    facts = survey.scan(survey.look(current, proposed), judged, ALL_ENCRYPTED.scope, judged.opener())
    findings = judge.check_change(facts) if proposed else judge.check(facts)
    ok, keys = all_proven(findings), current.plan.keys
    if not facts.storage.foreign:
        survey.record(facts, keys.on_the_way_to(facts.plan.keys) if ok else keys)
    rows = rows_of(facts, lambda resource: ALL_ENCRYPTED.covers(facts, resource), None)
    if proposed:
        # What is under an old key does not speak against a change, unless it would not open.
        rows = [
            replace(row, offending=row.unopenable, offenders=row.offenders if row.unopenable else []) for row in rows
        ]
    return Evidence(
        ok,
        time,
        __version__,
        socket.gethostname(),
        proposed is not None,
        facts.plan.keys.writes or None,
        list(facts.storage.clusters),
        [ApiserverEvidence.of(facts, server) for server in facts.apiservers],
        dict(sum((Counter(row.key_ids) for row in rows), Counter[str]())),
        rows,
        findings,
    )
