"""The flags and mounts with which an apiserver reaches its EncryptionConfiguration and the daemon's socket."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.tool import goyaml
from kmsplugin.tool.encryption.endpoint import socket_of
from kmsplugin.tool.node.find import Node
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG, RELOAD_FLAG, ApiserverSettings, Mount

_SOCKET_VOLUME, _FILE_VOLUME = "kmsplugin", "kmsplugin-config"
_KUBEADMS_OWN_VOLUME = "k8s-certs"
_FLAGS = (ENCRYPTION_FLAG, RELOAD_FLAG)


@dataclass(frozen=True)
class FlagChanges:
    """A change to an apiserver's settings. It is false if it changes nothing."""

    flags: Mapping[str, str | None] = field(default_factory=dict)  # None takes one out.
    mounts: tuple[Mount, ...] = ()
    unmounts: tuple[str, ...] = ()  # Volumes' names.

    def __bool__(self) -> bool:
        return bool(self.flags or self.mounts or self.unmounts)


def file_for(settings: ApiserverSettings, named: Path | None) -> Path:
    """The node's file that a rollout changes: the one in use, if the apiserver would see it being replaced."""
    in_use, flag = settings.file_of(ENCRYPTION_FLAG), settings.flags.get(ENCRYPTION_FLAG, "")
    # A file that is mounted on its own stays the old one, and k3s and RKE2 write theirs anew.
    alone = (mount := settings.mount_of(flag)) is not None and mount.host == in_use
    if in_use and not alone and in_use.parts[-2:] != ("cred", "encryption-config.json"):
        return in_use
    if named and named.absolute() != in_use:
        return named.absolute()
    if settings.maker in ("k3s", "rke2"):
        return Path("/etc/rancher", settings.maker, "kmsplugin-encryption.yaml")
    folder = settings.files[0].absolute().parent.parent if settings.files else Path("/etc/kubernetes")
    usual = folder / "enc/encryption.yaml"
    return usual.with_name("kmsplugin.yaml") if usual == in_use else usual


def socket_for(settings: ApiserverSettings, daemon: SocketAddress) -> SocketAddress:
    """The daemon's socket, as the apiserver must name it."""
    inside = None if daemon.abstract else settings.inside_path(Path(daemon.name))
    return SocketAddress(str(inside)) if inside else daemon


def flags_to_add(settings: ApiserverSettings, file: Path, daemon: SocketAddress) -> FlagChanges:
    """What the apiserver lacks to load `file` whenever it changes, and to call the daemon."""
    flags: dict[str, str | None] = {}
    mounts = []
    in_use = file == settings.file_of(ENCRYPTION_FLAG)
    inside = settings.flags[ENCRYPTION_FLAG] if in_use else str(settings.inside_path(file) or file)
    if not in_use:
        flags[ENCRYPTION_FLAG] = inside
    if not settings.reloads:
        flags[RELOAD_FLAG] = "true"
    if settings.host_path(inside) is None:
        mounts.append(Mount(file.parent, file.parent, _FILE_VOLUME, True, "Directory"))
    if not daemon.abstract and settings.host_socket(socket_for(settings, daemon).endpoint) is None:
        folder = Path(daemon.name).parent
        mounts.append(Mount(folder, folder, _SOCKET_VOLUME, False, "DirectoryOrCreate"))
    return FlagChanges(flags, tuple(mounts))


def flags_to_remove(settings: ApiserverSettings, endpoints: list[str], *, encrypts: bool) -> FlagChanges:
    """What can go once the file no longer names kmsplugin. `endpoints` are those of its other plugins."""
    paths = [address.name for address in map(socket_of, endpoints) if address]
    paths += [settings.flags[ENCRYPTION_FLAG]] if encrypts else []
    needed = [settings.mount_of(path) for path in paths]
    ours = (each for each in settings.mounts or () if each.name in (_SOCKET_VOLUME, _FILE_VOLUME))
    flags = {} if encrypts else {name: None for name in _FLAGS if name in settings.flags}
    return FlagChanges(flags, unmounts=tuple(each.name for each in ours if each not in needed))


