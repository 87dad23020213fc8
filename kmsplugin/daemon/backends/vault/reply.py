"""What Vault answered, and what that means. No error here holds a secret or a control code."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from kmsplugin.daemon.backends.vault.transport import Response
from kmsplugin.daemon.errors import Busy, Denied, Unavailable, printable

T = TypeVar("T")
# A replica that is behind, a quota, an election, a proxy between two leaders.
_TRANSIENT = {412, 429, 500, 502, 504}


@dataclass(frozen=True)
class Reply:
    """A status of 0 means that something other than Vault has answered."""

    status: int
    errors: str
    body: dict[str, Any] = field(repr=False)
    server: str = ""  # Named in errors where the config has several.

    @classmethod
    def of(cls, response: Response, server: str) -> "Reply":
        try:
            body = msgspec.json.decode(response.body) if response.status != 204 else {"errors": []}
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict) or not ("errors" in body or "request_id" in body):
            # A proxy's 404 must never pass for a deleted key. Its page may repeat our request, so it is dropped.
            wants_tls = b"HTTP request to an HTTPS server" in response.body[:200]
            cause = "the server wants https://" if wants_tls else "the answer is not Vault's; check the address"
            return cls(502 if response.status in _TRANSIENT else 0, f"HTTP {response.status}, {cause}", {}, server)
        if not (listed := body.get("errors")):
            return cls(response.status, "", body, server)
        errors = " ".join(" ".join(map(str, listed if isinstance(listed, list) else [listed])).split())
        return cls(response.status, printable(errors.removeprefix("1 error occurred: * ")[:300]), body, server)

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def transient(self) -> bool:
        """Whether the same request may well work in a moment."""
        if "invalid" in self.errors:
            return False  # Some versions reject a password with a 500, and each try counts towards a lockout.
        return self.status in _TRANSIENT or (self.status == 503 and "sealed" not in self.errors)

    @property
    def servers_fault(self) -> bool:
        """Whether another server of the cluster may answer better."""
        return self.transient or self.status in (0, 503)

    def part(self, name: str, shape: type[T]) -> T:
        try:
            return msgspec.convert(self.body.get(name), shape)
        except msgspec.ValidationError as error:
            place = str(error).partition(" - at `$")[2].rstrip("`")
            raise Unavailable(f"Vault's answer is not as expected, at {printable(name + place[:100])}") from None

    def failure(self, doing: str) -> Unavailable:
        at = f" at {self.server}" if self.server else ""
        if self.status == 403:
            if "invalid token" in self.errors:
                return Denied("denied: the token is expired, revoked or unknown to Vault")
            return Denied(f"denied: the token may not {doing}; see its policy")
        if self.status == 503 and "sealed" in self.errors:
            return Unavailable(f"Vault is sealed{at}")
        if self.status == 404 and "no handler for route" in self.errors:
            return Unavailable(f"cannot {doing}: Vault has no such mount")
        return (Busy if self.transient else Unavailable)(f"cannot {doing}{at}: {self.errors or f'HTTP {self.status}'}")
