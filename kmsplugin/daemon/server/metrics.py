"""Prometheus metrics. No label takes its value from a request."""

import time
from collections.abc import Iterator

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kmsplugin.daemon.core.report import Report

_BUCKETS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)
_STATES = ("ok", "degraded", "failed")
_FAILURES = ("UNAVAILABLE", "NOT_FOUND", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "INTERNAL")


class _Calls:
    """The number and the duration of one kind of call."""

    def __init__(self, name: str, text: str, labels: list[str], registry: CollectorRegistry) -> None:
        self.count = Counter(f"kmsplugin_{name}s", f"{text}.", labels, registry=registry)
        self._duration = Histogram(
            f"kmsplugin_{name}_duration_seconds", f"{text}, by duration.", labels, registry=registry, buckets=_BUCKETS
        )

    def add(self, seconds: float, *labels: str) -> None:
        self.count.labels(*labels).inc()
        self._duration.labels(*labels).observe(seconds)


class Metrics:
    """Counts the daemon's calls, and renders those counts together with its report."""

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ProcessCollector(namespace="kmsplugin", registry=registry)
        self._calls = _Calls("call", "KMS calls", ["method", "code"], registry)
        self._backend_calls = _Calls("backend_call", "Backend calls", ["backend", "operation", "outcome"], registry)
        # increase() misses the first failure of a series that is new, so these start at zero.
        for method in ("Encrypt", "Decrypt"):
            for code in _FAILURES:
                self._calls.count.labels(method, code)

    def on_call(self, method: str, code: str, seconds: float) -> None:
        self._calls.add(seconds, method, code)

    def on_backend_call(self, backend: str, operation: str, outcome: str, seconds: float) -> None:
        self._backend_calls.add(seconds, backend, operation, outcome)

    def render(self, report: Report) -> bytes:
        return generate_latest(self._registry) + generate_latest(_ReportCollector(report))


class _ReportCollector(Collector):
    def __init__(self, report: Report) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        return _state(self._report)


def _state(report: Report) -> Iterator[Metric]:
    backends, cache = report.backends, report.cache
    created = [key.created for key in backends[0].keys if key.active and key.created]
    yield _gauge("build_info", "The daemon's version.", ["version"], {(report.version,): 1})
    yield _gauge("state", "1 for the daemon's state.", ["state"], {(s,): s == report.state for s in _STATES})
    yield _gauge("warnings", "Warnings that `kmsplugin status` shows.", [], {(): len(report.warnings)})
    yield _gauge("restart_problem", "1 if the last trial of a restart failed.", [], {(): bool(report.restart_problem)})
    yield _gauge(
        "missing_key_ids",
        "Key ids that were asked for recently, and that no backend has.",
        [],
        {(): len(report.missing_key_ids)},
    )
    yield _gauge(
        "active_key_info",
        "The key id that encrypts new data.",
        ["key_id"],
        {(report.key_id,): 1} if report.key_id else {},
    )
    yield _gauge(
        "active_key_age_seconds",
        "Age of the KEK that encrypts new data.",
        [],
        {(): time.time() - created[0].timestamp()} if created else {},
    )
    yield _gauge(
        "backend_state",
        "1 for each backend's state.",
        ["backend", "state"],
        {(b.name, s): s == b.state for b in backends for s in _STATES},
    )
    yield _gauge(
        "grace_left_seconds",
        "Time until a failing backend's keys leave memory.",
        ["backend"],
        {(b.name,): b.grace_left_seconds for b in backends if b.grace_left_seconds is not None},
    )
    yield _gauge(
        "credential_expiry_timestamp_seconds",
        "When the backend's token expires unless it is renewed.",
        ["backend"],
        {(b.name,): b.credential_expires.timestamp() for b in backends if b.credential_expires},
    )
    yield _gauge(
        "credential_running_out",
        "1 if the backend's secret id is near its expiry or its last use, or past it.",
        ["backend"],
        {(b.name,): bool(b.credential_warning) for b in backends},
    )
    yield _gauge("cache_entries", "DEKs in the cache.", [], {(): cache.entries})
    yield _gauge("cache_size", "The most DEKs that the cache holds.", [], {(): cache.size})
    yield CounterMetricFamily(
        "kmsplugin_log_lines_dropped", "Log lines that could not be written.", report.log_lines_dropped
    )
    yield CounterMetricFamily("kmsplugin_cache_hits", "Decrypts answered from the cache.", cache.hits)
    yield CounterMetricFamily("kmsplugin_cache_misses", "Decrypts that missed the cache.", cache.misses)


def _gauge(name: str, text: str, labels: list[str], values: dict[tuple[str, ...], float]) -> Metric:
    family = GaugeMetricFamily(f"kmsplugin_{name}", text, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, float(value))
    return family
