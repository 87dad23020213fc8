"""Calls to the Kubernetes API with the operator's kubeconfig."""

import copy
import json
import ssl
import threading
import time
import warnings
from collections import deque
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlencode

import urllib3

from kmsplugin import __version__
from kmsplugin.daemon import tls
from kmsplugin.daemon.errors import ConfigError, KmsError
from kmsplugin.daemon.proxy import SCHEMES, is_url, pool_manager, through
from kmsplugin.daemon.tls import Pem
from kmsplugin.tool.kube import kubeconfig
from kmsplugin.tool.kube.credentials import Credential, Credentials, authority_of
from kmsplugin.tool.kube.kubeconfig import KubeAccess
from kmsplugin.tool.kube.proxies import proxy_for

_RETRIES, _BACKOFF = 3, 0.7  # The pauses add up to four seconds.
_CUT_CONNECTION = ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError


class Unreachable(KmsError):
    """No answer came from an apiserver."""


class Untrusted(Unreachable):
    """An apiserver's certificate does not match the kubeconfig's CA, or the name that we asked for."""


class Unauthorized(KmsError):
    """An apiserver does not accept the kubeconfig's user. More rights would not help."""


class ApiError(KmsError):
    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        try:
            body = json.loads(response.data)
        except ValueError:
            body = None
        self.status = response.status
        self.text = response.data.decode(errors="replace")
        self.body: dict[str, Any] = body if isinstance(body, dict) else {}
        text = " ".join(str(self.body.get("message") or response.reason).split())[:400]
        super().__init__(f"{text} (HTTP {self.status})")


class _Pace:
    """Spaces requests out over all threads, and holds them all back when the server asks."""

    def __init__(self, qps: float) -> None:
        self._gap = 1 / qps if qps else 0.0
        self._next = 0.0
        self.cancelled = threading.Event()
        self._lock = threading.Lock()

    def wait(self) -> None:
        with self._lock:
            now = time.monotonic()
            turn = max(now, self._next)
            self._next = turn + self._gap
        if turn > now and self.cancelled.wait(turn - now):
            raise KmsError("interrupted")

    def hold(self, seconds: float) -> None:
        with self._lock:
            self._next = max(self._next, time.monotonic() + seconds)


