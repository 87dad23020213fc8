"""What to tell an operator whose installer owns the apiserver's settings: the lines to add, and where."""

from dataclasses import replace
from pathlib import Path

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.tool import goyaml
from kmsplugin.tool.node.flags import FlagChanges, flags_to_keep
from kmsplugin.tool.node.rancher import Distribution
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG, ApiserverSettings


def distribution_of(settings: ApiserverSettings) -> Distribution | None:
    return Distribution(settings.maker) if settings.maker == "k3s" or settings.maker == "rke2" else None


def how_to_restart(distribution: Distribution) -> str:
    return f"run `systemctl restart {distribution.unit}`, on one server at a time"


def instructions_for(settings: ApiserverSettings, change: FlagChanges, daemon: SocketAddress) -> str:
    """With no `change`, they are for keeping the flags and mounts that the apiserver has now."""
    gone = [f"--{name}" for name, value in change.flags.items() if value is None]
    distribution = distribution_of(settings)
    if gone or change.unmounts:
        volumes = (f"the volume {name}" for name in change.unmounts)
        place = {"kubespray": "Kubespray's inventory", "cluster-api": "the KubeadmControlPlane"}.get(settings.maker)
        return f"take {', '.join([*gone, *volumes])} out of {place or settings.source}, and restart the apiserver"
    flags = {**settings.flags, **{name: value for name, value in change.flags.items() if value}}
    later = replace(settings, flags=flags, mounts=settings.mounts and (*settings.mounts, *change.mounts))
    whole, file = flags_to_keep(later, daemon), later.file_of(ENCRYPTION_FLAG) or Path()
    arguments = {name: value for name, value in whole.flags.items() if value}
    volumes_needed = [
        {"name": each.name, "hostPath": str(each.host), "mountPath": str(each.inside), "readOnly": each.read_only}
        for each in whole.mounts
    ]
    if distribution:
        lines = distribution.drop_in_text(file, daemon)
        return f"put these lines in {distribution.drop_in}, and {how_to_restart(distribution)}:\n{lines.rstrip()}"
    if settings.maker == "kubespray":
        inventory = {
            "kube_encrypt_secret_data": False,
            "kube_kubeadm_apiserver_extra_args": arguments,
            "apiserver_extra_volumes": volumes_needed,
        }
        return (
            "Kubespray makes the manifest anew from its inventory. Once every control-plane node has its "
            f"{file}, merge these lines into group_vars/k8s_cluster, and run upgrade-cluster.yml; "
            f"see docs/installers.md#kubespray:\n{goyaml.dump(inventory).rstrip()}"
        )
    if settings.maker == "cluster-api":
        listed = [{"name": name, "value": value} for name, value in arguments.items()]
        server = {"clusterConfiguration": {"apiServer": {"extraArgs": listed, "extraVolumes": volumes_needed}}}
        return (
            "Cluster API replaces machines and rewrites kubeadm-config at each rollout, which would undo an edit here. "
            f"Each new machine needs kmsplugin, its key and a copy of {file}; see docs/installers.md#cluster-api. "
            "Give it those, and merge these lines into the KubeadmControlPlane's "
            f"spec.kubeadmConfigSpec:\n{goyaml.dump(server).rstrip()}"
        )
    text = "".join(f"\n--{name}={value}" for name, value in change.flags.items())
    text += "".join(f"\na mount of {each.host}" for each in change.mounts)
    if settings.maker == "kops":
        return (
            "kOps makes the manifest anew at each boot, so give the apiserver this through kOps, "
            "as docs/installers.md#kops shows. "
            f"In the manifest, the flags belong after the path of kube-apiserver:{text}"
        )
    return f"give the apiserver this, beside what {settings.source} has, and restart it:{text}"
