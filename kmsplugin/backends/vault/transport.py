"""HTTP to one server, with a limit on the whole time and size of each exchange.

It is http.client on a socket of our own. The timeouts of requests and urllib3 are for each read, so a reply that
drips never ends; and they add a millisecond to every call.
"""

import http.client
import io
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

MAX_REPLY_BYTES = 8 << 20


class NotSent(OSError):
    """No connection was made, so the server cannot have acted on the request. The cause is in `__cause__`."""


class TooLarge(OSError):
    """The reply is past the limit."""


@dataclass(frozen=True)
class Response:
    status: int
    location: str
    body: bytes = field(repr=False)


class _TimedSocket(io.RawIOBase):
    """The part of a socket that http.client uses. Every wait on it ends at one deadline."""

    def __init__(self, raw: socket.socket, deadline: float) -> None:
        self._raw, self._deadline = raw, deadline
        self._request = b""

    def sendall(self, data: bytes) -> None:
        self._request += data  # The head and the body leave together.

    def makefile(self, mode: str) -> io.BufferedReader:
        self._raw.settimeout(_left(self._deadline))
        self._raw.sendall(self._request)
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._raw.settimeout(_left(self._deadline))
        return self._raw.recv_into(buffer)

    def close(self) -> None:
        """The server decides whether the real socket is kept."""


class Server:
    """One address, and the connections to it that are kept open."""

    def __init__(self, address: str, tls: Callable[[], ssl.SSLContext]) -> None:
        self.address = address
        self._url = urlsplit(address)
        self._tls = tls
        self._idle: deque[socket.socket] = deque()

    def exchange(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None, deadline: float, *, reuse: bool
    ) -> Response:
        """Raises OSError. With `reuse`, a kept connection is tried first, so the request may arrive twice."""
        while True:
            kept = self._take_idle() if reuse else None
            raw = kept or self._connect(deadline)
            try:
                response, keep = self._exchange_on(raw, method, path, headers, body, deadline)
            except BaseException as error:
                raw.close()
                # Vault, or a balancer before it, may close a kept connection just as we use it.
                if kept and isinstance(error, ConnectionError | ssl.SSLEOFError):
                    continue
                if isinstance(error, http.client.HTTPException) and not isinstance(error, OSError):
                    raise OSError(0, "the answer is cut short, or is not HTTP") from None
                raise
            if keep:
                self._idle.append(raw)
            else:
                raw.close()
            return response

    def close(self) -> None:
        while raw := self._take_idle():
            raw.close()

    def _take_idle(self) -> socket.socket | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _exchange_on(
        self,
        raw: socket.socket,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None,
        deadline: float,
    ) -> tuple[Response, bool]:
        unix = self._url.scheme == "unix"
        connection = http.client.HTTPConnection("localhost")
        connection.sock = _TimedSocket(raw, deadline)
        host = "localhost" if unix else self._url.netloc
        connection.request(method, path if unix else self._url.path + path, body, {"Host": host, **headers})
        reply = connection.getresponse()
        if (reply.length or 0) > MAX_REPLY_BYTES or len(data := reply.read(MAX_REPLY_BYTES + 1)) > MAX_REPLY_BYTES:
            raise TooLarge
        if reply.length:
            raise http.client.IncompleteRead(b"")
        return Response(reply.status, reply.getheader("Location", ""), data), not reply.will_close

    def _connect(self, deadline: float) -> socket.socket:
        url, raw = self._url, None
        try:
            if url.scheme == "unix":
                raw = socket.socket(socket.AF_UNIX)
                raw.settimeout(_left(deadline))
                raw.connect(url.path)
                return raw
            context = self._tls() if url.scheme == "https" else None
            raw = socket.create_connection((url.hostname, url.port or (443 if context else 80)), _left(deadline))
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            raw.settimeout(_left(deadline))
            return context.wrap_socket(raw, server_hostname=url.hostname) if context else raw
        except OSError as error:
            if raw is not None:
                raw.close()
            raise NotSent from error


def _left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left
