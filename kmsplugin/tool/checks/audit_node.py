"""For `doctor`: the daemon, and the settings of this node's apiserver."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.config.schema import BackendConfig, Config
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.errors import ConfigError, KmsError, quoted
from kmsplugin.tool.checks.backend_fixes import fix_for
from kmsplugin.tool.checks.facts import DaemonKeys, Facts, ThisNode
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.checks.risks import credentials_running_out
from kmsplugin.tool.checks.rules import next_event
from kmsplugin.tool.checks.rules import node as node_rules
from kmsplugin.tool.checks.rules.objects import RESTORE_KEY
from kmsplugin.tool.client import DaemonClient, NotConnected, version_mismatch
from kmsplugin.tool.etcd.resources import SECRETS
from kmsplugin.tool.etcd.values import IDENTITY
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.node.find import Node
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG

_FILE = "encryption config"


def audit_daemon(config: Config, report: Report | KmsError, key_id: str | None, *, in_use: bool) -> Iterator[Finding]:
    """`key_id` is the one that `config` gives."""
    if isinstance(report, KmsError):
        # No daemon is how a node looks before the first start. One that is there and silent is a fault.
        if isinstance(report, NotConnected):
            fix = "run this command as root" if "no permission" in report.cause else "run `systemctl start kmsplugin`"
            yield Finding("failed" if in_use else "warning", "daemon", report.cause, fix)
        else:
            yield Finding(
                "failed",
                "daemon",
                report.cause,
                "read `journalctl -u kmsplugin`, and restart it once nothing else fails here",
            )
        return
    keys, differs = (
        DaemonKeys.of(report),
        "if the backend passed above, the daemon's user or environment differs from yours",
    )
    if report.reload_problem and keys.problem == report.reload_problem:
        yield Finding("failed", "daemon", keys.problem, "correct the config, and run `systemctl reload kmsplugin`")
    else:
        for finding in node_rules.of_writer(keys):
            yield replace(finding, topic="daemon", fix=fix_for(config.backend[0], finding.message, differs))
    yield from (replace(finding, topic="daemon", fix=differs) for finding in node_rules.of_readers(keys))
    about_logins = [finding.message for finding in credentials_running_out(report.backends)]
    for warning in report.warnings:
        if any(quoted(missing) in warning for missing in report.missing_key_ids):
            yield Finding("failed", "daemon", warning, RESTORE_KEY)
        elif "log lines are being dropped" in warning:
            yield Finding(
                "warning", "daemon", warning, "calls are not affected; run `systemctl restart systemd-journald`"
            )
        elif warning not in (report.restart_problem, report.reload_problem, *about_logins):
            yield Finding("warning", "daemon", warning, "see the daemon's log")
    if mismatch := version_mismatch(report):
        yield Finding("warning", "daemon", mismatch, "once nothing else fails here, restart the daemon")
    restart = []
    with contextlib.suppress(KmsError):
        trial = DaemonClient(config.address).try_restart()
        restart = list(next_event.of_restart(Facts(ThisNode(keys=keys), restart=trial)))
        for settings, tried in zip(config.backend, trial.backends, strict=False):
            for finding in credentials_running_out([tried]):
                yield replace(finding, fix=fix_for(settings, finding.message, finding.fix))
            restart = [_with_fix_for_login(each, settings, tried.cause) for each in restart]
    yield from (replace(finding, topic="daemon") for finding in restart)
    if not restart and report.state == "ok" and key_id not in (None, report.key_id):
        message = f"it encrypts with {report.key_id}, and this config gives {key_id}"
        yield Finding("warning", "daemon", message, "check that --config names the daemon's own config")
    elif not restart and report.state == "ok":
        yield Finding("proven", "daemon", f"serves {report.key_id} on {config.address}")


def _with_fix_for_login(finding: Finding, settings: BackendConfig, cause: str) -> Finding:
    """If the finding is about this backend's failed trial, the command that repairs it comes first."""
    if finding.status == "failed" and cause and cause in finding.message and (fix := fix_for(settings, cause, "")):
        return replace(finding, fix=fix, caution="do not restart the daemon until this is fixed")
    return finding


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


def audit_encryption_config(node: Node | None, path: Path, address: SocketAddress, *, named: bool) -> Iterator[Finding]:
    """A file that was only found, and not named, may be from before kmsplugin. So it gets warnings, not failures."""
    if not named and os.path.lexists(path.parent) and not os.access(path.parent, os.X_OK):
        yield Finding("warning", _FILE, f"this user cannot read {path}", "run `kmsplugin doctor` as root")
        return
    try:
        here = NodeSetup.gather(path, node, address, DaemonClient(address)).here
    except ConfigError as error:
        here = ThisNode(problem=str(error), refused=True)
    yield from (replace(finding, topic=_FILE) for finding in node_rules.of_file(here))
    if here.rules is None:
        return
    if node is not None and ENCRYPTION_FLAG in node.settings.flags:
        mounts = [replace(finding, topic="apiserver") for finding in node_rules.of_mounts(here)]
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
            node_rules.how_to_encrypt(here, SECRETS),
        )
    for resource in dict.fromkeys([SECRETS, *here.rules.resources]):
        if (finding := node_rules.not_encrypting(here, resource)) is None:
            yield Finding("proven", _FILE, f"kmsplugin encrypts {resource}")
        elif resource != SECRETS and not here.rules.encrypts(resource):
            yield Finding("proven", _FILE, f"{resource} is left in plaintext on purpose")
        else:
            yield replace(finding, topic=_FILE, status=severe if here.rules.writer(resource) == IDENTITY else "warning")
