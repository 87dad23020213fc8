"""Carries requests to one address with urllib3, and says which hop failed."""

import http.client
import logging
import os
import re
import ssl
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
import urllib3

from kmsplugin import __version__
from kmsplugin.daemon import proxy, tls
from kmsplugin.daemon.backends.vault import deadline
from kmsplugin.daemon.backends.vault.reply import Reply
from kmsplugin.daemon.config.schema import CertAuth, VaultConfig
from kmsplugin.daemon.errors import Unavailable, printable
from kmsplugin.daemon.files import read_secret

_MAX_REPLY_BYTES = 8 << 20
# Seconds after which all connections are replaced. A firewall forgets idle ones without a word, and a TCP balancer
# leaves busy ones on a node that it has taken out.
_CONNECTION_LIFE = 45.0

# Its warnings quote parts of a reply.
logging.getLogger("urllib3").setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class Request:
    """Unless it is `repeatable`, no server gets it once one may have acted on it."""

    method: str
    path: str
    body: Mapping[str, object] | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    repeatable: bool = True


class NoReply(Exception):
    def __init__(self, cause: str, *, sent: bool) -> None:
        self.cause, self.sent = cause, sent


class _Pools(NamedTuple):
    """The open connections, and what was read from files for them."""

    manager: urllib3.PoolManager
    headers: dict[str, str]
    expires: float


class Server:
    """One address, and the connections to it that are kept open."""

    def __init__(self, address: str, config: VaultConfig) -> None:
        self.address = address
        self._config = config
        self._unix_socket = address.removeprefix("unix://") if address.startswith("unix:") else None
        self._url, self._proxy = ("http://localhost", None) if self._unix_socket else (address, config.proxy)
        self._name = address + proxy.through(self._proxy)
        self._lock = threading.Lock()
        self._pools: _Pools | None = None
        self._silent: set[str] = set()
        self._last_seconds = 0.0

    def ask(self, request: Request, until: float) -> Reply:
        """Ends by `until`, or raises NoReply. What fails on a kept connection is asked once more on a new one."""
        if not request.repeatable:
            self.close()
        seconds, repeated = until - time.monotonic(), False
        patience = max(min(seconds / 3, 1), 2 * self._last_seconds)
        while True:
            pools, started = self._current_pools(), time.monotonic()
            kept_until = until if repeated else min(until, started + patience)
            exchange = deadline.Exchange(until, kept_until, self._unix_socket, self._silent)
            try:
                reply = self._exchange(pools, request, exchange)
            except (urllib3.exceptions.HTTPError, OSError) as error:
                self._discard(pools)
                if repeated or exchange.connection != "kept" or exchange.answered or not request.repeatable:
                    raise NoReply(self._explain(error, seconds), sent=exchange.connection != "connecting") from None
            else:
                self._last_seconds = time.monotonic() - started
                if reply.wrong_node:
                    # Behind a balancer, a new connection may lead to another node.
                    self._discard(pools)
                if repeated or exchange.connection != "kept" or not reply.wrong_node or not request.repeatable:
                    return reply
            repeated = True

    def close(self) -> None:
        """It can be used again. New connections read the certificate and header files anew."""
        if pools := self._pools:
            self._discard(pools)

    def _exchange(self, pools: _Pools, request: Request, exchange: deadline.Exchange) -> Reply:
        deadline.current.set(exchange)
        response = pools.manager.urlopen(
            request.method,
            self._url + request.path,
            body=None if request.body is None else msgspec.json.encode(request.body),
            headers={**pools.headers, **request.headers},
            timeout=max(exchange.deadline - time.monotonic(), 0.001),
            retries=False,
            redirect=False,
            preload_content=False,
        )
        body = bytearray()
        for chunk in response.stream(decode_content=False):
            body += chunk
            if len(body) > _MAX_REPLY_BYTES:
                response.close()
                raise NoReply(f"the answer from {self._name} is over {_MAX_REPLY_BYTES >> 20} MiB", sent=True)
        return Reply.of(response.status, response.headers, bytes(body), self._name)

    def _current_pools(self) -> _Pools:
        with self._lock:
            if self._pools is None or time.monotonic() > self._pools.expires:
                self._pools = _Pools(self._new_manager(), _headers(self._config), time.monotonic() + _CONNECTION_LIFE)
            return self._pools

    def _discard(self, pools: _Pools) -> None:
        """urllib3 closes the connections once no request is using their pool."""
        with self._lock:
            if self._pools is pools:
                self._pools = None

    def _new_manager(self) -> urllib3.PoolManager:
        # The refresh has two calls of its own.
        options: dict[str, Any] = {"maxsize": self._config.max_calls + 2}
        tls_proxy = (self._proxy or "").startswith("https:")
        if self._url.startswith("https:") or tls_proxy:
            options["ssl_context"] = context = _tls_context(self._config)
            options |= {"proxy_ssl_context": context} if tls_proxy else {}
        if self._url.startswith("https:") and self._config.tls_server_name:
            options["server_hostname"] = self._config.tls_server_name
        manager: Any = proxy.pool_manager(self._proxy, **options)
        manager.pool_classes_by_scheme = {
            scheme: deadline.with_deadline(pool) for scheme, pool in manager.pool_classes_by_scheme.items()
        }
        return manager  # type: ignore[no-any-return]

    def _explain(self, error: BaseException, seconds: float) -> str:
        while isinstance(error, urllib3.exceptions.HTTPError) and (inner := error.__cause__ or error.__context__):
            error = inner
        if isinstance(error, ssl.SSLCertVerificationError):
            setting = "tls_server_name" if "mismatch" in error.verify_message else "ca_file"
            return f"untrusted certificate at {self._name} ({error.verify_message}); check {setting}"
        if isinstance(error, TimeoutError):
            return f"no answer from {self._name} in {round(seconds, 1):g}s"
        if isinstance(error, ssl.SSLError):
            ours = re.search("ALERT_.*(CERTIFICATE|UNKNOWN_CA)", error.reason or "")
            settings = "client_cert_file" if ours else "the scheme and the certificate files"
            return f"TLS with {self._name} failed ({error.reason}); check {settings}"
        if isinstance(error, http.client.RemoteDisconnected | urllib3.exceptions.IncompleteRead):
            cause = "the connection was closed before the answer was whole"
        elif isinstance(error, OSError):
            cause = error.strerror or str(error)[:100]
        else:
            cause = "the answer is not HTTP"
        return f"cannot reach {self._name}: {printable(cause)}"


