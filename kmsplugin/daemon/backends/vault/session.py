"""The `requests` session that hvac uses for one of Vault's addresses."""

import functools
import os
import secrets
import socket
import ssl
from pathlib import Path
from typing import Any, Self, cast

import requests
import urllib3
from urllib3.connection import HTTPConnection

from kmsplugin import __version__
from kmsplugin.daemon import proxy, tls
from kmsplugin.daemon.config.schema import VaultConfig
from kmsplugin.daemon.errors import Unavailable
from kmsplugin.daemon.files import read_secret

UNIX_URL = "http://localhost"  # Stands for a unix socket.
# Vault has not acted on a request that got one of the first answers. With the others, it may have.
NOT_ACTED_ON = (412, 429, 502, 503)
_MAY_HAVE_ACTED = (500, 504)


class PlainRedirect(requests.RequestException):
    """A server that was reached over TLS has redirected to plain HTTP."""


class _Retry(urllib3.Retry):
    def increment(self, *arguments: Any, **options: Any) -> Self:
        """Tries again on a new connection, which a balancer may lead to another node, and reads no error page."""
        retry = super().increment(*arguments, **options)
        if response := options.get("response"):
            response.close()
        return retry


class _UnixConnection(HTTPConnection):
    def __init__(self, *arguments: Any, path: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._socket_path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout if isinstance(self.timeout, float) else None)
        self.sock.connect(self._socket_path)


class _UnixPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _UnixConnection


class _Pool(requests.adapters.HTTPAdapter):
    """Takes its TLS settings and its proxy from the config alone."""

    def __init__(self, address: str, config: VaultConfig, retry: urllib3.Retry) -> None:
        super().__init__(max_retries=retry)
        self._address, self._size = address, config.max_calls + 2  # The refresh has two calls of its own.
        self._manager = functools.cache(functools.partial(_new_manager, config, self._size))
        self._unix = _UnixPool("localhost", maxsize=self._size, path=address.removeprefix("unix://"))
        self.used: set[urllib3.HTTPConnectionPool] = {self._unix}

    def get_connection_with_tls_context(self, request: Any, *_: Any, **__: Any) -> urllib3.HTTPConnectionPool:
        if self._address.startswith("unix:") and request.url.startswith(f"{UNIX_URL}/"):
            return self._unix
        if self._address.startswith("https:") and not request.url.startswith("https:"):
            raise PlainRedirect
        pool = self._manager(request.url.startswith("https:")).connection_from_url(request.url)
        self.used.add(pool)
        return pool

    def cert_verify(self, *_: Any, **__: Any) -> None:
        """The pool's TLS context verifies. requests would add the CAs that it ships to that context."""

    def add_headers(self, request: Any, **_: Any) -> None:
        """A caching Vault Proxy answers a login that it has seen from memory, even with a revoked token."""
        request.headers["X-Kmsplugin-Request"] = secrets.token_hex(8)

    def build_response(self, request: Any, raw: Any) -> requests.Response:
        response = super().build_response(request, raw)
        if response.is_redirect:
            # As the vault command does, repeat the same request. requests would also read this body, with no limit.
            response.status_code = 307
            raw.close()
        return response


def new_session(address: str, config: VaultConfig, *, repeatable: bool) -> requests.Session:
    """It reads the certificate and header files anew, and nothing from the environment."""
    statuses = NOT_ACTED_ON + _MAY_HAVE_ACTED if repeatable else NOT_ACTED_ON
    retry = _Retry(
        connect=1,
        read=False,
        other=0,
        status=2,
        status_forcelist=statuses,
        allowed_methods=None,
        backoff_factor=0.1,
        raise_on_status=False,
        respect_retry_after_header=False,
    )
    session, pool = requests.Session(), _Pool(address, config, retry)
    session.trust_env, session.stream, session.max_redirects = False, True, 3
    session.mount("http://", pool)
    session.mount("https://", pool)
    if config.proxy and not address.startswith("unix:"):
        session.proxies = {"all": config.proxy}
    session.headers.update({"User-Agent": f"kmsplugin/{__version__}", "Accept-Encoding": "identity"})
    for name, file in config.header_files.items():
        session.headers[name] = read_secret(file, f"the file of header {name},").value.encode()
    return session


def has_idle_connection(session: requests.Session) -> bool:
    """Whether the next request may go out on a connection that is open already."""
    for idle in filter(None, [pool.pool for pool in cast(_Pool, session.adapters["http://"]).used.copy()]):
        with idle.mutex:
            if any(connection and connection.is_connected for connection in idle.queue):
                return True
    return False


def _new_manager(config: VaultConfig, size: int, secure: bool) -> urllib3.PoolManager:
    options: dict[str, Any] = {"maxsize": size}
    if (config.proxy or "").startswith("https:"):
        options["proxy_ssl_context"] = options["ssl_context"] = _tls_context(config)
    elif secure:
        options["ssl_context"] = _tls_context(config)
    if secure and config.tls_server_name:
        options["server_hostname"] = config.tls_server_name
    return proxy.pool_manager(config.proxy, **options)


def _tls_context(config: VaultConfig) -> ssl.SSLContext:
    ca_file = config.ca_file or (Path(named) if (named := os.environ.get("VAULT_CACERT")) else None)
    pair = [tls.Pem.read(file, setting, Unavailable) for setting, file in config.client_pair.items()]
    ca = tls.Pem.read(ca_file, "CA file", Unavailable) if ca_file else None
    return tls.client_context(ca, (pair[0], pair[1]) if pair else None, Unavailable)
