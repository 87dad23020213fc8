"""For `doctor`: the daemon, and the settings of this node's apiserver."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.config.schema import Config
from kmsplugin.daemon.core.report import Report, RestartReport
from kmsplugin.daemon.errors import KmsError, quoted
from kmsplugin.tool.checks.backend_fixes import fix_for
from kmsplugin.tool.checks.facts import DaemonKeys, Facts, ThisNode
from kmsplugin.tool.checks.risks import credentials_running_out
from kmsplugin.tool.checks.verdicts import next_event
from kmsplugin.tool.checks.verdicts import node as node_verdicts
from kmsplugin.tool.checks.verdicts.objects import RESTORE_KEY
from kmsplugin.tool.client import NotConnected, version_mismatch
from kmsplugin.tool.etcd.resources import SECRETS
from kmsplugin.tool.etcd.values import IDENTITY
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.node.find import Node
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG

_FILE = "encryption config"
# Warnings of the daemon's that other findings cover.
_COVERED = (Code.KEY_UNKNOWN, Code.RELOAD_REFUSED, Code.RESTART_WOULD_FAIL, Code.SECRET_ID_RUNNING_OUT)


def audit_daemon(
    config: Config, report: Report | KmsError, facts: Facts, key_id: str | None, *, in_use: bool
) -> Iterator[Finding]:
    """`key_id` is the one that `config` gives."""
    if isinstance(report, KmsError):
        yield _no_answer(report, in_use=in_use)
        return
    keys = DaemonKeys.of(report)
    yield from _of_backends(config, keys)
    yield from _of_warnings(report)
    if mismatch := version_mismatch(report):
        yield Finding("warning", "daemon", mismatch, "once nothing else fails here, restart the daemon")
    restart = list(_of_restart(config, keys, facts.restart)) if facts.restart else []
    yield from restart
    if report.state != "ok" or any(finding.status != "warning" for finding in restart):
        return
    if key_id in (None, report.key_id):
        yield Finding("proven", "daemon", f"serves {report.key_id} on {config.address}")
    else:
        message = f"it encrypts with {report.key_id}, and this config gives {key_id}"
        yield Finding("warning", "daemon", message, "check that --config names the daemon's own config")


def _no_answer(error: KmsError, *, in_use: bool) -> Finding:
    """No daemon is how a node looks before the first start. One that is there and silent is a fault."""
    if not isinstance(error, NotConnected):
        fix = "read `journalctl -u kmsplugin`, and restart it once nothing else fails here"
        return Finding("failed", "daemon", error.cause, fix, code=error.code)
    fix = "run this command as root" if error.code is Code.SOCKET_FORBIDDEN else "run `systemctl start kmsplugin`"
    return Finding("failed" if in_use else "warning", "daemon", error.cause, fix, code=error.code)


def _of_backends(config: Config, keys: DaemonKeys) -> Iterator[Finding]:
    differs = "if the backend passed above, the daemon's user or environment differs from yours"
    if keys.code is Code.RELOAD_REFUSED:
        fix = "correct the config, and run `systemctl reload kmsplugin`"
        yield Finding("failed", "daemon", keys.problem, fix, code=keys.code)
    else:
        for finding in node_verdicts.of_writer(keys):
            yield replace(finding, topic="daemon", fix=fix_for(config.backend[0], finding.code) or differs)
    for finding in node_verdicts.of_readers(keys):
        yield replace(finding, topic="daemon", fix=differs)


def _of_warnings(report: Report) -> Iterator[Finding]:
    for key_id in report.missing_key_ids:
        message = f"the apiserver recently asked for key id {quoted(key_id)}, which this node lacks"
        yield Finding("failed", "daemon", message, RESTORE_KEY, code=Code.KEY_UNKNOWN, about=(key_id,))
    for text, code in report.notices:
        if code is Code.LOG_LINES_DROPPED:
            fix = "calls are not affected; run `systemctl restart systemd-journald`"
            yield Finding("warning", "daemon", text, fix, code=code)
        elif code not in _COVERED:
            yield Finding("warning", "daemon", text, "see the daemon's log", code=code)


def _of_restart(config: Config, keys: DaemonKeys, trial: RestartReport) -> Iterator[Finding]:
    settings = {tried.name: backend for tried, backend in zip(trial.backends, config.backend, strict=False)}

    def repair(finding: Finding) -> str:
        backend = next((settings[name] for name in finding.about if name in settings), None)
        return fix_for(backend, finding.code) if backend else ""

    for finding in credentials_running_out(trial.backends):
        yield replace(finding, fix=repair(finding) or finding.fix)
    for finding in next_event.of_restart(Facts(ThisNode(keys=keys), restart=trial)):
        if finding.status == "failed" and (fix := repair(finding)):
            yield replace(finding, topic="daemon", fix=fix, caution=next_event.DO_NOT_RESTART)
        else:
            yield replace(finding, topic="daemon")


def audit_flag(node: Node, own: Path | None, named: Path | None) -> Iterator[Finding]:
    source = node.settings.source
    if own is None:
        message = f"{source} has no --{ENCRYPTION_FLAG}, so it can neither encrypt nor decrypt"
        yield Finding(
            "failed" if named else "warning",
            "apiserver",
            message,
            "run `kmsplugin enable`, which adds the flag and its mounts",
        )
    elif named is not None:
        with contextlib.suppress(OSError):
            if not own.samefile(named):
                yield Finding(
                    "warning",
                    "apiserver",
                    f"{source} gives the apiserver {own}, not {named}",
                    f"once `kmsplugin check` allows it, move the file to {own}",
                )


def audit_encryption_config(
    here: ThisNode, node: Node | None, path: Path, address: SocketAddress, *, named: bool
) -> Iterator[Finding]:
    """A file that was only found, and not named, may be from before kmsplugin. So it gets warnings, not failures."""
    if here.rules is None and not here.refused:
        yield Finding("warning", _FILE, f"this user cannot read {path}", "run `kmsplugin doctor` as root")
    yield from (replace(finding, topic=_FILE) for finding in node_verdicts.of_file(here))
    if here.rules is None:
        return
    if node is not None and ENCRYPTION_FLAG in node.settings.flags:
        # `audit_flag` warns of a named file that is not the one in use.
        problems = (each for each in node_verdicts.of_mounts(here) if each.code is not Code.FILE_NOT_IN_USE)
        mounts = [replace(finding, topic="apiserver") for finding in problems]
        yield from mounts or [
            Finding("proven", "apiserver", f"{node.settings.source} has the flag, and sees its files")
        ]
    severe: Literal["failed", "warning"] = "failed" if named else "warning"
    if not any(provider.ours for provider in here.rules.all_providers):
        found = ", ".join(each.endpoint for each in here.rules.all_providers if each.endpoint)
        problem = f"wrong endpoint or apiVersion: the file has {found}, and" if found else "the file has"
        yield Finding(
            severe,
            _FILE,
            f"{problem} no KMS v2 provider at {address.endpoint}",
            node_verdicts.how_to_encrypt(here, SECRETS),
        )
    for resource in dict.fromkeys([SECRETS, *here.rules.resources]):
        if (finding := node_verdicts.not_encrypting(here, resource)) is None:
            yield Finding("proven", _FILE, f"kmsplugin encrypts {resource}")
        elif resource != SECRETS and not here.rules.encrypts(resource):
            yield Finding("proven", _FILE, f"{resource} is left in plaintext on purpose")
        else:
            yield replace(finding, topic=_FILE, status=severe if here.rules.writer(resource) == IDENTITY else "warning")
