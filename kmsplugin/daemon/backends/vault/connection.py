"""Calls to a Vault cluster through hvac: which server is asked, and the one deadline of each call."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from urllib.parse import quote, urlsplit

import hvac
import requests
import urllib3

from kmsplugin.daemon import proxy
from kmsplugin.daemon.backends.vault.reply import NoReply, Reply
from kmsplugin.daemon.backends.vault.session import NOT_ACTED_ON, UNIX_URL, has_idle_connection, new_session
from kmsplugin.daemon.config.schema import CertAuth, VaultConfig
from kmsplugin.daemon.errors import Busy, ConfigError, Unavailable

Call = Callable[[hvac.Client], requests.Response]

# Seconds after which all connections are replaced. A firewall forgets idle ones without a word, and a TCP balancer
# leaves busy ones on a node that it has taken out.
_CONNECTION_LIFE = 45.0
_MOST_THREADS = 300  # For one server. A reply that drips keeps its thread after its caller has left.


class Connection:
    """Stays with one of the configured servers for as long as it works, and then tries the others."""

    def __init__(self, config: VaultConfig) -> None:
        given = config.address or os.environ.get("VAULT_ADDR", "")
        self.addresses = [_address(each) for each in ([given] if isinstance(given, str) else given)]
        self.timeout = float(config.timeout)
        self.namespace = config.namespace if config.namespace is not None else os.environ.get("VAULT_NAMESPACE", "")
        if isinstance(config.auth, CertAuth) and not all(each.startswith("https:") for each in self.addresses):
            raise ConfigError("a cert login needs an https:// Vault address")
        if config.proxy is not None and not proxy.is_url(config.proxy, proxy.SCHEMES):
            raise ConfigError("a vault backend's `proxy` must be an http://, https:// or socks5:// URL")
        self._servers = [_Server(address, config) for address in self.addresses]
        self._current = 0

    def send(
        self, call: Call, token: str, *, namespace: str | None = None, repeatable: bool = True, timeout: float = 0
    ) -> Reply:
        """Ends within the timeout. Raises Unavailable if no server answered.

        Unless the call is `repeatable`, no server gets it once one may have acted on it.
        """
        deadline = time.monotonic() + max(timeout, self.timeout)
        # An empty token keeps hvac from taking one from the environment.
        settings = {"token": token, "namespace": quote((self.namespace if namespace is None else namespace).strip())}
        first, count = self._current, len(self._servers)
        replies, failures = list[Reply](), list[NoReply]()
        for tried in range(count):
            at, now = (first + tried) % count, time.monotonic()
            try:
                # A server that hangs gets only its share of the time, so that the call can still reach another.
                reply = self._servers[at].ask(call, settings, now + (deadline - now) / (count - tried), repeatable)
            except NoReply as failure:
                failures.append(failure)
                if failure.sent and not repeatable:
                    self._current = (at + 1) % count
                    break
                continue
            may_repeat = repeatable or reply.status in (0, 400, *NOT_ACTED_ON)
            if not ((reply.transient or reply.wrong_node) and may_repeat):
                self._current = at
                return reply
            if reply.transient and not replies:
                self._current = at  # It is alive, which those before it are not.
            replies.append(reply)
        # Standbys go on pointing to a dead leader until they have elected another.
        electing = any(failure.redirected for failure in failures)
        if replies and not electing:
            return max(replies, key=lambda reply: reply.transient)
        causes = "; ".join(dict.fromkeys(failure.cause for failure in failures))
        raise (Busy if electing else Unavailable)(causes, code=failures[0].code)


class _Server:
    """One address, and the session whose connections to it are kept open."""

    def __init__(self, address: str, config: VaultConfig) -> None:
        self._address, self._config = address, config
        self._url = UNIX_URL if address.startswith("unix:") else address
        self._kept: tuple[requests.Session, float] | None = None  # With the time at which it is replaced.
        self._last_seconds = 0.0
        self._threads = threading.Semaphore(_MOST_THREADS)

    def ask(self, call: Call, settings: dict[str, str], until: float, repeatable: bool) -> Reply:
        """Ends by `until`, or raises NoReply. What fails on a kept session is asked once more on a new one."""
        started = time.monotonic()
        if repeatable and (kept := self._kept) and started < kept[1]:
            patience = until - started
            if has_idle_connection(kept[0]):
                # It may be dead without our knowing, so its answer must begin early.
                patience = max(min(patience / 3, 1), 2 * self._last_seconds)
            try:
                if not (reply := self._exchange(kept[0], call, settings, until, patience)).wrong_node:
                    return reply
            except NoReply as failure:
                if failure.redirected or time.monotonic() >= until:
                    raise
            self._kept = None
        session = new_session(self._address, self._config, repeatable=repeatable)
        reply = self._exchange(session, call, settings, until, until - started)
        if repeatable and not reply.wrong_node:
            self._kept = session, started + _CONNECTION_LIFE
        return reply

    def _exchange(
        self, session: requests.Session, call: Call, settings: dict[str, str], until: float, patience: float
    ) -> Reply:
        """The timeouts of requests are for each read, so the request gets a thread that the caller can leave."""
        started, outcome = time.monotonic(), Future[Reply]()
        seconds = max(until - started, 0.001)
        # Each address of a name gets the whole of the first timeout, so that leaves time for a second.
        timeout = seconds / 3, max(patience, 0.001)
        client = hvac.Client(
            self._url,
            session=session,
            timeout=timeout,
            adapter=hvac.adapters.RawAdapter,
            ignore_exceptions=True,
            **settings,
        )
        name = self._address + proxy.through(session.proxies.get("all"))

        def request() -> None:
            try:
                outcome.set_result(Reply.read(call(client), name, self._config))
            except Exception as error:
                outcome.set_exception(error)
            finally:
                self._threads.release()

        if self._threads.acquire(blocking=False):
            threading.Thread(target=request, daemon=True).start()
        try:
            reply = outcome.result(seconds)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise NoReply.of(error, self._url, name, seconds, self._config) from None
        self._last_seconds = time.monotonic() - started
        return reply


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
