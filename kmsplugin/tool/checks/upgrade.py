"""Whether the manifest that the installer makes next could still read the cluster's data."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.files import read_text
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube.client import Kube
from kmsplugin.tool.kube.kubeadm import ClusterConfiguration
from kmsplugin.tool.node.find import KUBESPRAYS_CONFIG
from kmsplugin.tool.node.flags import FlagChanges, difference
from kmsplugin.tool.node.installers import instructions_for
from kmsplugin.tool.node.rancher import Distribution
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG, ApiserverSettings


def upgrade_problems(settings: ApiserverSettings, kube: Kube, daemon: SocketAddress) -> Iterator[Finding]:
    """k3s needs no look here, since its settings are read from its config in the first place."""
    try:
        later = _next_settings(settings, kube)
    except KmsError as error:
        yield Finding("unproven", "seen", str(error), "run this as root, with the rights in deploy/rbac-check.yaml")
        return
    flag = settings.flags.get(ENCRYPTION_FLAG)
    for patch, text in _patches(settings).items():
        named = re.search(rf"--{ENCRYPTION_FLAG}=([^\s\"',\]]+)", text)
        if named and named[1] != flag:
            message = f"kubeadm's patch {patch} gives the apiserver {named[1]}, and wins at the next upgrade"
            yield Finding("failed", "seen", message, f"change it to {flag}" if flag else "remove the flag from it")
        elif (
            flag
            and not named
            and "--etcd-servers=" in text
            and re.search(r"\bcommand\b", text)
            and "/command/" not in text
        ):
            message = f"kubeadm's patch {patch} replaces the apiserver's whole command, and wins at the next upgrade"
            yield Finding("failed", "seen", message, f"add --{ENCRYPTION_FLAG}={flag} to it")
        if later:
            # What a patch names counts as given, since it is applied after kubeadm's own config.
            mounts = [
                each for each in settings.mounts or () if re.search(rf"{re.escape(str(each.host))}(?![/\w.-])", text)
            ]
            flags = {**later.flags, ENCRYPTION_FLAG: flag} if named and flag else later.flags
            later = replace(later, flags=flags, mounts=(*(later.mounts or ()), *mounts))
    if later and (problem := difference(settings, later, daemon)):
        event = "restart" if settings.maker == "rke2" else "upgrade or new node"
        message = (
            f"{later.source} {problem}, so the next {event} would get an apiserver that may not read the encrypted data"
        )
        if settings.maker == "kubeadm":
            yield Finding("failed", "seen", message, "run `kmsplugin enable`, which records the flags and mounts there")
        else:
            yield Finding("failed", "seen", message, instructions_for(settings, FlagChanges(), daemon))


def _next_settings(settings: ApiserverSettings, kube: Kube) -> ApiserverSettings | None:
    if settings.maker == "rke2":
        # A drop-in that overrides ours is reported by itself, with a fix that is not a restart.
        return None if Distribution("rke2").overriding_drop_in() else Distribution("rke2").after_restart()
    if settings.maker == "kubespray" and (path := _above_manifests(settings) / KUBESPRAYS_CONFIG).exists():
        config = ClusterConfiguration.from_file(path)
        return replace(config.settings, source=f"Kubespray's {path}") if config else None
    config = ClusterConfiguration.read(kube) if settings.maker in ("kubeadm", "kubespray", "cluster-api") else None
    return config.settings if config else None


def _patches(settings: ApiserverSettings) -> dict[Path, str]:
    """kubeadm does not record where its patches are. This is the folder that its documentation and installers use."""
    found = {}
    for patch in sorted(_above_manifests(settings).glob("patches/kube-apiserver*")) if settings.files else ():
        with contextlib.suppress(KmsError):
            found[patch] = read_text(patch, "patch")
    return found


def _above_manifests(settings: ApiserverSettings) -> Path:
    return settings.files[0].absolute().parent.parent
