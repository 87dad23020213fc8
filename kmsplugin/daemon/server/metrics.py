"""Prometheus metrics. No label takes its value from a request."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kmsplugin.daemon.core.report import Report

_BUCKETS = (0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0)
_STATES = ("ok", "degraded", "failed")
_FAILURES = ("UNAVAILABLE", "NOT_FOUND", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "INTERNAL")


class _Timings:
    """Only the event loop adds to it, so it does without the locks of the library's own Histogram."""

    def __init__(self) -> None:
        self.counts = [0] * (len(_BUCKETS) + 1)
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(_BUCKETS, seconds)] += 1
        self.seconds += seconds


class Metrics:
    def __init__(self) -> None:
        self._process = ProcessCollector(namespace="kmsplugin", registry=None)
        self._backend_calls: dict[tuple[str, ...], _Timings] = defaultdict(_Timings)
        # increase() misses the first failure of a series that is new, so these start at zero.
        self._calls: dict[tuple[str, ...], _Timings] = defaultdict(
            _Timings, {(method, code): _Timings() for method in ("Encrypt", "Decrypt") for code in _FAILURES}
        )

    def on_call(self, method: str, code: str, seconds: float) -> None:
        self._calls[method, code].add(seconds)

    def on_backend_call(self, backend: str, operation: str, outcome: str, seconds: float) -> None:
        self._backend_calls[backend, operation, outcome].add(seconds)

    def render(self, report: Report) -> bytes:
        families = [
            *self._process.collect(),
            *_timed("call", "KMS calls", ["method", "code"], self._calls.copy()),
            *_timed("backend_call", "Backend calls", ["backend", "operation", "outcome"], self._backend_calls.copy()),
            *_state(report),
        ]
        return generate_latest(_Snapshot(families))


class _Snapshot(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _timed(name: str, text: str, labels: list[str], series: dict[tuple[str, ...], _Timings]) -> Iterator[Metric]:
    counter = CounterMetricFamily(f"kmsplugin_{name}s", f"{text}.", labels=labels)
    histogram = HistogramMetricFamily(f"kmsplugin_{name}_duration_seconds", f"{text}, by duration.", labels=labels)
    for values, timings in series.items():
        counts = list(accumulate(timings.counts.copy()))
        counter.add_metric(values, counts[-1])
        if counts[-1]:
            histogram.add_metric(values, list(zip([*map(str, _BUCKETS), "+Inf"], counts, strict=True)), timings.seconds)
    yield from (counter, histogram)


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
