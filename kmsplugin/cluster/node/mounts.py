"""Whether the apiserver can see its EncryptionConfiguration and the daemon's socket."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from kmsplugin.address import SocketAddress
from kmsplugin.cluster.node.find import Node
from kmsplugin.cluster.node.settings import ENCRYPTION_FLAG


def mount_problems(node: Node, daemon: SocketAddress, endpoints: list[str]) -> Iterator[tuple[str, str]]:
    """Each problem with its cure. `endpoints` are those of the providers that mean the daemon."""
    settings = node.settings
    file = settings.flags.get(ENCRYPTION_FLAG)
    if file and settings.host_path(file) is None:
        yield f"{settings.source} does not mount {file}", _mount(Path(file).parent)
    if daemon.abstract:
        return
    socket = Path(daemon.name)
    for endpoint in endpoints:
        inside = SocketAddress.from_endpoint(endpoint)
        if inside is None or settings.host_socket(endpoint) is None:
            yield (
                f"{settings.source} does not mount {socket.parent}, so the socket is out of reach",
                _mount(socket.parent),
            )
        elif any(mount.host == socket for mount in settings.mounts or ()):
            yield f"{settings.source} mounts the socket itself, which is made anew at each start", _mount(socket.parent)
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
