"""kubeadm's ClusterConfiguration, from which `kubeadm upgrade` and `kubeadm join` make an apiserver's manifest."""

import copy
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.files import read_text
from kmsplugin.tool import goyaml
from kmsplugin.tool.kube.client import ApiError, Kube
from kmsplugin.tool.node.flags import FlagChanges
from kmsplugin.tool.node.settings import ApiserverSettings, Mount

NAME = "the ConfigMap kube-system/kubeadm-config"
_PATH, _KEY = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config", "ClusterConfiguration"


@dataclass(frozen=True)
class ClusterConfiguration:
    """As it was at one version of the ConfigMap."""

    document: dict[str, Any]
    version: str

    @classmethod
    def read(cls, kube: Kube) -> "ClusterConfiguration | None":
        try:
            found = kube.get(_PATH)
        except ApiError as error:
            if error.status == 404:
                return None
            raise KmsError(f"cannot read {NAME}: {error}") from None
        document = goyaml.load(found.get("data", {}).get(_KEY, "").encode(), Path("kubeadm-config"), strict=False)
        if not isinstance(document, dict) or document.get("kind") != _KEY:
            raise KmsError(f"{NAME} holds no {_KEY}")
        return cls(document, found["metadata"]["resourceVersion"])

    @classmethod
    def from_file(cls, path: Path) -> "ClusterConfiguration | None":
        """The one among a file's several documents."""
        for text in re.split(r"(?m)^---[ \t]*$", read_text(path, "kubeadm's config", KmsError)):
            document = goyaml.lenient(text.encode(), path) if text.strip() else None
            if isinstance(document, dict) and document.get("kind") == _KEY:
                return cls(document, "")
        return None

    @property
    def settings(self) -> ApiserverSettings:
        """The flags and mounts that it adds to a manifest, and kubeadm's own mount of the certificates."""
        server, pki = (
            self.document.get("apiServer") or {},
            Path(self.document.get("certificatesDir") or "/etc/kubernetes/pki"),
        )
        mounts = (Mount(Path(each["mountPath"]), Path(each["hostPath"])) for each in server.get("extraVolumes") or ())
        return ApiserverSettings(NAME, dict(_arguments(server)), (Mount(pki, pki), *mounts))

    def with_flags(self, change: FlagChanges) -> "ClusterConfiguration":
        """Equal to this one if it has those flags and mounts already."""
        document = copy.deepcopy(self.document)
        server = document.get("apiServer") or {}
        before, volumes = _arguments(server), server.get("extraVolumes") or []
        arguments = [(name, value) for name, value in before if change.flags.get(name, value) == value]
        arguments += [(name, value) for name, value in change.flags.items() if value and (name, value) not in arguments]
        kept = [each for each in volumes if each.get("name") not in change.unmounts]
        for mount in change.mounts:
            if all(Path(each["mountPath"]) != mount.inside for each in kept):
                kept = [*(each for each in kept if each.get("name") != mount.name), _volume(mount)]
        if (arguments, kept) == (before, volumes):
            return self
        as_list = not document["apiVersion"].endswith(("v1beta2", "v1beta3"))
        listed = [{"name": name, "value": value} for name, value in arguments] if as_list else dict(arguments)
        server |= {"extraArgs": listed, "extraVolumes": kept}
        document["apiServer"] = {name: value for name, value in server.items() if value not in ([], {})}
        return ClusterConfiguration(document, self.version)

    def write(self, kube: Kube) -> None:
        """Fails if the ConfigMap has changed since it was read."""
        body = {"metadata": {"resourceVersion": self.version}, "data": {_KEY: goyaml.dump(self.document)}}
        kube.send("PATCH", _PATH, body, content_type="application/merge-patch+json")


def _arguments(server: dict[str, Any]) -> list[tuple[str, str]]:
    given = server.get("extraArgs") or []
    return list(given.items()) if isinstance(given, dict) else [(each["name"], each.get("value", "")) for each in given]


def _volume(mount: Mount) -> dict[str, object]:
    fields = {"hostPath": str(mount.host), "mountPath": str(mount.inside), "name": mount.name}
    return {
        name: value for name, value in {**fields, "pathType": mount.kind, "readOnly": mount.read_only}.items() if value
    }
