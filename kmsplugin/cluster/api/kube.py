"""Calls to the Kubernetes API with the operator's kubeconfig.

The official client loads the credentials and makes the connection pool. Its generated models are passed
over: they cannot ask for metadata alone, and cost more CPU than the patch does.
"""

import copy
import json
import os
import threading
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import urllib3
import yaml
from kubernetes import config as kubeconfig
from kubernetes.client.configuration import Configuration
from kubernetes.client.rest import RESTClientObject

from kmsplugin import __version__
from kmsplugin.cluster.api.access import KubeAccess
from kmsplugin.core.errors import ConfigError, KmsError

_TIMEOUT = urllib3.Timeout(connect=5, read=70)
_PAUSES = (0.2, 1.0, 3.0)
_TOO_MANY_TRIES = 30


class Unreachable(KmsError):
    """No answer came from an apiserver."""


class Untrusted(Unreachable):
    """An apiserver's certificate does not match the kubeconfig's CA, or the name that we asked for."""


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
    def __init__(self, access: KubeAccess) -> None:
        self._settings = _load(access)
        self._settings.connection_pool_maxsize = access.parallel + 1
        self._pool = RESTClientObject(self._settings).pool_manager
        self._pace = _Pace(access.qps)
        self._credentials = threading.Lock()
        self._pauses: tuple[float, ...] = _PAUSES
        self.server: str = self._settings.host.rstrip("/")

    def at(self, server: str, tls_name: str | None = None) -> "Kube":
        """The same credentials on a new connection, which a balancer may lead to another apiserver."""
        other = copy.copy(self)
        other.server = (server if "://" in server else f"https://{server}").rstrip("/")
        if self.server.startswith("https://") and not other.server.startswith("https://"):
            raise ConfigError(f"--server {server} would send your credentials in the clear; use https://")
        settings = copy.copy(self._settings)
        settings.tls_server_name = tls_name or settings.tls_server_name
        other._pool = RESTClientObject(settings).pool_manager
        other._pauses = ()
        return other

    def cancel(self) -> None:
        """Ends the requests that are waiting their turn, so that an interrupted command exits at once."""
        self._pace.cancelled.set()

    def close(self) -> None:
        self._pool.clear()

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
        """Every request made here is safe to repeat."""
        pauses, throttled = iter(self._pauses), 0
        while True:
            self._pace.wait()
            try:
                response: urllib3.BaseHTTPResponse = self._pool.urlopen(
                    method,
                    self.server + path,
                    body=body,
                    headers=self._headers(headers),
                    retries=False,
                    timeout=_TIMEOUT,
                )
            except (urllib3.exceptions.HTTPError, OSError) as error:
                if isinstance(error, urllib3.exceptions.SSLError):
                    raise Untrusted(f"cannot reach {self.server}: {_cause(error)}") from None
                if (pause := next(pauses, None)) is None:
                    raise Unreachable(f"cannot reach {self.server}: {_cause(error)}") from None
                time.sleep(pause)
                continue
            if response.status < 300:
                return response
            if response.status == 429 and (throttled := throttled + 1) < _TOO_MANY_TRIES:
                after = response.headers.get("Retry-After", "")
                self._pace.hold(min(60, int(after)) if after.isdecimal() else 1)
            elif response.status in (409, 502, 503, 504) and (pause := next(pauses, None)) is not None:
                time.sleep(pause)
            elif response.status == 401:
                raise KmsError(f"{self.server} rejects the kubeconfig's credentials; have they expired?")
            else:
                raise ApiError(response)

    def _headers(self, headers: dict[str, str] | None) -> dict[str, str]:
        with self._credentials:  # Asking may run the kubeconfig's exec plugin.
            auth = {entry["key"]: entry["value"] for entry in self._settings.auth_settings().values()}
        return {"User-Agent": f"kmsplugin/{__version__}", **auth, **(headers or {})}


def _load(access: KubeAccess) -> Any:
    path = str(access.kubeconfig or os.environ.get("KUBECONFIG") or Path.home() / ".kube/config")
    settings = Configuration()
    try:
        kubeconfig.load_kube_config(path, access.context, client_configuration=settings, persist_config=False)
    except OSError as error:
        raise ConfigError(f"cannot read kubeconfig {path}: {error.strerror}") from None
    except (kubeconfig.ConfigException, yaml.YAMLError, ValueError, TypeError, AttributeError) as error:
        # Other messages may quote the file, credentials included.
        missing = [name for name in path.split(os.pathsep) if not Path(name).expanduser().exists()]
        cause = "there is no such file" if missing else "it is not valid, or lacks the context, a user or a file"
        kind = "" if missing else f" ({type(error).__name__})"
        raise ConfigError(f"cannot use kubeconfig {path}: {cause}{kind}; name one with --kubeconfig") from None
    return settings


def _cause(error: BaseException) -> str:
    while error.__cause__ or error.__context__:
        error = error.__cause__ or error.__context__ or error
    return str(getattr(error, "verify_message", None) or getattr(error, "strerror", None) or type(error).__name__)