class Kube:
    """One apiserver's address, with the kubeconfig's credentials. Many threads may use it."""

    def __init__(self, access: KubeAccess) -> None:
        target = kubeconfig.load(access)
        self._cluster, self._origin = target.cluster, target.cluster_origin
        self.cluster_name = target.cluster_name
        self.server = self._cluster.server.rstrip("/")
        if not is_url(self.server, ("https", "http")):
            raise self._origin.error("server must be a URL such as https://10.0.0.1:6443")
        self._ca = authority_of(target)
        if self._ca and self._cluster.insecure_skip_tls_verify and self.server.startswith("https:"):
            raise self._origin.error("it has both certificate-authority and insecure-skip-tls-verify")
        self._credentials = Credentials(target)
        self._tls_name = self._cluster.tls_server_name
        self._pace = _Pace(access.qps)
        self._retries = _RETRIES if access.patient else 0
        self._timeout = urllib3.Timeout(connect=5, read=70 if access.patient else 15)
        self._most_throttled = 30 if access.patient else 3
        # Each with the client certificate that it was made for. Making the first one checks the TLS files.
        pair = self._credentials.current().pair
        self._idle = deque([(pair, self._new_connection(pair))])

    def at(self, server: str, tls_name: str | None = None) -> "Kube":
        """The same credentials on a new connection, which a balancer may lead to another apiserver."""
        other = copy.copy(self)
        other.server = (server if "://" in server else f"https://{server}").rstrip("/")
        if self.server.startswith("https://") and not other.server.startswith("https://"):
            raise ConfigError(f"--server {server} would send your credentials in the clear; use https://")
        if not is_url(other.server, ("https", "http")):
            raise ConfigError(f"--server {server} is no URL such as https://10.0.0.1:6443")
        other._tls_name, other._retries, other._idle = tls_name or self._tls_name, 0, deque()
        return other

    def impatient(self) -> "Kube":
        """The same connection, for a request that is not worth a second try. `cancel` does not hold it back."""
        other = copy.copy(self)
        other._retries, other._pace = 0, _Pace(0)
        return other

    def cancel(self) -> None:
        """Ends the requests that are waiting their turn, so that an interrupted command exits at once."""
        self._pace.cancelled.set()

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].clear()

    def get(self, path: str, accept: str = "application/json", **query: object) -> dict[str, Any]:
        given = {name: value for name, value in query.items() if value}
        return self.send("GET", f"{path}?{urlencode(given)}" if given else path, accept=accept)

    def send(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        accept: str = "application/json",
        content_type: str = "application/json",
    ) -> dict[str, Any]:
        headers = {"Accept": accept, "Content-Type": content_type}
        response = self.request(method, path, headers, None if body is None else json.dumps(body).encode())
        try:
            return dict(json.loads(response.data))
        except (ValueError, TypeError):
            raise KmsError(f"{self.server} does not answer as a Kubernetes apiserver") from None

    def request(
        self, method: str, path: str, headers: dict[str, str] | None = None, body: bytes | None = None
    ) -> urllib3.BaseHTTPResponse:
        """urllib3 repeats what has failed. Here are the two cases that concern every thread: a 429 and a 401."""
        throttled, renewed = 0, False
        while True:
            self._pace.wait()
            credential = self._credentials.current()
            try:
                response = self._exchange(method, path, headers or {}, body, credential)
            except urllib3.exceptions.MaxRetryError as error:
                raise self._unreachable(error.reason or error) from None
            except (urllib3.exceptions.HTTPError, OSError) as error:
                raise self._unreachable(error) from None
            if response.status < 300:
                return response
            if response.status == 429 and (throttled := throttled + 1) < self._most_throttled:
                after = response.headers.get("Retry-After", "")
                self._pace.hold(min(60, int(after)) if after.isdecimal() else 1)
            elif response.status == 401:
                if renewed or not self._credentials.renew(credential):
                    raise self._unauthorized(credential)
                renewed = True
            else:
                raise ApiError(response)

    def _retry(self, method: str, body: bytes | None) -> urllib3.Retry:
        """Every request made here is safe to repeat."""
        statuses = [502, 503, 504]
        # A conflict can pass only for a patch that applies to the newest object, whichever that is.
        if method == "PATCH" and b'"resourceVersion"' not in (body or b""):
            statuses.append(409)
        return urllib3.Retry(
            self._retries,
            status_forcelist=statuses,
            allowed_methods=None,
            backoff_factor=_BACKOFF,
            raise_on_status=False,
            respect_retry_after_header=False,
        )

    def _unauthorized(self, credential: Credential) -> Unauthorized:
        refusal = f"{self.server} rejects the kubeconfig's user"
        if problem := credential.pair and tls.out_of_date(credential.pair[0]):
            fix = "renew it, as with `kubeadm certs renew admin.conf`, or give another --kubeconfig"
            return Unauthorized(f"{refusal}: {problem}", fix)
        fix = "get new credentials, or give another --kubeconfig"
        return Unauthorized(f"{refusal}, whose credentials have expired or are another cluster's", fix)

    def _headers(self, credential: Credential, given: dict[str, str]) -> Any:
        headers = urllib3.HTTPHeaderDict({"User-Agent": f"kmsplugin/{__version__}", **given})
        if credential.authorization:
            headers["Authorization"] = credential.authorization
        for name, value in self._credentials.impersonation:
            headers.add(name, value.decode("latin-1"))  # Which http.client turns back into the same bytes.
        return headers

    def _proxy(self) -> str | None:
        proxy = self._cluster.proxy_url or proxy_for(self.server)
        if proxy and not is_url(proxy, SCHEMES):
            name = "proxy-url" if self._cluster.proxy_url else "the proxy in HTTPS_PROXY or HTTP_PROXY"
            raise self._origin.error(f"{name} must be an http, https or socks5 URL")
        return proxy

    def _exchange(
        self, method: str, path: str, headers: dict[str, str], body: bytes | None, credential: Credential
    ) -> urllib3.BaseHTTPResponse:
        try:
            pair, connection = self._idle.pop()
        except IndexError:
            pair, connection = None, None
        if connection is None or pair != credential.pair:
            connection = self._new_connection(credential.pair)
        try:
            return connection.urlopen(
                method,
                self.server + path,
                body=body,
                headers=self._headers(credential, headers),
                redirect=False,
                retries=self._retry(method, body),
                timeout=self._timeout,
            )
        finally:
            self._idle.append((credential.pair, connection))

    def _new_connection(self, pair: tuple[Pem, Pem] | None) -> urllib3.PoolManager:
        """A pool of one, with a TLS context of its own: urllib3 changes the context each time it connects."""
        options: dict[str, Any] = {}
        if self.server.startswith("https:"):
            options["ssl_context"] = context = tls.client_context(self._ca, pair, ConfigError)
            options |= {"server_hostname": self._tls_name} if self._tls_name else {}
            if self._cluster.insecure_skip_tls_verify:
                context.check_hostname, options["cert_reqs"] = False, ssl.CERT_NONE
                warnings.simplefilter("ignore", urllib3.exceptions.InsecureRequestWarning)
        return pool_manager(self._proxy(), **options)

    def _unreachable(self, error: Exception) -> Unreachable:
        message = f"cannot reach {self.server}{through(self._proxy())}: {_cause(error)}"
        if _tls_refused(error):
            return Untrusted(f"{message}; check certificate-authority, tls-server-name and the client certificate")
        return Unreachable(message)


def _tls_refused(error: Exception) -> bool:
    """Not so if the connection was only cut, as by a balancer whose apiserver is restarting."""
    return isinstance(error, urllib3.exceptions.SSLError) and not isinstance(error.args[0], _CUT_CONNECTION)


def _cause(error: BaseException) -> str:
    if isinstance(error, urllib3.exceptions.SSLError) and isinstance(error.args[0], BaseException):
        error = error.args[0]
    while error.__cause__ or error.__context__:
        error = error.__cause__ or error.__context__ or error
    words = (getattr(error, name, None) for name in ("verify_message", "reason", "strerror"))
    return str(next(filter(None, words), None) or ("no answer" if isinstance(error, TimeoutError) else error))


def server_time(response: urllib3.BaseHTTPResponse) -> datetime:
    """The time by the apiserver's clock, which is the one that Leases and metrics go by."""
    return parsedate_to_datetime(response.headers["Date"])
