"""What Vault answered, and what that means. No error here holds a secret or a control code."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from kmsplugin.daemon.errors import Busy, Denied, Unavailable, printable

T = TypeVar("T")
# A replica that is behind, or a quota. Another connection would fare no better.
_COME_BACK_LATER = {412, 429}
# An election, a fault in Vault's storage, or a proxy between two leaders.
_SERVER_ERRORS = {500, 502, 504}
# Some versions of Vault reject a login with a 500, and each try counts towards a lockout.
_WRONG_CREDENTIAL = re.compile("invalid (username|password|role|secret|credential|certificate)", re.IGNORECASE)


@dataclass(frozen=True)
class Reply:
    """A status of 0 means that something other than Vault has answered."""

    status: int
    errors: str
    body: dict[str, Any] = field(repr=False)
    server: str
    redirect: str | None = None

    @classmethod
    def of(cls, status: int, headers: Mapping[str, str], data: bytes, server: str) -> "Reply":
        if status in (301, 302, 307, 308):
            return cls(status, "", {}, server, headers.get("Location", ""))
        try:
            body = msgspec.json.decode(data) if status != 204 else {"errors": []}
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict) or not ("errors" in body or "request_id" in body):
            # A gateway's 404 must never pass for a deleted key. Its page may repeat our request, so it is dropped.
            sender = f" from {printable(name[:40])}" if (name := headers.get("Server")) else ""
            kept = status if status in _COME_BACK_LATER | _SERVER_ERRORS else 0
            return cls(kept, f"HTTP {status}{sender}, {_gateway_cause(status, data[:1000])}", {}, server)
        if not (listed := body.get("errors")):
            return cls(status, "", body, server)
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
        if self.status == 403:
            if "invalid token" in self.errors:
                return Denied("denied: the token is expired, revoked or unknown to Vault")
            return Denied(f"denied: the token may not {doing}; see its policy")
        if self.status == 503 and "sealed" in self.errors:
            return Unavailable(f"Vault is sealed at {self.server}")
        if self.status == 404 and "no handler for route" in self.errors:
            return Unavailable(f"cannot {doing}: Vault has no such mount")
        return (Busy if self.transient else Unavailable)(
            f"cannot {doing} at {self.server}: {self.errors or f'HTTP {self.status}'}"
        )


def _gateway_cause(status: int, page: bytes) -> str:
    if re.search(b"HTTP request (to an HTTPS server|was sent to HTTPS)", page):
        return "the server wants https://"
    if b"SSL certificate" in page or status in (495, 496):
        return "the gateway wants another client certificate; check client_cert_file"
    if status in (401, 403):
        return "the answer is not Vault's; check the address, header_files and client_cert_file"
    if status in (502, 503, 504):
        return "the answer is not Vault's; the gateway or proxy cannot reach Vault"
    return f"the answer is not Vault's; check {'proxy' if status == 407 else 'the address'}"
