"""systemd's notification protocol: plain datagrams to NOTIFY_SOCKET."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable

from kmsplugin.daemon.server.logs import log


def notify(message: str) -> None:
    name = os.environ.get("NOTIFY_SOCKET")
    if not name:
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
            sender.sendto(message.encode(), "\0" + name[1:] if name.startswith("@") else name)
    except OSError as error:
        log.warning(f"cannot notify systemd: {error.strerror}", extra={"event": "systemd"})


async def feed_watchdog(answers: Callable[[float], Awaitable[bool]]) -> None:
    """Feeds it only while the socket really answers."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    if not microseconds.isdecimal() or os.environ.get("WATCHDOG_PID", str(os.getpid())) != str(os.getpid()):
        return
    pause = int(microseconds) / 4e6
    while pause:
        if await answers(pause):
            notify("WATCHDOG=1")
        else:
            log.error("the socket does not answer, so the watchdog is not fed", extra={"event": "systemd"})
        await asyncio.sleep(pause)
