"""Requests to a Vault cluster, with nothing taken from the environment unasked."""

import os
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, urlsplit

import msgspec

from kmsplugin.daemon import tls
from kmsplugin.daemon.backends.vault.reply import Reply
from kmsplugin.daemon.backends.vault.transport import MAX_REPLY_BYTES, NotSent, Server, TooLarge
from kmsplugin.daemon.config.schema import CertAuth, VaultConfig
from kmsplugin.daemon.errors import Busy, ConfigError, Unavailable, printable

_RETRY_PAUSES = (0.05, 0.25)
_MOST_REDIRECTS = 3
_MOST_LEADERS = 16


@dataclass(frozen=True)
class Request:
    """A POST if it has a body, else a GET. Unless `repeatable`, no server gets it once one may have acted on it."""

    path: str
    body: Mapping[str, object] | None = field(default=None, repr=False)
    repeatable: bool = True
    headers: Mapping[str, str] = field(default_factory=dict)


class _NoReply(Exception):
    def __init__(self, error: Unavailable, *, sent: bool) -> None:
        self.error, self.sent = error, sent


class Connection:
    """Stays with one of the configured servers for as long as it works, and then tries the others."""

    def __init__(self, config: VaultConfig) -> None:
        given = config.address or os.environ.get("VAULT_ADDR", "")
        self.addresses = [_address(each) for each in ([given] if isinstance(given, str) else given)]
        self.timeout = float(config.timeout)
        namespace = config.namespace if config.namespace is not None else os.environ.get("VAULT_NAMESPACE")
        # Vault Proxy can be set to refuse requests without the second, which a web page cannot send.
        self._headers = {"Content-Type": "application/json", "X-Vault-Request": "true"}
        self._headers |= {"X-Vault-Namespace": quote(namespace.strip())} if namespace else {}
        self._ca_file = config.ca_file or (Path(named) if (named := os.environ.get("VAULT_CACERT")) else None)
        self._cert = config.auth if isinstance(config.auth, CertAuth) else None
        if self._cert and not all(address.startswith("https:") for address in self.addresses):
            raise ConfigError("a cert login needs an https:// Vault address")
        self._servers = [Server(address, self._tls) for address in self.addresses]
        self._leaders: dict[str, Server] = {}  # Those that standbys have redirected to.
        self._current = 0

    def send(self, request: Request, token: str | None) -> Reply:
        """Ends within the timeout. Raises Unavailable if no server answered."""
        deadline = time.monotonic() + self.timeout
        headers = {**self._headers, **request.headers, **({"X-Vault-Token": token} if token else {})}
        for pause in _RETRY_PAUSES if request.repeatable else ():
            reply = self._ask_each(request, headers, deadline)
            if not reply.transient or time.monotonic() + 2 * pause > deadline:
                return reply
            time.sleep(pause)
        return self._ask_each(request, headers, deadline)

    def close(self) -> None:
        """It can be used again. New connections read the certificate files anew."""
        for server in (*self._servers, *self._leaders.values()):
            server.close()

    def _ask_each(self, request: Request, headers: Mapping[str, str], deadline: float) -> Reply:
        first, count = self._current, len(self._servers)
        replies, errors = list[Reply](), list[Unavailable]()
        for tried in range(count):
            at, now = (first + tried) % count, time.monotonic()
            try:
                # A server that hangs gets only its share of the time, so that the call can still reach another.
                reply = self._ask(self._servers[at], request, headers, now + (deadline - now) / (count - tried))
            except _NoReply as failure:
                errors.append(failure.error)
                if failure.sent and not request.repeatable:
                    break
                continue
            if not reply.servers_fault or not request.repeatable:
                self._current = at
                return reply
            if reply.transient and not replies:
                self._current = at  # It is alive, which those before it are not.
            replies.append(reply)
        busy = any(isinstance(error, Busy) for error in errors)
        if replies and not busy:
            return max(replies, key=lambda reply: reply.transient)
        raise (Busy if busy else Unavailable)("; ".join(dict.fromkeys(map(str, errors))))

    def _ask(self, server: Server, request: Request, headers: Mapping[str, str], deadline: float) -> Reply:
        method, body = ("GET", None) if request.body is None else ("POST", msgspec.json.encode(request.body))
        path, timeout = f"/v1/{quote(request.path)}", deadline - time.monotonic()
        for redirects in range(_MOST_REDIRECTS + 1):
            try:
                response = server.exchange(method, path, headers, body, deadline, reuse=request.repeatable)
            except OSError as error:
                # Standbys go on pointing to a dead leader until they have elected another.
                kind = Busy if redirects else Unavailable
                failure = kind(_explain(error, server.address, timeout))
                raise _NoReply(failure, sent=not isinstance(error, NotSent)) from None
            if response.status not in (301, 302, 307, 308):
                return Reply.of(response, server.address if redirects or self._servers[1:] else "")
            server, path = self._redirected(server, response.location)
        raise _NoReply(Busy(f"{server.address} redirects again and again"), sent=False)

    def _redirected(self, standby: Server, location: str) -> tuple[Server, str]:
        try:
            url = urlsplit(location)
            address = _address(f"{url.scheme}://{url.netloc}")
            path = quote(url.path, safe="/%")
        except (ValueError, ConfigError):
            raise _NoReply(Unavailable(f"{standby.address} redirects to no usable address"), sent=False) from None
        if standby.address.startswith("https:") and url.scheme != "https":
            problem = f"{standby.address} redirects to plain HTTP; correct Vault's api_addr"
            raise _NoReply(Unavailable(problem), sent=False)
        if len(self._leaders) > _MOST_LEADERS:
            self._leaders = {}
        return self._leaders.setdefault(address, Server(address, self._tls)), path

    def _tls(self) -> ssl.SSLContext:
        ca, pair = tls.Pem.read(self._ca_file, "CA file", Unavailable) if self._ca_file else None, None
        if self._cert is not None:
            cert = tls.Pem.read(self._cert.cert_file, "cert_file", Unavailable)
            pair = cert, tls.Pem.read(self._cert.key_file, "key_file", Unavailable)
        return tls.client_context(ca, pair, Unavailable)


