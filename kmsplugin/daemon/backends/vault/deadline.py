"""Holds a urllib3 connection to one deadline for a whole exchange.

urllib3's own timeouts are for each read, and for each address of a name. So a reply that drips would never end, and a
first address that drops packets would leave no time for the second.
"""

import functools
import http.client
import io
import socket
import time
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from urllib3 import HTTPConnectionPool
from urllib3.connection import HTTPConnection


@dataclass
class Exchange:
    """What one request tells the connection that carries it, and what it learns from it. Times are time.monotonic."""

    deadline: float
    # A connection that was kept open may be dead without our knowing. Its answer must begin by this earlier time.
    kept_deadline: float
    unix_socket: str | None
    # Addresses that did not answer, which are tried last. It is shared by all exchanges with one server.
    silent: set[str]
    connection: Literal["kept", "connecting", "new"] = "kept"
    answered: bool = False

    def seconds_left(self) -> float:
        until = self.kept_deadline if self.connection == "kept" and not self.answered else self.deadline
        if (left := until - time.monotonic()) <= 0:
            raise TimeoutError
        return left


current: ContextVar[Exchange] = ContextVar("exchange")


@functools.cache
def with_deadline(pool: type[HTTPConnectionPool]) -> type[HTTPConnectionPool]:
    """The same kind of pool, with connections that follow the `current` exchange."""
    plain: Any = pool.ConnectionCls

    class Connection(plain):  # type: ignore[misc]
        def connect(self) -> None:
            current.get().connection = "connecting"
            super().connect()
            current.get().connection = "new"

        def response_class(self, sock: socket.socket, *arguments: Any, **options: Any) -> http.client.HTTPResponse:
            response = http.client.HTTPResponse(sock, *arguments, **options)
            response.fp = io.BufferedReader(_Reader(sock, response.fp.detach()))
            return response

        def _new_conn(self) -> socket.socket:
            # A SOCKS connection has its own way of dialling.
            sock = _dial(self.host, self.port) if plain._new_conn is HTTPConnection._new_conn else super()._new_conn()
            sock.settimeout(current.get().seconds_left())
            return sock

    return type(pool.__name__, (pool,), {"ConnectionCls": Connection})


class _Reader(io.RawIOBase):
    """Gives each read only the time that is left."""

    def __init__(self, sock: socket.socket, raw: Any) -> None:
        self._socket, self._raw, self._exchange = sock, raw, current.get()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._socket.settimeout(self._exchange.seconds_left())
        count: int = self._raw.readinto(buffer)
        self._exchange.answered |= count > 0
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()


def _dial(host: str, port: int) -> socket.socket:
    """As Go does, it shares the time among the name's addresses."""
    exchange = current.get()
    targets: list[tuple[int, Any]] = [(socket.AF_UNIX, exchange.unix_socket)]
    if exchange.unix_socket is None:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        targets = sorted(((each[0], each[4]) for each in found), key=lambda each: str(each[1]) in exchange.silent)
    for tried, (family, address) in enumerate(targets):
        sock = None
        try:
            sock = socket.socket(family)
            sock.settimeout(exchange.seconds_left() / (len(targets) - tried))
            sock.connect(address)
        except OSError as error:
            failure = error
            exchange.silent.add(str(address))
            if sock is not None:
                sock.close()
            continue
        exchange.silent.discard(str(address))
        if family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock
    raise failure
