"""Finds this node's apiserver: from a manifest, from the files of k3s or RKE2, or among the running processes."""

import contextlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool.encryption import document
from kmsplugin.tool.encryption.endpoint import socket_of
from kmsplugin.tool.encryption.validation import ApiserverOptions
from kmsplugin.tool.node import processes
from kmsplugin.tool.node.manifest import read_manifest
from kmsplugin.tool.node.processes import Process
from kmsplugin.tool.node.rancher import Distribution
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG, TRUE, ApiserverSettings

KUBESPRAYS_CONFIG, KUBESPRAYS_FILE = "kubeadm-config.yaml", "secrets_encryption.yaml"
_KUBEADM = Path("/etc/kubernetes/manifests/kube-apiserver.yaml")


@dataclass(frozen=True)
class Node:
    """This node's apiserver: the settings that it would start with, and its process if it runs."""

    settings: ApiserverSettings
    process: Process | None


def options_of(node: Node | None) -> ApiserverOptions:
    flags = node.settings.flags if node else {}
    gates = dict(re.findall(r"(\w+)\s*=\s*(\w+)", flags.get("feature-gates", "")))
    return ApiserverOptions(gates.get("KMSv1") in TRUE, bool(node and node.settings.reloads))


def means_daemon(node: Node | None, endpoint: str, daemon: SocketAddress) -> bool:
    """Whether a provider's endpoint is this daemon's socket, or is meant to be and lacks its mount."""
    reached = node.settings.host_socket(endpoint) if node else None
    with contextlib.suppress(OSError):
        if reached is not None:
            return daemon.is_at(reached) or Path(reached.name).samefile(daemon.name)
    return daemon.is_at(socket_of(endpoint))


def find_node(
    manifest: Path | None, daemon: SocketAddress | None, encryption_config: Path | None, *, any_process: bool = False
) -> Node | None:
    """A process counts if its file is `encryption_config` or names the daemon; with `any_process`, also if alone."""
    running = list(processes.running())
    if settings := _from_files(manifest):
        if settings.partly_guessed and encryption_config:
            settings = replace(settings, flags={**settings.flags, ENCRYPTION_FLAG: str(encryption_config.absolute())})
        return Node(settings, next((process for process in running if _runs(process, settings)), None))
    nodes = [Node(process.settings, process) for process in running if process.program == "kube-apiserver"]
    found = [node for node in nodes if _has_file(node, encryption_config)]
    found = found or [node for node in nodes if daemon and _is_known_to_name(node, daemon)]
    near = [node for node in nodes if node.process and node.process.on_this_network]
    if not found and not (any_process and len(near) == 1):
        return None
    node = (found or near)[0]
    return replace(node, settings=replace(node.settings, kubeconfig=_kubeconfig_beside(_KUBEADM)))


def _from_files(manifest: Path | None) -> ApiserverSettings | None:
    if manifest is not None:
        return _from_manifest(manifest)
    # A user who may not read these files gets by with flags, as on any other machine.
    for path in (_KUBEADM, _KUBEADM.with_suffix(".manifest")):
        if os.access(path, os.R_OK):
            return _from_manifest(path)
    try:
        return next(filter(None, (each.settings() for each in Distribution.installed())), None)
    except (PermissionError, ConfigError):
        if os.geteuid() == 0:
            raise
        return None


def _from_manifest(path: Path) -> ApiserverSettings:
    settings, above = read_manifest(path, _kubeconfig_beside(path)), path.absolute().parent.parent
    if path.parent.name == "pod-manifests":
        return replace(settings, maker="rke2", kubeconfig=Distribution("rke2").folder / "rke2.yaml")
    if settings.maker == "kops" or path.suffix == ".manifest":
        return replace(settings, maker="kops")
    if (above / KUBESPRAYS_CONFIG).exists() or settings.flags.get(ENCRYPTION_FLAG, "").endswith(KUBESPRAYS_FILE):
        return replace(settings, maker="kubespray")
    return replace(settings, maker="kubeadm")


def _kubeconfig_beside(manifest: Path) -> Path:
    return manifest.absolute().parent.parent / "admin.conf"


def _runs(process: Process, settings: ApiserverSettings) -> bool:
    if not process.on_this_network:
        return False
    if process.program == "k3s-server":
        return settings.mounts is None
    names = ("etcd-servers", "secure-port", "advertise-address")
    return all(process.settings.flags.get(name) == settings.flags.get(name) for name in names)


def _has_file(node: Node, given: Path | None) -> bool:
    with contextlib.suppress(OSError):
        return bool(given and (own := node.settings.file_of(ENCRYPTION_FLAG)) and own.samefile(given))
    return False


def _is_known_to_name(node: Node, daemon: SocketAddress) -> bool:
    try:
        return names_daemon(node, daemon)
    except ConfigError:
        return False


def names_daemon(node: Node, daemon: SocketAddress) -> bool:
    """Raises ConfigError if the node's file cannot be read."""
    rules = document.read(own) if (own := node.settings.file_of(ENCRYPTION_FLAG)) else []
    providers = (provider["kms"] for rule in rules for provider in rule.providers if "kms" in provider)
    return any(means_daemon(node, provider.get("endpoint", ""), daemon) for provider in providers)
