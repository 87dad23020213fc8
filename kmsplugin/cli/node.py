"""Commands about this node's daemon: serve, status and doctor."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import click

from kmsplugin.cli import options
from kmsplugin.cli.options import FILE, example, json_flag, with_source
from kmsplugin.cli.output import moment, print_json, say
from kmsplugin.config.load import Source
from kmsplugin.config.schema import LocalConfig
from kmsplugin.config.values import spoken
from kmsplugin.core.errors import ConfigError
from kmsplugin.core.report import Report


@click.command(epilog=example("kmsplugin serve --config /etc/kmsplugin/config.toml"))
@click.option("--init", is_flag=True, help="Make the local keyring if it is missing. For a new cluster only.")
@with_source
def serve(source: Source, init: bool) -> None:
    """Run the daemon. SIGHUP reloads the config, and SIGTERM stops it."""
    import asyncio

    from kmsplugin.backends import BackendPool
    from kmsplugin.server import logs
    from kmsplugin.server.daemon import Daemon

    logs.configure()
    # A file that goes missing must fail a reload, rather than bring the defaults in.
    source = replace(source, file=source.path)
    config = source.load()
    if init:
        from kmsplugin.backends.local.admin import LocalAdmin

        writer = config.backend[0]
        if not isinstance(writer, LocalConfig):
            raise ConfigError("--init makes only a local keyring; for this backend, run `kmsplugin key init`")
        if kek := LocalAdmin(writer).init_if_missing():
            logs.log.warning(f"made {writer.keyring}; back it up", extra={"event": "init", "key_id": kek.id})
    asyncio.run(Daemon(config, source.load, BackendPool()).run())


@click.command(epilog=example("kmsplugin status --json"))
@click.option("--live", is_flag=True, help="Exit 0 whenever the daemon answers, for a liveness probe.")
@json_flag
@with_source
def status(source: Source, live: bool, as_json: bool) -> int:
    """Show the daemon's state: ok, degraded or failed.

    Exits 1 if it has failed or does not answer.
    """
    from kmsplugin.client import Daemon

    report = Daemon(source.address()).report()
    ok = live or report.state != "failed"
    if as_json:
        print_json(report, ok=ok)
    else:
        _print_report(report)
    return 0 if ok else 1


def _print_report(report: Report) -> None:
    lines = [("state", report.state), ("key id", report.key_id or "none")]
    for backend in report.backends:
        text = f"{backend.name} {'writes' if backend.writes else 'reads'}, {len(backend.keys)} key(s), {backend.state}"
        lines.append(("backend", text))
        if backend.cause:
            lines.append(("  cause", backend.cause))
        if backend.grace_left_seconds:
            lines.append(("  grace", f"{spoken(backend.grace_left_seconds)} left, then it fails closed"))
        if backend.credential_expires:
            lines.append(("  token", f"expires {moment(backend.credential_expires)} unless renewed"))
    cache = report.cache
    lines.append(("cache", f"{cache.entries} of {cache.size} DEKs, {cache.hits} hits, {cache.misses} misses"))
    lines += [("warning", warning) for warning in report.warnings]
    for label, text in lines:
        say(f"{label:<9}{text}")


@click.command(epilog=example("kmsplugin doctor --encryption-config /etc/kubernetes/enc/encryption.yaml"))
@click.option("--encryption-config", type=FILE, metavar="FILE", help="The apiserver's file, if it is not found.")
@options.manifest
@json_flag
@with_source
def doctor(source: Source, encryption_config: Path | None, manifest: Path | None, as_json: bool) -> int:
    """Check the config, files, backends, socket and apiserver, and say how to mend each finding.

    Changes nothing. Warnings exit 0, and failures exit 1.
    """
    from kmsplugin.doctor import examine

    findings = []
    for finding in examine(source, encryption_config, manifest):
        findings.append(finding)
        if not as_json:
            say(f"{finding.level:<9}{finding.check}: {finding.message}")
            if finding.mend:
                say(f"{'':<9}to mend: {finding.mend}")
    levels = Counter(finding.level for finding in findings)
    if as_json:
        print_json({"findings": findings}, ok=not levels["failure"])
    else:
        say(f"{levels['failure']} failure(s), {levels['warning']} warning(s)")
    return 1 if levels["failure"] else 0
