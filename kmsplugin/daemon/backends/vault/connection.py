"""Requests to a Vault cluster: which server is asked, and when it is asked again."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import quote, urlsplit

import hvac.adapters

from kmsplugin.daemon import proxy
from kmsplugin.daemon.backends.vault.reply import Reply
from kmsplugin.daemon.backends.vault.transport import NoReply, Request, Server
from kmsplugin.daemon.config.schema import CertAuth, VaultConfig
from kmsplugin.daemon.errors import Busy, ConfigError, Unavailable

_RETRY_PAUSES = (0.05, 0.25)
_MOST_REDIRECTS = 3
_MOST_LEADERS = 16


class Adapter(hvac.adapters.Adapter):  # type: ignore[misc]
    """Takes the calls that hvac makes, and gives hvac's caller a Reply.

    hvac's own adapter would take a token and a proxy from the environment, and its exceptions hide the status code and
    may quote a secret.
    """

    def __init__(self, send: Callable[[Request], Reply], *, repeatable: bool = True) -> None:
        self._send, self._repeatable = send, repeatable

    def request(self, method: str, url: str, *_: Any, **options: Any) -> Reply:
        return self._send(Request(method.upper(), url, options.get("json"), repeatable=self._repeatable))

    def get_login_token(self, response: Reply) -> None:
        """Login keeps the token, so hvac needs none."""


class _ElectionUnderWay(NoReply):
    """Standbys go on pointing to a dead leader until they have elected another."""


class Connection:
    """Stays with one of the configured servers for as long as it works, and then tries the others."""

    def __init__(self, config: VaultConfig) -> None:
        given = config.address or os.environ.get("VAULT_ADDR", "")
        self.addresses = [_address(each) for each in ([given] if isinstance(given, str) else given)]
        self.timeout = float(config.timeout)
        if isinstance(config.auth, CertAuth) and not all(each.startswith("https:") for each in self.addresses):
            raise ConfigError("a cert login needs an https:// Vault address")
        if config.proxy is not None and not proxy.is_url(config.proxy, proxy.SCHEMES):
            raise ConfigError("a vault backend's `proxy` must be an http://, https:// or socks5:// URL")
        self._config = config
        self._servers = [Server(address, config) for address in self.addresses]
        self._leaders: dict[str, Server] = {}  # Those that standbys have redirected to.
        self._current = 0

    def send(self, request: Request, token: str | None) -> Reply:
        """Ends within the timeout. Raises Unavailable if no server answered."""
        deadline = time.monotonic() + self.timeout
        if token:
            request = replace(request, headers={**request.headers, "X-Vault-Token": token})
        for pause in _RETRY_PAUSES if request.repeatable else ():
            reply = self._ask_each(request, deadline)
            if not reply.transient or time.monotonic() + 2 * pause > deadline:
                return reply
            time.sleep(pause)
        return self._ask_each(request, deadline)

    def close(self) -> None:
        """It can be used again. New connections read the certificate files anew."""
        for server in (*self._servers, *self._leaders.values()):
            server.close()

    def _ask_each(self, request: Request, deadline: float) -> Reply:
        first, count = self._current, len(self._servers)
        replies, failures = list[Reply](), list[NoReply]()
        for tried in range(count):
            at, now = (first + tried) % count, time.monotonic()
            try:
                # A server that hangs gets only its share of the time, so that the call can still reach another.
                reply = self._ask(self._servers[at], request, now + (deadline - now) / (count - tried))
            except NoReply as failure:
                failures.append(failure)
                if failure.sent and not request.repeatable:
                    break
                continue
            if not (reply.transient or reply.wrong_node) or not request.repeatable:
                self._current = at
                return reply
            if reply.transient and not replies:
                self._current = at  # It is alive, which those before it are not.
            replies.append(reply)
        busy = any(isinstance(failure, _ElectionUnderWay) for failure in failures)
        if replies and not busy:
            return max(replies, key=lambda reply: reply.transient)
        raise (Busy if busy else Unavailable)("; ".join(dict.fromkeys(failure.cause for failure in failures)))

    def _ask(self, server: Server, request: Request, deadline: float) -> Reply:
        for redirects in range(_MOST_REDIRECTS + 1):
            try:
                reply = server.ask(request, deadline)
            except NoReply as failure:
                raise (_ElectionUnderWay if redirects else NoReply)(failure.cause, sent=failure.sent) from None
            if reply.redirect is None:
                return reply
            server, path = self._redirected(server, reply.redirect)
            request = replace(request, path=path)
        raise _ElectionUnderWay(f"{server.address} redirects again and again", sent=False)

    def _redirected(self, standby: Server, location: str) -> tuple[Server, str]:
        try:
            url = urlsplit(location)
            address = _address(f"{url.scheme}://{url.netloc}")
            path = quote(url.path, safe="/%")
        except (ValueError, ConfigError):
            raise NoReply(f"{standby.address} redirects to no usable address", sent=False) from None
        if standby.address.startswith("https:") and url.scheme != "https":
            raise NoReply(f"{standby.address} redirects to plain HTTP; correct Vault's api_addr", sent=False)
        if len(self._leaders) > _MOST_LEADERS:
            self._leaders = {}
        return self._leaders.setdefault(address, Server(address, self._config)), path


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