def _explain(error: BaseException, address: str, timeout: float) -> str:
    error = error.__cause__ if isinstance(error, NotSent) and error.__cause__ else error
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"untrusted certificate at {address} ({error.verify_message}); check ca_file"
    if isinstance(error, TimeoutError):
        return f"no answer from {address} in {round(timeout, 1):g}s"
    if isinstance(error, TooLarge):
        return f"the answer from {address} is over {MAX_REPLY_BYTES >> 20} MiB"
    if isinstance(error, ssl.SSLError):
        return f"TLS with {address} failed ({error.reason}); check the scheme and the certificate files"
    return f"cannot reach {address}: {printable(str(getattr(error, 'strerror', None) or type(error).__name__))}"


def _address(text: str) -> str:
    if not text:
        raise ConfigError("a vault backend needs `address`, or VAULT_ADDR in the environment")
    try:
        parts = urlsplit(text.strip())
        sound = bool(parts.scheme in ("http", "https") and parts.hostname and parts.hostname.encode("idna"))
        sound = (sound and parts.port != 0) or (parts.scheme == "unix" and not parts.netloc and parts.path[:1] == "/")
    except ValueError:
        sound = False
    if not sound or "@" in parts.netloc or parts.query or parts.fragment or not parts.geturl().isprintable():
        raise ConfigError("a vault backend's `address` must look like https://vault.example.com:8200 or unix:///path")
    if parts.scheme == "unix":
        return f"unix://{parts.path}"
    # The API's own prefix is often copied along from a curl line.
    return f"{parts.scheme}://{parts.netloc}{quote(parts.path.rstrip('/').removesuffix('/v1'), safe='/%')}"
