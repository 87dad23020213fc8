"""The socket, and what the daemon behind it says."""

import stat
from collections.abc import Iterator
from pathlib import Path

from kmsplugin.address import SocketAddress
from kmsplugin.client import NotConnected
from kmsplugin.core.errors import KmsError
from kmsplugin.core.keyadmin import Finding
from kmsplugin.core.messages import missing_key
from kmsplugin.core.report import Report


def check_daemon(address: SocketAddress, report: Report | KmsError, key_id: str | None) -> Iterator[Finding]:
    yield from _check_socket(address)
    if isinstance(report, KmsError):
        # No daemon is how a node looks before the first start. One that is there and silent is a fault.
        absent = isinstance(report, NotConnected)
        yield Finding("warning" if absent else "failure", "daemon", str(report), "start or restart kmsplugin")
        return
    for backend in report.backends:
        if backend.state != "ok":
            yield Finding(
                "failure" if backend.state == "failed" else "warning",
                "daemon",
                f"{backend.name} is {backend.state}: {backend.cause}",
                "if the backend passed above, the daemon's user or environment differs from yours",
            )
    missing = list(map(missing_key, report.missing_key_ids))
    for message in missing:
        mend = "give this node that key: import the newest keyring, put its backend back, or undo its retirement"
        yield Finding("failure", "daemon", message, mend)
    for warning in report.warnings:
        if warning not in missing:
            yield Finding("warning", "daemon", warning, "see the daemon's log")
    if key_id and report.key_id not in ("", key_id):
        message = f"it writes with {report.key_id}, and this config gives {key_id}"
        yield Finding("warning", "daemon", message, "reload the daemon")
    elif report.state == "ok":
        yield Finding("ok", "daemon", f"serves {report.key_id} on {address}")


def _check_socket(address: SocketAddress) -> Iterator[Finding]:
    if address.abstract:
        message = "an abstract socket has no permissions, so any process on the host's network can decrypt"
        yield Finding("warning", "socket", message, "set `socket` to a path")
        return
    path = Path(address.name)
    try:
        folder_mode = path.parent.stat().st_mode
        if folder_mode & stat.S_IWOTH:
            message = f"every user can make files in {path.parent}, and so pose as the daemon while it is down"
            yield Finding("warning", "socket", message, "put the socket in a folder of its own")
        mode = path.lstat().st_mode
    except OSError:
        return
    if not stat.S_ISSOCK(mode):
        yield Finding("failure", "socket", f"{path} is not a socket", "move it away, or choose another path")
    elif mode & stat.S_IWOTH:
        yield Finding("failure", "socket", f"every user can decrypt through {path}", "restart the daemon")
