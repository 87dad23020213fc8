"""The flags and mounts with which an apiserver reaches its EncryptionConfiguration and the daemon's socket."""

import contextlib
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.codes import Code
from kmsplugin.tool.encryption.endpoint import socket_of
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.node.find import KUBESPRAYS_FILE, Node
from kmsplugin.tool.node.rancher import Distribution
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG, RELOAD_FLAG, ApiserverSettings, Mount

_SOCKET_VOLUME, _FILE_VOLUME = "kmsplugin", "kmsplugin-config"
_KUBEADMS_OWN_VOLUME = "k8s-certs"
# The files that k3s and RKE2, Kubespray and kOps read back or write anew.
_INSTALLERS_OWN = ("/cred/encryption-config.json", f"/{KUBESPRAYS_FILE}", "/kube-apiserver/encryptionconfig.yaml")
_FLAGS = (ENCRYPTION_FLAG, RELOAD_FLAG)


@dataclass(frozen=True)
class FlagChanges:
    """A change to an apiserver's settings. It is false if it changes nothing."""

    flags: Mapping[str, str | None] = field(default_factory=dict)  # None takes one out.
    mounts: tuple[Mount, ...] = ()
    unmounts: tuple[str, ...] = ()  # Volumes' names.

    def __bool__(self) -> bool:
        return bool(self.flags or self.mounts or self.unmounts)


def file_for(settings: ApiserverSettings, named: Path | None, *, keep_in_use: bool = False) -> Path:
    """The node's file that a rollout changes: the one in use, if we may replace it and the apiserver would notice."""
    in_use = settings.file_of(ENCRYPTION_FLAG)
    if in_use and not (_mounted_alone(settings) or keep_in_use or str(in_use).endswith(_INSTALLERS_OWN)):
        return in_use
    if named and named.absolute() != in_use:
        return named.absolute()
    if settings.maker == "k3s" or settings.maker == "rke2":
        return Distribution(settings.maker).encryption_file
    folder = settings.files[0].absolute().parent.parent if settings.files else Path("/etc/kubernetes")
    usual = folder / "enc/encryption.yaml"
    return usual.with_name("kmsplugin.yaml") if usual == in_use else usual


def _mounted_alone(settings: ApiserverSettings) -> Path | None:
    """The EncryptionConfiguration, if its mount is of the file itself. A pod keeps such a file when it is replaced."""
    in_use, mount = settings.file_of(ENCRYPTION_FLAG), settings.mount_of(settings.flags.get(ENCRYPTION_FLAG, ""))
    return in_use if mount and mount.host == in_use else None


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


def mount_problems(node: Node, daemon: SocketAddress, endpoints: list[str]) -> Iterator[Finding]:
    """`endpoints` are those of the providers that mean the daemon."""
    settings = node.settings
    file = settings.flags.get(ENCRYPTION_FLAG)
    if file and settings.host_path(file) is None:
        yield _problem(f"{settings.source} does not mount {file}", _mount(Path(file).parent), Code.NOT_MOUNTED)
    elif (alone := _mounted_alone(settings)) and node.process and not _sees(node.process.pid, str(file), alone):
        yield _problem(
            f"{alone} is mounted on its own, and the running apiserver does not see it as it is now",
            "run `kmsplugin enable`, which mounts a folder in its place",
        )
    yield from access_problems(settings, settings.file_of(ENCRYPTION_FLAG), daemon if endpoints else None)
    if daemon.abstract:
        return
    socket = Path(daemon.name)
    for endpoint in endpoints:
        inside = socket_of(endpoint)
        if inside is None or settings.host_socket(endpoint) is None:
            yield _problem(
                f"{settings.source} does not mount {socket.parent}, so the apiserver cannot reach the socket",
                _mount(socket.parent),
                Code.NOT_MOUNTED,
            )
        elif any(mount.host == socket for mount in settings.mounts or ()):
            yield _problem(
                f"{settings.source} mounts the socket itself, but the daemon creates a new one at each start",
                _mount(socket.parent),
            )
        elif node.process and socket.exists() and not _sees(node.process.pid, inside.name, socket):
            yield _problem(
                f"the running apiserver does not see {socket}; was its folder made again since it started?",
                "restart the apiserver",
            )


def access_problems(settings: ApiserverSettings, file: Path | None, daemon: SocketAddress | None) -> Iterator[Finding]:
    """For an apiserver that does not run as root."""

    def lacks(path: Path, right: int) -> bool:
        with contextlib.suppress(OSError):
            info = path.stat()
            shift = 6 if info.st_uid == settings.user else 3 if info.st_gid in settings.groups else 0
            return info.st_mode >> shift & right != right
        return False

    if not settings.user:
        return
    who, group = f"the apiserver runs as user {settings.user}, who may not", settings.groups[0]
    if file and (lacks(file, os.R_OK) or lacks(file.parent, os.X_OK)):
        paths = shlex.join([str(file.parent), str(file)])
        yield _problem(f"{who} read {file}", f"run `chgrp {group} {paths} && chmod g+rX {paths}`")
    if (
        daemon
        and not daemon.abstract
        and (lacks(Path(daemon.name), os.W_OK) or lacks(Path(daemon.name).parent, os.X_OK))
    ):
        yield _problem(
            f"{who} use the socket {daemon}",
            f"set socket_group = {group} in the daemon's config, give the socket's folder mode 755, and restart the "
            "daemon; docs/daemon.md#the-systemd-unit has the drop-in that its unit needs for that",
        )


def _problem(message: str, fix: str, code: Code = Code.NONE) -> Finding:
    return Finding("failed", "seen", message, fix, code=code)


def _mount(folder: Path) -> str:
    return f"mount the folder {folder} in the apiserver's pod, as deploy/new-cluster/kubeadm.yaml shows"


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