def _headers(config: VaultConfig) -> dict[str, str]:
    # Vault Proxy can be set to refuse requests without X-Vault-Request, which a web page cannot send.
    headers = {"Content-Type": "application/json", "User-Agent": f"kmsplugin/{__version__}", "X-Vault-Request": "true"}
    if namespace := config.namespace if config.namespace is not None else os.environ.get("VAULT_NAMESPACE"):
        headers["X-Vault-Namespace"] = quote(namespace.strip())
    for name, file in config.header_files.items():
        # http.client writes a header as Latin-1, so this sends the file's own bytes.
        headers[name] = read_secret(file, f"the file of header {name},").value.encode().decode("latin-1")
    return headers


def _tls_context(config: VaultConfig) -> ssl.SSLContext:
    ca_file = config.ca_file or (Path(named) if (named := os.environ.get("VAULT_CACERT")) else None)
    files = {"client_cert_file": config.client_cert_file, "client_key_file": config.client_key_file}
    if isinstance(config.auth, CertAuth):
        files = {"cert_file": config.auth.cert_file, "key_file": config.auth.key_file}
    pair = [tls.Pem.read(file, setting, Unavailable) for setting, file in files.items() if file]
    ca = tls.Pem.read(ca_file, "CA file", Unavailable) if ca_file else None
    return tls.client_context(ca, (pair[0], pair[1]) if pair else None, Unavailable)
