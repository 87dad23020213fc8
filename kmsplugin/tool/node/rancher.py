"""k3s and RKE2: their config files, and the drop-in that gives their apiserver our flags."""

import functools
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool import goyaml
from kmsplugin.tool.node.manifest import read_manifest
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG, RELOAD_FLAG, ApiserverSettings, Mount, parse_flags

_ROOT = Path("/etc/rancher")
_ARGUMENTS, _MOUNTS = "kube-apiserver-arg", "kube-apiserver-extra-mount"
_OWN_FILE = "cred/encryption-config.json"
# RKE2 mounts on its own any file of the node that a flag names, and its apiserver would never see that file replaced.
# So the flag names a path that exists only inside the pod.
_INSIDE_RKE2 = Path("/etc/kmsplugin-encryption")


@dataclass(frozen=True)
class Distribution:
    """k3s or RKE2, as this machine's config.yaml and its drop-ins set it up."""

    name: Literal["k3s", "rke2"]
    root: Path = _ROOT

    @classmethod
    def installed(cls) -> list["Distribution"]:
        """Those whose folder this user may read. k3s needs none, so its usual data folder counts too."""
        return [
            each
            for each in (cls("rke2"), cls("k3s"))
            if os.access(each.folder, os.R_OK) or os.access(f"/var/lib/rancher/{each.name}/server", os.R_OK)
        ]

    @property
    def folder(self) -> Path:
        return self.root / self.name

    @property
    def drop_in(self) -> Path:
        return self.folder / "config.yaml.d/kmsplugin.yaml"

    @property
    def encryption_file(self) -> Path:
        """RKE2's has a folder of its own, since the one above it holds the admin's kubeconfig."""
        return self.folder / ("kmsplugin-encryption.yaml" if self.name == "k3s" else "kmsplugin/encryption.yaml")

    @property
    def unit(self) -> str:
        return "k3s" if self.name == "k3s" else "rke2-server"

    def drop_in_text(self, file: Path, daemon: SocketAddress) -> str:
        inside = file if self.name == "k3s" else _INSIDE_RKE2 / file.name
        lines = {"kube-apiserver-arg+": [f"{ENCRYPTION_FLAG}={inside}", f"{RELOAD_FLAG}=true"]}
        if self.name == "rke2":
            sockets = [] if daemon.abstract else ["{0}:{0}".format(Path(daemon.name).parent)]
            lines["kube-apiserver-extra-mount+"] = [f"{file.parent}:{inside.parent}:ro", *sockets]
        return goyaml.dump(lines)

    def overriding_drop_in(self, own_text: str | None = None) -> tuple[str, str] | None:
        """A later drop-in that undoes ours, with its fix. `own_text` stands for ours until that is written."""
        if own_text is None and not self.drop_in.exists():
            return None
        own = goyaml.load(own_text.encode(), self.drop_in, strict=False) if own_text else _mapping(self.drop_in)
        later = [path for path in self._files() if path.parent == self.drop_in.parent and path > self.drop_in]
        culprit = None
        options = _merged({}, own)
        needed = _effective(options)
        for path in later:
            mapping = _mapping(path)
            options = _merged(options, mapping)
            if needed <= _effective(options):
                culprit = None
            elif culprit is None:
                culprit = path, [name for name in (_ARGUMENTS, _MOUNTS) if name in mapping]
        if culprit is None:
            return None
        path, replacing = culprit
        problem = (
            f"{path} is read after {self.drop_in.name}, and replaces the apiserver's encryption settings. "
            f"After a restart of {self.unit}, no Secret under kmsplugin could be read"
        )
        if not replacing:
            return problem, f"take {ENCRYPTION_FLAG} and {RELOAD_FLAG} out of that file"
        append = shlex.join(["sed", "-i", "-E", f"s/\\b({'|'.join(replacing)})([\"']?) *:/\\1+\\2:/", str(path)])
        return problem, f"make that file add to the list, with `{append}`"

    def settings(self) -> ApiserverSettings | None:
        """What its apiserver runs with. None unless this machine is one of its servers."""
        if self.name == "k3s":
            return self._of_k3s()
        manifest = self.server.with_name("agent") / "pod-manifests/kube-apiserver.yaml"
        if not os.access(manifest, os.R_OK):
            return None
        return replace(read_manifest(manifest, self._kubeconfig()), maker="rke2")

    def after_restart(self) -> ApiserverSettings:
        """The encryption flag and the mounts that RKE2 will put in the next manifest that it writes."""
        server = self.server
        flags = {ENCRYPTION_FLAG: str(server / _OWN_FILE)} | self._arguments()
        extra = (each.split(":") for each in self._options().get(_MOUNTS, ()))
        mounts = [Mount(server, server), *(Mount(Path(each[1]), Path(each[0])) for each in extra if each[1:])]
        if (file := Path(flags[ENCRYPTION_FLAG])).is_file():
            mounts.append(Mount(file, file))
        return ApiserverSettings(f"RKE2's config in {self.folder}", flags, tuple(mounts))

    def _of_k3s(self) -> ApiserverSettings | None:
        """k3s runs the apiserver inside its own process, so there is no manifest."""
        server, option = self.server, self._option
        if not (server / "tls").is_dir() or option("disable-apiserver").lower() == "true":
            return None
        flags = {"secure-port": option("https-listen-port", "6443"), "etcd-servers": "unix://kine.sock"}
        if option("datastore-endpoint").startswith("http"):
            flags["etcd-servers"] = option("datastore-endpoint")
            flags |= {f"etcd-{kind}file": option(f"datastore-{kind}file") for kind in ("ca", "cert", "key")}
        # k3s makes db/etcd on SQLite too. With disable-etcd, it forwards the same port to the servers that have etcd.
        elif (server / "db/etcd/member/wal").is_dir() or option("disable-etcd").lower() == "true":
            flags["etcd-servers"] = "https://127.0.0.1:2379,https://[::1]:2379"  # The second where IPv6 comes first.
            names = {"ca": "server-ca.crt", "cert": "client.crt", "key": "client.key"}
            flags |= {f"etcd-{kind}file": f"tls/etcd/{name}" for kind, name in names.items()}
        if (server / _OWN_FILE).exists():
            flags[ENCRYPTION_FLAG] = _OWN_FILE
        source, files = f"k3s's files in {server}", tuple(self._files())
        return ApiserverSettings(source, flags | self._arguments(), None, server, files, self._kubeconfig(), "k3s")

    @property
    def server(self) -> Path:
        return Path(self._option("data-dir", f"/var/lib/rancher/{self.name}"), "server")

    def _kubeconfig(self) -> Path:
        return Path(self._option("write-kubeconfig", str(self.folder / f"{self.name}.yaml")))

    def _arguments(self) -> dict[str, str]:
        return _flags(self._options())

    def _option(self, name: str, default: str = "") -> str:
        return (self._options().get(name) or [default])[-1]

    def _options(self) -> dict[str, list[str]]:
        return functools.reduce(_merged, map(_mapping, self._files()), {})

    def _files(self) -> list[Path]:
        paths = (self.folder / "config.yaml", *sorted(self.drop_in.parent.glob("*.y*ml")))
        return [path for path in paths if path.exists()]


def _merged(options: dict[str, list[str]], mapping: dict[str, Any]) -> dict[str, list[str]]:
    """A later file replaces a setting, unless the name ends in a plus."""
    options = dict(options)
    for name, value in mapping.items():
        earlier = options.get(name.removesuffix("+"), []) if name.endswith("+") else []
        given = value if isinstance(value, list) else [value]
        options[name.removesuffix("+")] = [*earlier, *map(str, given)]
    return options


def _flags(options: dict[str, list[str]]) -> dict[str, str]:
    return parse_flags(f"--{each.lstrip('-')}" for each in options.get(_ARGUMENTS, ()))


def _effective(options: dict[str, list[str]]) -> set[tuple[str, str]]:
    """The encryption flags and the mounts that these options give the apiserver."""
    flags = {(name, value) for name, value in _flags(options).items() if name in (ENCRYPTION_FLAG, RELOAD_FLAG)}
    return flags | {(_MOUNTS, each) for each in options.get(_MOUNTS, ())}


def _mapping(path: Path) -> dict[str, Any]:
    document = goyaml.read(path, "the config") or {}
    if not isinstance(document, dict):
        raise ConfigError(f"{path} is not a YAML mapping")
    return document
