"""`kmsplugin status`."""

from collections.abc import Iterator

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.core.report import BackendReport, Notice, Report
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.client import daemon_of, version_mismatch
from kmsplugin.tool.commands.options import command, json_option
from kmsplugin.tool.output import print_json, say
from kmsplugin.tool.wording import counted, format_duration, format_time


@command("kmsplugin status --json")
@click.option("--live", is_flag=True, help="Exit with 0 whenever the daemon answers. This is for a liveness probe.")
@json_option
@with_config
def status(source: ConfigSource, live: bool, as_json: bool) -> int:
    """Show the daemon's state, its active key and its backends.

    The state is ok, degraded or failed. Exits with 1 if the daemon has failed or does not answer.
    """
    report = daemon_of(source).report()
    if mismatch := version_mismatch(report):
        report = report.with_notices([Notice(mismatch)])
    ok = live or report.state != "failed"
    if as_json:
        print_json(report, ok=ok)
    else:
        for label, text in _lines(report):
            say(f"{label:<10}{text}")
    return 0 if ok else 1


def _lines(report: Report) -> Iterator[tuple[str, str]]:
    if caution := _caution(report):
        yield "caution", caution
    yield "state", report.state
    yield "key id", report.key_id or "none"
    for backend in report.backends:
        yield "backend", _about(backend)
        if backend.cause:
            yield "  cause", backend.cause
        if backend.grace_left_seconds:
            yield "  grace", f"its cached DEKs are served for another {format_duration(backend.grace_left_seconds)}"
        if backend.credential_expires:
            yield "  token", f"expires at {format_time(backend.credential_expires)} unless it is renewed"
    cache = report.cache
    yield "cache", f"{cache.entries} of {cache.size} DEKs, {cache.hits} hits, {cache.misses} misses"
    yield from (("warning", warning) for warning in report.warnings)


def _caution(report: Report) -> str:
    """What a restart would cost now. An operator must read this before anything else."""
    if any(backend.only_in_memory for backend in report.backends):
        return "do not restart the daemon: it still serves these keys, and may hold the last copy"
    if not any(backend.writes and backend.grace_left_seconds for backend in report.backends):
        return ""
    what = "the daemon" if report.key_hierarchy else "the apiserver or the daemon"
    return f"restarting {what} now takes this node down, until the backend is back"


def _about(backend: BackendReport) -> str:
    keys = counted(len(backend.keys), "key")
    if backend.state == "ok":
        return f"{backend.name} is ok, has {keys}, and {'encrypts new data' if backend.writes else 'only decrypts'}"
    state = "has failed" if backend.state == "failed" else "is degraded"
    role = "the backend for new data" if backend.writes else "a backend for old data only"
    return f"{backend.name}, {role}, {state}" + (f"; it last listed {keys}" if backend.keys else "")
