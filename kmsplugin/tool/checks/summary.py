"""What `check --json` tells an auditor: which cluster this is, and what protects it."""

import contextlib
from dataclasses import dataclass
from datetime import datetime

from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.etcd.values import IDENTITY
from kmsplugin.tool.kube.discovery import cluster_uid


@dataclass(frozen=True)
class ClusterIdentity:
    uid: str | None  # That of the namespace kube-system.
    name: str | None  # In the kubeconfig.

    @classmethod
    def of(cls, survey: Survey, facts: Facts) -> "ClusterIdentity":
        uid = name = None
        with contextlib.suppress(KmsError):
            if not facts.api_problem:
                name = survey.kube.cluster_name
                uid = cluster_uid(survey.kube.impatient())
        return cls(uid, name)


@dataclass(frozen=True)
class Algorithms:
    objects: str
    intermediate_key: str | None  # With the key hierarchy, that key wraps the DEKs, and the backend's key wraps it.
    backend: str | None
    recovery: str | None


@dataclass(frozen=True)
class ActiveKey:
    backend: str
    created: datetime | None
    age_seconds: int | None
    algorithms: Algorithms
    recovery_key: str | None  # Its fingerprint.
    recovery_covers_all: bool  # Whether every encrypted object in etcd is sealed to that one key.

    @classmethod
    def of(cls, report: Report, facts: Facts, now: datetime) -> "ActiveKey | None":
        key = next((each for each in report.backends[0].keys if each.active), None)
        parsed = keyid.parse(report.key_id)
        if key is None or parsed is None:
            return None
        encrypted = [group.protection for group in facts.groups if group.protection.provider != IDENTITY.name]
        covered = [parsed.recovery is not None and each.sealed_to == parsed.recovery for each in encrypted]
        return cls(
            backend=parsed.backend,
            created=key.created,
            age_seconds=int((now - key.created).total_seconds()) if key.created else None,
            algorithms=Algorithms(
                objects="AES-256-GCM",
                intermediate_key="AES-256-GCM" if report.key_hierarchy else None,
                backend=key.algorithm or None,
                recovery="HPKE (X25519, HKDF-SHA256, AES-256-GCM)" if parsed.recovery else None,
            ),
            recovery_key=parsed.recovery,
            recovery_covers_all=bool(covered) and all(covered) and not facts.storage.unread,
        )
