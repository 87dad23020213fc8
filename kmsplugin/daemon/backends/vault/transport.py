"""HTTP to one server, with a limit on the whole time and size of each exchange.

The timeouts of requests, urllib3 and http.client are for each read, so a reply that drips never ends; and their
parsing is a good part of what a miss costs. So llhttp parses the replies, from a socket of our own.
"""

import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import httptools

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


class _Collector:
    """Takes the parser's callbacks for one reply."""

    def __init__(self) -> None:
        self.parser = httptools.HttpResponseParser(self)
        self.chunks: list[bytes] = []
        self.location = b""
        self.status = 0
        self.framed = self.complete = self.keep = False

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        self.framed |= name in (b"content-length", b"transfer-encoding")
        if name == b"location":
            self.location = value

    def on_headers_complete(self) -> None:
        self.status, self.keep = self.parser.get_status_code(), self.parser.should_keep_alive()

    def on_body(self, chunk: bytes) -> None:
        self.chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.complete = self.status >= 200


class Server:
    """One address, and the connections to it that are kept open."""

    def __init__(self, address: str, tls: Callable[[], ssl.SSLContext]) -> None:
        self.address = address
        self._url = urlsplit(address)
        unix = self._url.scheme == "unix"
        self._host = "localhost" if unix else self._url.netloc.encode("idna").decode()
        self._prefix = "" if unix else self._url.path
        self._tls = tls
        self._idle: deque[socket.socket] = deque()

    def exchange(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes | None, deadline: float, *, reuse: bool
    ) -> Response:
        """Raises OSError. With `reuse`, a kept connection is tried first, so the request may arrive twice."""
        # Callers give a path and headers that are already printable ASCII.
        lines = [f"{method} {self._prefix}{path} HTTP/1.1", f"Host: {self._host}", *map(": ".join, headers.items())]
        lines += [] if body is None else [f"Content-Length: {len(body)}"]
        request = "\r\n".join([*lines, "", ""]).encode("ascii") + (body or b"")
        while True:
            kept = self._take_idle() if reuse else None
            raw = kept or self._connect(deadline)
            try:
                response, keep = self._exchange_on(raw, request, deadline)
            except BaseException as error:
                raw.close()
                # Vault, or a balancer before it, may close a kept connection just as we use it.
                if kept and isinstance(error, ConnectionError | ssl.SSLEOFError):
                    continue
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

    def _exchange_on(self, raw: socket.socket, request: bytes, deadline: float) -> tuple[Response, bool]:
        raw.settimeout(_left(deadline))
        raw.sendall(request)
        reply, size = _Collector(), 0
        while not reply.complete:
            raw.settimeout(_left(deadline))
            if not (data := raw.recv(1 << 16)):
                if reply.status and not reply.framed:
                    break  # The end of the connection is the end of such a reply.
                raise ConnectionResetError(0, "the connection was closed before the answer was whole")
            if (size := size + len(data)) > MAX_REPLY_BYTES:
                raise TooLarge
            try:
                reply.parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                raise OSError(0, "the answer is not HTTP") from None
        return Response(reply.status, reply.location.decode("latin-1"), b"".join(reply.chunks)), reply.keep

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
