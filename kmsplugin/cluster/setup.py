"""Gathers what this node would run after a restart, and makes the opener that goes with it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kmsplugin.address import SocketAddress
from kmsplugin.client import Keyholder, KmsPlugin, NoDaemon
from kmsplugin.cluster.encryption import document
from kmsplugin.cluster.encryption.loaded import EncryptionFile
from kmsplugin.cluster.encryption.rules import NO_ENCRYPTION
from kmsplugin.cluster.facts import Keys, Plan
from kmsplugin.cluster.node.find import Node, dialect_of, means_daemon
from kmsplugin.cluster.node.mounts import mount_problems
from kmsplugin.cluster.node.settings import ENCRYPTION_FLAG
from kmsplugin.core.errors import ConfigError, KmsError, Unavailable
from kmsplugin.core.formats import keyid
from kmsplugin.core.formats.envelope import WrappedDek
from kmsplugin.core.report import Report
from kmsplugin.store.opening import Opener
from kmsplugin.store.resources import Resource
from kmsplugin.store.values import Provider


@dataclass(frozen=True)
class Setup:
    """An EncryptionConfiguration and a holder of keys, as this node's apiserver would use them together."""

    plan: Plan
    file: EncryptionFile | None
    keyholder: Keyholder
    node: Node | None
    report: Report | NoDaemon

    @classmethod
    def gather(cls, path: Path | None, node: Node | None, daemon: SocketAddress, keyholder: Keyholder) -> "Setup":
        """Without `path`, the file is the one that the node's apiserver is set up with."""
        named, path = path is not None, path or (node.settings.file_of(ENCRYPTION_FLAG) if node else None)
        report = _refresh(keyholder)
        setup = cls(Plan(keys=_keys(report)), None, keyholder, node, report)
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

    def with_file(self, data: bytes, path: Path, daemon: SocketAddress) -> "Setup":
        """The same node and keys, with `data` as the file at `path`."""
        setup, node, endpoints = replace(self, plan=Plan(keys=self.plan.keys), file=None), self.node, []

        def is_ours(endpoint: str) -> bool:
            ours = means_daemon(node, endpoint, daemon)
            endpoints.extend([endpoint] if ours else [])
            return ours

        try:
            file = EncryptionFile.parse(data, path, dialect_of(node), is_ours)
        except ConfigError as error:
            return setup._with(file=str(path), problem=str(error), refused=True)
        setup = replace(setup, file=file)._with(file=str(path), rules=file.rules)
        # An apiserver that has no file yet gets its mounts along with its flag.
        if node and ENCRYPTION_FLAG in node.settings.flags:
            setup = setup._with(mount_problems=list(mount_problems(node, daemon, endpoints)))
        return setup._with_plugins()

    def refreshed(self) -> "Setup":
        report = _refresh(self.keyholder)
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
            raise KmsError(f"the daemon is not running its config file, so mend that first: {report.reload_problem}")
        return report.key_id

    def providers_of(self, resource: Resource) -> tuple[Provider, ...]:
        return self.plan.rules.readers(resource) if self.plan.rules else ()

    def opener(self) -> Opener:
        return Opener(self._unwrap, self.file.keys if self.file else None)

    def _unwrap(self, provider: Provider | None, wrapped: WrappedDek) -> bytes | None:
        try:
            if provider is not None and not provider.ours:
                return self._plugin(provider).decrypt(wrapped)
            if provider is None and keyid.parse(wrapped.key_id) is None and wrapped.plain_transit_version() is None:
                return None
            return self.keyholder.unwrap(wrapped)
        except NoDaemon as error:
            raise Unavailable(str(error)) from None

    def _with_plugins(self) -> "Setup":
        key_ids, problems = {}, {}
        for provider in self.file.rules.all_providers if self.file else ():
            if provider.kms_v2 and not provider.ours:
                try:
                    key_ids[provider.name] = self._plugin(provider).key_id()
                except KmsError as error:
                    problems[provider.name] = str(error).partition("; start it")[0]
        return self._with(plugin_key_ids=key_ids, plugin_problems=problems)

    def _plugin(self, provider: Provider) -> KmsPlugin:
        endpoint = provider.endpoint
        address = self.node.settings.host_socket(endpoint) if self.node else SocketAddress.from_endpoint(endpoint)
        if address is None:
            raise Unavailable(f"the apiserver cannot reach {endpoint}")
        return KmsPlugin(address)

    def _with(self, **facts: Any) -> "Setup":
        return replace(self, plan=replace(self.plan, **facts))


def _refresh(keyholder: Keyholder) -> Report | NoDaemon:
    try:
        return keyholder.refresh()
    except NoDaemon as error:
        return error


def _keys(report: Report | NoDaemon) -> Keys:
    return Keys.of(report) if isinstance(report, Report) else Keys(problem=str(report))


def _may_exist(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:
        return True
