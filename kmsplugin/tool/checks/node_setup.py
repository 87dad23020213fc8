"""Reads this node's EncryptionConfiguration, asks its daemon for its keys, and decrypts with the two."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.config.schema import Config
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.errors import ConfigError, KmsError, Unavailable
from kmsplugin.daemon.formats import keyid
from kmsplugin.daemon.formats.envelope import WrappedDek
from kmsplugin.tool.checks.facts import DaemonKeys, ThisNode
from kmsplugin.tool.client import KeySource, KmsPlugin, NoDaemon
from kmsplugin.tool.encryption import document
from kmsplugin.tool.encryption.endpoint import socket_of
from kmsplugin.tool.encryption.rules import NO_ENCRYPTION, EncryptionFile
from kmsplugin.tool.etcd.opening import Opener
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.etcd.values import Provider
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.node import systemd
from kmsplugin.tool.node.find import Node, means_daemon, options_of
from kmsplugin.tool.node.flags import mount_problems
from kmsplugin.tool.node.installers import distribution_of
from kmsplugin.tool.node.manifest import other_manifests
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG


@dataclass(frozen=True)
class NodeSetup:
    """An EncryptionConfiguration and a holder of keys, as this node's apiserver would use them together."""

    here: ThisNode
    file: EncryptionFile | None
    key_source: KeySource
    node: Node | None
    report: Report | NoDaemon

    @classmethod
    def gather(cls, path: Path | None, node: Node | None, daemon: SocketAddress, key_source: KeySource) -> "NodeSetup":
        """Without `path`, the file is the one that the node's apiserver is set up with."""
        named, path = path is not None, path or (node.settings.file_of(ENCRYPTION_FLAG) if node else None)
        report = _refresh(key_source)
        distribution = distribution_of(node.settings) if node else None
        drop_in_problem = distribution.overriding_drop_in() if distribution else None
        overridden = Finding("failed", "seen", *drop_in_problem) if drop_in_problem else None
        here = ThisNode(
            has_apiserver=node is not None,
            keys=_keys(report),
            start_problems=[*filter(None, [overridden]), *_start_problems(node, daemon)],
            overridden=overridden,
        )
        setup = cls(here, None, key_source, node, report)
        if path is None:
            unknown = "no EncryptionConfiguration was found on this machine"
            return setup._with(rules=NO_ENCRYPTION) if node else setup._with(problem=unknown)
        try:
            data = document.read_bytes(path)
        except ConfigError as error:
            if named:
                raise
            return setup._with(file=str(path), problem=str(error), refused=not _may_exist(path))
        return setup.with_file(data, path, daemon)

    def with_file(self, data: bytes, path: Path, daemon: SocketAddress) -> "NodeSetup":
        """The same node and keys, with `data` as the file at `path`."""
        old = self.here
        here = ThisNode(
            has_apiserver=old.has_apiserver, keys=old.keys, start_problems=old.start_problems, overridden=old.overridden
        )
        setup, node, endpoints = replace(self, here=here, file=None), self.node, []

        def is_ours(endpoint: str) -> bool:
            ours = means_daemon(node, endpoint, daemon)
            endpoints.extend([endpoint] if ours else [])
            return ours

        try:
            file = EncryptionFile.parse(data, path, options_of(node), is_ours)
        except ConfigError as error:
            return setup._with(file=str(path), problem=str(error), refused=True)
        setup = replace(setup, file=file)._with(file=str(path), rules=file.rules)
        # An apiserver that has no file yet gets its mounts along with its flag.
        if node and ENCRYPTION_FLAG in node.settings.flags:
            setup = setup._with(mount_problems=list(mount_problems(node, daemon, endpoints)))
        return setup._with_plugins()

    def with_start_problem(self, problem: Finding) -> "NodeSetup":
        return self._with(start_problems=[*self.here.start_problems, problem])

    def refreshed(self) -> "NodeSetup":
        report = _refresh(self.key_source)
        return replace(self, report=report)._with(keys=_keys(report))

    def active_key_id(self) -> str:
        """Raises unless the daemon is healthy, and running its config file."""
        report = self.report
        if isinstance(report, NoDaemon):
            raise report
        if report.healthz != "ok":
            raise KmsError(f"the daemon is not healthy: {report.healthz}")
        if report.reload_problem:
            # Else a move to a new backend would seem done while everything was still under the old one.
            raise KmsError(f"the daemon is not running its config file, so fix that first: {report.reload_problem}")
        return report.key_id

    def providers_of(self, resource: Resource) -> tuple[Provider, ...]:
        return self.here.rules.readers(resource) if self.here.rules else ()

    def opener(self) -> Opener:
        return Opener(self._unwrap, self.file.keys if self.file else None)

    def _unwrap(self, provider: Provider | None, wrapped: WrappedDek) -> bytes | None:
        try:
            if provider is not None and not provider.ours:
                return self._plugin(provider).decrypt(wrapped)
            if provider is None and keyid.parse(wrapped.key_id) is None and wrapped.plain_transit_version() is None:
                return None
            return self.key_source.unwrap(wrapped)
        except NoDaemon as error:
            raise Unavailable(str(error), code=error.code) from None

    def _with_plugins(self) -> "NodeSetup":
        key_ids, problems = {}, {}
        for provider in self.file.rules.all_providers if self.file else ():
            if provider.kms_v2 and not provider.ours:
                try:
                    key_ids[provider.name] = self._plugin(provider).key_id()
                except KmsError as error:
                    problems[provider.name] = error.cause
        return self._with(plugin_key_ids=key_ids, plugin_problems=problems)

    def _plugin(self, provider: Provider) -> KmsPlugin:
        endpoint = provider.endpoint
        address = self.node.settings.host_socket(endpoint) if self.node else socket_of(endpoint)
        if address is None:
            raise Unavailable(f"the apiserver cannot reach {endpoint}")
        return KmsPlugin(address)

    def _with(self, **facts: Any) -> "NodeSetup":
        return replace(self, here=replace(self.here, **facts))


def _start_problems(node: Node | None, daemon: SocketAddress) -> Iterator[Finding]:
    if node and daemon.is_at(Config().address) and systemd.installed() and systemd.active() and not systemd.enabled():
        yield Finding(
            "failed",
            "seen",
            "kmsplugin.service is running but not enabled, so it would not start after a reboot",
            "run `systemctl enable kmsplugin`",
        )
    for path in other_manifests(node.settings) if node else ():
        command = shlex.join(["mv", "--backup=numbered", str(path), str(path.absolute().parent.parent)])
        yield Finding(
            "failed",
            "seen",
            f"{path} is also an apiserver's manifest, and the kubelet may run it instead",
            f"move it out of that folder: `{command}`",
        )


def _refresh(key_source: KeySource) -> Report | NoDaemon:
    try:
        return key_source.refresh()
    except NoDaemon as error:
        return error


def _keys(report: Report | NoDaemon) -> DaemonKeys:
    return DaemonKeys.of(report) if isinstance(report, Report) else DaemonKeys(problem=str(report), code=report.code)


def _may_exist(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return True