def flags_to_keep(settings: ApiserverSettings, daemon: SocketAddress) -> FlagChanges:
    """What a manifest that kubeadm makes anew must have, to reach the same file and socket as this one."""
    paths = filter(
        None, (settings.flags.get(ENCRYPTION_FLAG), "" if daemon.abstract else socket_for(settings, daemon).name)
    )
    mounts = dict.fromkeys(filter(None, map(settings.mount_of, paths)))
    names = {each.name for each in settings.mounts or ()}
    return FlagChanges(
        {name: settings.flags.get(name) for name in _FLAGS},
        tuple(each for each in mounts if each.name != _KUBEADMS_OWN_VOLUME),
        tuple(name for name in (_SOCKET_VOLUME, _FILE_VOLUME) if name not in names),
    )


def instructions_for(settings: ApiserverSettings, change: FlagChanges) -> str:
    """The exact lines for an operator, where the settings cannot be edited."""
    flags = [f"{name}={value}" for name, value in change.flags.items() if value is not None]
    gone = [f"--{name}" for name, value in change.flags.items() if value is None]
    if gone or change.unmounts:
        volumes = (f"the volume {name}" for name in change.unmounts)
        return f"take {', '.join([*gone, *volumes])} out of {settings.source}, and restart the apiserver"
    if settings.maker in ("k3s", "rke2"):
        lines = {"kube-apiserver-arg+": flags}
        if change.mounts:
            lines["kube-apiserver-extra-mount+"] = [f"{each.host}:{each.inside}" for each in change.mounts]
        unit = "k3s" if settings.maker == "k3s" else "rke2-server"
        place = f"/etc/rancher/{settings.maker}/config.yaml.d/kmsplugin.yaml"
        text = "".join(
            f"\n{name}:" + "".join(f"\n- {goyaml.dump([each])[2:-1]}" for each in lines[name]) for name in lines
        )
        return f"add these lines to {place}, and run `systemctl restart {unit}`, on one server at a time:{text}"
    text = "".join(f"\n--{flag}" for flag in flags) + "".join(f"\na mount of {each.host}" for each in change.mounts)
    return f"give the apiserver this, beside what {settings.source} has, and restart it:{text}"


def mount_problems(node: Node, daemon: SocketAddress, endpoints: list[str]) -> Iterator[tuple[str, str]]:
    """Each problem with its fix. `endpoints` are those of the providers that mean the daemon."""
    settings = node.settings
    file = settings.flags.get(ENCRYPTION_FLAG)
    if file and settings.host_path(file) is None:
        yield f"{settings.source} does not mount {file}", _mount(Path(file).parent)
    if daemon.abstract:
        return
    socket = Path(daemon.name)
    for endpoint in endpoints:
        inside = socket_of(endpoint)
        if inside is None or settings.host_socket(endpoint) is None:
            yield (
                f"{settings.source} does not mount {socket.parent}, so the apiserver cannot reach the socket",
                _mount(socket.parent),
            )
        elif any(mount.host == socket for mount in settings.mounts or ()):
            yield (
                f"{settings.source} mounts the socket itself, but the daemon creates a new one at each start",
                _mount(socket.parent),
            )
        elif node.process and socket.exists() and not _sees(node.process.pid, inside.name, socket):
            yield (
                f"the running apiserver does not see {socket}; was its folder made again since it started?",
                "restart the apiserver",
            )


def _mount(folder: Path) -> str:
    return f"mount the folder {folder} in the apiserver's pod, as docs/kubeadm.md shows"


def _sees(pid: int, inside: str, socket: Path) -> bool:
    with contextlib.suppress(PermissionError):
        try:
            return Path(f"/proc/{pid}/root{inside}").samefile(socket)
        except FileNotFoundError:
            return False
    return True


def difference(now: ApiserverSettings, later: ApiserverSettings, daemon: SocketAddress) -> str | None:
    """How an apiserver with the `later` settings would fail to reach the file and the socket that it reaches now."""
    file, flag = now.file_of(ENCRYPTION_FLAG), later.flags.get(ENCRYPTION_FLAG)
    if flag is None:
        return f"has no --{ENCRYPTION_FLAG}" if file else None
    if later.file_of(ENCRYPTION_FLAG) != file:
        return f"names the EncryptionConfiguration {flag}, and the apiserver uses {file or 'none'}"
    if later.host_path(flag) is None:
        return f"does not mount {flag}"
    endpoint = socket_for(now, daemon).endpoint
    if now.host_socket(endpoint) not in (None, later.host_socket(endpoint)):
        return f"does not mount the folder of {daemon}"
    return None
