"""What `doctor` looks at: the audits of files and backends, and the same rules about this node that `check` uses."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.backends.pkcs11.pins import RejectedPins
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.errors import ConfigError, KmsError, quoted
from kmsplugin.tool.checks.audit_backends import audit_backends
from kmsplugin.tool.checks.audit_files import audit_files, audit_socket
from kmsplugin.tool.checks.facts import DaemonKeys, Facts, ThisNode
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.checks.rules import next_event
from kmsplugin.tool.checks.rules import node as node_rules
from kmsplugin.tool.checks.rules.objects import RESTORE_KEY
from kmsplugin.tool.client import DaemonClient, NotConnected, ask_to_refresh, version_mismatch
from kmsplugin.tool.etcd.resources import SECRETS
from kmsplugin.tool.etcd.values import IDENTITY
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.node.find import Node, find_node
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG

_FILE = "encryption config"


def examine(source: ConfigSource, named: Path | None, manifest: Path | None) -> Iterator[Finding]:
    """`named` is the EncryptionConfiguration that the user says is in use."""
    try:
        config = source.load()
    except ConfigError as error:
        yield Finding("failed", "config", str(error), "correct it; docs/configuration.md lists every setting")
        return
    yield Finding("proven", "config", f"{source.path} is valid" if source.path else "no file; the defaults apply")
    node = None
    try:
        node = find_node(manifest, config.address, named)
    except ConfigError as error:
        yield Finding("failed", "apiserver", str(error), "correct that file, or name another with --apiserver-manifest")
    own = node.settings.file_of(ENCRYPTION_FLAG) if node else None
    yield from audit_files(config, source.path, named or own)
    # The daemon goes first, so that a PIN which it has seen rejected is not tried a second time.
    report = ask_to_refresh(config.address)
    key_id = yield from audit_backends(
        config, RejectedPins(() if isinstance(report, KmsError) else report.rejected_pin_files)
    )
    yield from audit_socket(config.address)
    yield from _daemon(config.address, report, key_id)
    if node is not None:
        yield from _flag(node, own, named)
    if path := named or own:
        yield from _file(node, path, config.address, named=named is not None)


def _daemon(address: SocketAddress, report: Report | KmsError, key_id: str | None) -> Iterator[Finding]:
    if isinstance(report, KmsError):
        # No daemon is how a node looks before the first start. One that is there and silent is a fault.
        yield Finding(
            "warning" if isinstance(report, NotConnected) else "failed",
            "daemon",
            report.cause,
            "start or restart kmsplugin",
        )
        return
    keys, fix = (
        DaemonKeys.of(report),
        "if the backend passed above, the daemon's user or environment differs from yours",
    )
    for finding in (*node_rules.of_writer(keys), *node_rules.of_readers(keys)):
        yield replace(finding, topic="daemon", fix=fix)
    for warning in report.warnings:
        if any(quoted(missing) in warning for missing in report.missing_key_ids):
            yield Finding("failed", "daemon", warning, RESTORE_KEY)
        elif warning != report.restart_problem:
            yield Finding("warning", "daemon", warning, "see the daemon's log")
    if mismatch := version_mismatch(report):
        yield Finding("warning", "daemon", mismatch, "once nothing else fails here, restart the daemon")
    with contextlib.suppress(KmsError):
        restart = list(next_event.of_restart(Facts(ThisNode(keys=keys), restart=DaemonClient(address).try_restart())))
        if restart:
            yield from (replace(finding, topic="daemon") for finding in restart)
            return
    if key_id and report.key_id not in ("", key_id):
        yield Finding(
            "warning",
            "daemon",
            f"it encrypts with {report.key_id}, and this config gives {key_id}",
            "check that --config names the daemon's own config",
        )
    elif report.state == "ok":
        yield Finding("proven", "daemon", f"serves {report.key_id} on {address}")


def _flag(node: Node, own: Path | None, named: Path | None) -> Iterator[Finding]:
    source = node.settings.source
    if own is None:
        message = f"{source} has no --{ENCRYPTION_FLAG}, so nothing is encrypted"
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


def _file(node: Node | None, path: Path, address: SocketAddress, *, named: bool) -> Iterator[Finding]:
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
