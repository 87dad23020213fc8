"""What Vault answered, and what that means. No error here holds a secret or a control code."""

import http.client
import re
import ssl
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
import requests
import urllib3

from kmsplugin.daemon import tls
from kmsplugin.daemon.backends.vault.session import PlainRedirect
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.config.schema import VaultConfig
from kmsplugin.daemon.errors import Busy, Denied, Unavailable, printable

T = TypeVar("T")
# A replica that is behind, or a quota. Another connection would fare no better.
_COME_BACK_LATER = {412, 429}
# An election, a fault in Vault's storage, or a proxy between two leaders.
_SERVER_ERRORS = {500, 502, 504}
# Some versions of Vault reject a login with a 500, and each try counts towards a lockout.
_WRONG_CREDENTIAL = re.compile("invalid (username|password|role|secret|credential|certificate)|x509:", re.IGNORECASE)
_MAX_BYTES = 8 << 20


@dataclass
class NoReply(Exception):
    """Why one server gave no answer."""

    cause: str
    code: Code = Code.NONE
    sent: bool = True  # Whether Vault may have got the request.
    redirected: bool = False  # The server has answered, and the leader that it named has not.

    @classmethod
    def of(cls, error: BaseException, url: str, name: str, seconds: float, config: VaultConfig) -> "NoReply":
        """Never quotes an exception of requests, which may hold a token."""
        if isinstance(error, PlainRedirect):
            return cls(f"{name} redirects to plain HTTP; correct Vault's api_addr", sent=False)
        if isinstance(error, requests.TooManyRedirects | ValueError):
            return cls(f"{name} redirects again and again, or to no usable address", sent=False, redirected=True)
        asked = urlsplit(getattr(getattr(error, "request", None), "url", url))
        if redirected := asked.netloc.lower() != urlsplit(url).netloc.lower():
            name = printable(f"{asked.scheme}://{asked.netloc}"[:200])
        sent = True
        while isinstance(error, requests.RequestException | urllib3.exceptions.HTTPError):
            sent &= not isinstance(error, urllib3.exceptions.MaxRetryError)  # Only a failure to connect is tried again.
            if (inner := error.__cause__ or error.__context__) is None:
                break
            error = inner
        return cls(*_network_cause(error, name, seconds, config), sent, redirected)


@dataclass(frozen=True)
class Reply:
    """A status of 0 means that something other than Vault has answered."""

    status: int
    errors: str
    body: dict[str, Any] = field(repr=False)
    server: str
    cached: bool = False  # Vault Proxy has answered from its cache.
    code: Code = Code.NONE  # Of a gateway's answer.

    @classmethod
    def read(cls, response: requests.Response, server: str, config: VaultConfig) -> "Reply":
        status, headers, data = response.status_code, response.headers, bytearray()
        with response:
            for chunk in response.iter_content(1 << 16):
                data += chunk
                if len(data) > _MAX_BYTES:
                    raise NoReply(f"the answer from {server} is over {_MAX_BYTES >> 20} MiB")
        try:
            body = msgspec.json.decode(data) if status != 204 else {"errors": []}
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict) or not ("errors" in body or "request_id" in body):
            # A gateway's 404 must never pass for a deleted key. Its page may repeat our request, so it is dropped.
            sender = f" from {printable(name[:40])}" if (name := headers.get("Server")) else ""
            kept = status if status in _COME_BACK_LATER | _SERVER_ERRORS else 0
            cause, code = _gateway_cause(status, bytes(data[:1000]), config)
            return cls(kept, f"HTTP {status}{sender}, {cause}", {}, server, code=code)
        if not (listed := body.get("errors")):
            return cls(status, "", body, server, headers.get("X-Cache") == "HIT")
        errors = " ".join(" ".join(map(str, listed if isinstance(listed, list) else [listed])).split())
        return cls(status, printable(errors.removeprefix("1 error occurred: * ")[:300]), body, server)

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def transient(self) -> bool:
        """Whether the same request may well work in a moment."""
        if self.status == 503:
            return "sealed" not in self.errors
        return self.status in _COME_BACK_LATER | _SERVER_ERRORS and not self.rejects_login

    @property
    def wrong_node(self) -> bool:
        """Whether another server may answer better: this one is failing, sealed, demoted, or not Vault."""
        if self.status == 400:
            return "DR secondary" in self.errors
        return self.status == 0 or (self.status >= 500 and not _WRONG_CREDENTIAL.search(self.errors))

    @property
    def token_is_dead(self) -> bool:
        return self.status == 403 and "invalid token" in self.errors

    @property
    def rejects_login(self) -> bool:
        """Whether, as the answer to a login, it says that the credential is wrong."""
        return self.status in (400, 401, 403, 500) and not self.wrong_node

    def part(self, name: str, shape: type[T]) -> T:
        try:
            return msgspec.convert(self.body.get(name), shape)
        except msgspec.ValidationError as error:
            place = str(error).partition(" - at `$")[2].rstrip("`")
            raise Unavailable(f"Vault's answer is not as expected, at {printable(name + place[:100])}") from None

    def failure(self, doing: str) -> Unavailable:
        if self.token_is_dead:
            return Denied(
                "denied: the token is expired, revoked, used up or unknown to Vault", code=Code.TOKEN_UNUSABLE
            )
        if self.status == 403:
            return Denied(
                f"denied: the token may not {doing}; its policy lacks that right, or the token is bound to other "
                "addresses, or its entity is disabled",
                code=Code.RIGHT_MISSING,
            )
        if self.status == 503 and "sealed" in self.errors:
            return Unavailable(f"Vault is sealed at {self.server}", code=Code.VAULT_SEALED)
        if self.status == 404 and "no handler for route" in self.errors:
            return Unavailable(f"cannot {doing}: Vault has no such mount")
        return (Busy if self.transient else Unavailable)(
            f"cannot {doing} at {self.server}: {self.errors or f'HTTP {self.status}'}",
            code=Code.RATE_LIMITED if "rate limit quota" in self.errors else self.code,
        )


