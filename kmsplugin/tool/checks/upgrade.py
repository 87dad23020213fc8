"""Whether the manifest that the installer makes at the next upgrade could still read the cluster's data."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.files import read_text
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube import kubeadm
from kmsplugin.tool.kube.client import Kube
from kmsplugin.tool.node.flags import difference
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG, ApiserverSettings


def upgrade_problems(settings: ApiserverSettings, kube: Kube, daemon: SocketAddress) -> Iterator[Finding]:
    if settings.maker != "kubeadm":
        return
    try:
        config = kubeadm.ClusterConfiguration.read(kube)
    except KmsError as error:
        yield Finding("unproven", "seen", str(error), "give a --kubeconfig with the rights in deploy/rbac-check.yaml")
        return
    flag = settings.flags.get(ENCRYPTION_FLAG)
    patched = _patched_files(settings)
    for patch, file in patched.items():
        if file != flag:
            message = f"kubeadm's patch {patch} gives the apiserver {file}, and wins at the next upgrade"
            yield Finding("failed", "seen", message, f"change it to {flag}" if flag else "remove the flag from it")
    if config and not patched and (problem := difference(settings, config.settings, daemon)):
        message = (
            f"{kubeadm.NAME} {problem}, "
            "so the next upgrade or new node would get an apiserver that cannot read the encrypted data"
        )
        yield Finding("failed", "seen", message, "run `kmsplugin enable`, which records the flags and mounts there")


def _patched_files(settings: ApiserverSettings) -> dict[Path, str]:
    """kubeadm does not record where its patches are. This is the folder that its documentation and installers use."""
    found = {}
    for patch in sorted((settings.files[0].absolute().parent.parent / "patches").glob("kube-apiserver*")):
        with contextlib.suppress(KmsError):
            if named := re.search(rf"--{ENCRYPTION_FLAG}=([^\s\"',\]]+)", read_text(patch, "patch")):
                found[patch] = named[1]
    return found
