"""How this node's apiserver is set up: its flags, and what it can see of the node's files."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.tool.encryption.endpoint import socket_of
from kmsplugin.tool.etcd.dialer import EtcdLogin

ENCRYPTION_FLAG = "encryption-provider-config"
RELOAD_FLAG = f"{ENCRYPTION_FLAG}-automatic-reload"
TRUE = ("1", "t", "T", "true", "True", "TRUE")
_LISTS = ("etcd-servers", "etcd-servers-overrides", "feature-gates")


@dataclass(frozen=True)
class Mount:
    inside: Path
    host: Path
    # As a pod has them.
    name: str = ""
    read_only: bool = False
    kind: str = ""


@dataclass(frozen=True)
class ApiserverSettings:
    """The apiserver's flags, from a manifest, a distribution's files or a running process."""

    source: str
    flags: Mapping[str, str]
    mounts: tuple[Mount, ...] | None = None  # None if it sees the node's own files.
    folder: Path = Path("/")  # Where its relative paths start.
    files: tuple[Path, ...] = ()  # Those that the settings were read from.
    kubeconfig: Path | None = None  # The node's own, which may not exist.
    # What makes these settings anew. Only a manifest that plain kubeadm made is ours to edit.
    maker: Literal["kubeadm", "kubespray", "cluster-api", "kops", "rke2", "k3s", "other"] = "other"
    user: int = 0  # The ids that a manifest runs it under.
    groups: tuple[int, ...] = ()

    @property
    def partly_guessed(self) -> bool:
        """k3s hides its own command line, which may differ from its files. So what the user names wins."""
        return self.maker == "k3s"

    @property
    def reloads(self) -> bool:
        return self.flags.get(RELOAD_FLAG) in TRUE

    def mount_of(self, path: str) -> Mount | None:
        """The one that gives the apiserver's path."""
        inside = Path(os.path.normpath(self.folder / path))
        giving = (mount for mount in self.mounts or () if inside.is_relative_to(mount.inside))
        return max(giving, key=lambda mount: len(mount.inside.parts), default=None)

    def inside_path(self, host: Path) -> Path | None:
        """Where the apiserver sees a file of the node, if a folder's mount gives it."""
        giving = (mount for mount in self.mounts or () if host.parent.is_relative_to(mount.host))
        return next((mount.inside / host.relative_to(mount.host) for mount in giving), None)

    def host_path(self, path: str) -> Path | None:
        """Where the apiserver's path is on the node, or None if no mount gives it."""
        inside = Path(os.path.normpath(self.folder / path))
        if self.mounts is None:
            return inside
        mount = self.mount_of(path)
        return mount.host / inside.relative_to(mount.inside) if mount else None

    def host_socket(self, endpoint: str) -> SocketAddress | None:
        """The node's socket that a provider's endpoint leads to."""
        address = socket_of(endpoint)
        if address is None or address.abstract:
            return address
        path = self.host_path(address.name)
        return SocketAddress(str(path)) if path else None

    def file_of(self, flag: str) -> Path | None:
        """The node's file that a flag names. One that is not mounted is taken to be at the same path."""
        value = self.flags.get(flag)
        return (self.host_path(value) or self.folder / value) if value else None

    @property
    def etcds(self) -> list[list[str]]:
        """The endpoints of each etcd: the main one, then those of --etcd-servers-overrides."""
        overrides = (each.partition("#")[2].split(";") for each in self.flags.get(_LISTS[1], "").split(","))
        groups = ([each.strip() for each in group] for group in (self.flags.get(_LISTS[0], "").split(","), *overrides))
        return [list(map(self._endpoint, filter(None, group))) for group in groups if any(group)]

    @property
    def etcd_login(self) -> EtcdLogin:
        return EtcdLogin(self.file_of("etcd-cafile"), self.file_of("etcd-certfile"), self.file_of("etcd-keyfile"))

    @property
    def address(self) -> str:
        host = self.flags.get("bind-address", "")
        host = "127.0.0.1" if host in ("", "0.0.0.0", "::") else host
        return f"https://{f'[{host}]' if ':' in host else host}:{self.flags.get('secure-port', '6443')}"

    def _endpoint(self, endpoint: str) -> str:
        scheme, _, path = endpoint.partition("://")
        return f"{scheme}://{self.host_path(path) or path}" if scheme.startswith("unix") else endpoint


def parse_flags(words: Iterable[str]) -> dict[str, str]:
    """As the apiserver does: `--name=value` or `--name value`, the last one winning unless it takes a list."""
    pairs: list[list[str]] = []
    for word in words:
        if found := re.fullmatch(r"--([\w-]+)(?:=(.*))?", word, re.DOTALL):
            pairs.append([found[1].replace("_", "-"), *([] if found[2] is None else [found[2]])])
        elif pairs and len(pairs[-1]) == 1:
            pairs[-1].append(word)
    flags: dict[str, str] = {}
    for name, *given in pairs:
        value = given[0] if given else "true"
        flags[name] = f"{flags[name]},{value}" if name in _LISTS and name in flags else value
    return flags