def _network_cause(error: BaseException, name: str, seconds: float, config: VaultConfig) -> tuple[str, Code]:
    if isinstance(error, ssl.SSLCertVerificationError):
        why = error.verify_message
        if "expired" in why or "not yet valid" in why:
            return f"the certificate at {name} is out of date ({why})", Code.SERVER_CERTIFICATE_OUT_OF_DATE
        if "mismatch" in why:
            return f"untrusted certificate at {name} ({why}); check tls_server_name", Code.NONE
        return f"untrusted certificate at {name} ({why}); check ca_file", Code.SERVER_CERTIFICATE_UNTRUSTED
    if isinstance(error, TimeoutError):
        return f"no answer from {name} in {round(seconds, 1):g}s", Code.UNREACHABLE
    if isinstance(error, ssl.SSLError):
        failure = f"TLS with {name} failed ({error.reason})"
        if re.search("ALERT_.*(CERTIFICATE|UNKNOWN_CA)", error.reason or ""):
            return _about_our_certificate(failure, config)
        return f"{failure}; check the scheme and the certificate files", Code.NONE
    why = "the answer is not HTTP"
    if isinstance(error, http.client.RemoteDisconnected | http.client.IncompleteRead):
        why = "the connection was closed before the answer was whole"
    elif isinstance(error, OSError) and not isinstance(error, requests.RequestException):
        why = printable(error.strerror or str(error)[:100])
    return f"cannot reach {name}: {why}", Code.UNREACHABLE


def _about_our_certificate(failure: str, config: VaultConfig) -> tuple[str, Code]:
    for setting, file in config.client_pair.items():
        if problem := tls.out_of_date(tls.Pem.read(file, setting, Unavailable)):
            return f"{failure}; {problem}", Code.CLIENT_CERTIFICATE_OUT_OF_DATE
    return f"{failure}; check client_cert_file", Code.NONE


def _gateway_cause(status: int, page: bytes, config: VaultConfig) -> tuple[str, Code]:
    if re.search(b"HTTP request (to an HTTPS server|was sent to HTTPS)", page):
        return "the server wants https://", Code.NONE
    if b"SSL certificate" in page or status in (495, 496):
        return _about_our_certificate("the gateway wants another client certificate", config)
    if status in (502, 503, 504):
        return "the answer is not Vault's; the gateway or proxy cannot reach Vault", Code.UNREACHABLE
    suspects = "proxy" if status == 407 else "the address"
    if status in (401, 403):
        suspects = "the address, header_files and client_cert_file"
    return f"the answer is not Vault's; check {suspects}", Code.NONE
