"""Keeps a Vault token alive: logs in, renews, logs in again before the token dies, and revokes what it is done with."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated
from urllib.parse import quote

from hvac.api.auth_methods import JWT, AppRole, Token, Userpass
from msgspec import Meta, Struct

from kmsplugin.daemon.backends.vault.connection import Adapter, Connection
from kmsplugin.daemon.backends.vault.reply import Reply
from kmsplugin.daemon.backends.vault.transport import Request
from kmsplugin.daemon.config.schema import AgentAuth, AppRoleAuth, Auth, CertAuth, JwtAuth, TokenAuth, UserpassAuth
from kmsplugin.daemon.errors import Busy, Denied, LoginRejected, Unavailable
from kmsplugin.daemon.files import Secret, read_secret, read_text

NEVER = float("inf")
# Vault locks an AppRole or a user after five failed logins, and forgets failures after 15 quiet minutes.
_LOCKABLE_PAUSES = (30.0, 16 * 60.0)
_OTHER_PAUSES = (2.0, 5.0, 15.0, 60.0)


class _TokenData(Struct):
    ttl: float
    renewable: bool = False


class _Grant(Struct):
    client_token: Annotated[str, Meta(pattern=r"^[!-~]*\Z")] = ""
    lease_duration: float = 0
    renewable: bool = False


@dataclass(frozen=True)
class _Lease:
    token: str = field(repr=False)
    renewable: bool = False
    seconds: float = NEVER
    expires: float = NEVER
    due: float = NEVER  # When to renew it or replace it.


@dataclass(frozen=True)
class _Rejection:
    credential: object = field(repr=False)
    cause: str
    count: int
    until: float


class Login:
    """Sends requests with a live token. Its threads take turns to log in, so that one login serves them all."""

    def __init__(self, connection: Connection, auth: Auth, clock: Callable[[], float] = time.monotonic) -> None:
        self._connection = connection
        self._auth = auth
        self._clock = clock
        self._lock = threading.Lock()
        self._lease: _Lease | None = None
        self._file: Secret | None = None
        self._rejection: _Rejection | None = None
        self.tokens = 0  # How many it has had, so that a caller can tell when the token has changed.
        self._futile_pause = 0.0
        self._futile_until = -NEVER
        self._closed = False

    @property
    def expires(self) -> datetime | None:
        lease = self._lease
        if lease is None or lease.expires == NEVER:
            return None
        return (datetime.now(UTC) + timedelta(seconds=lease.expires - self._clock())).replace(microsecond=0)

    @property
    def due_in(self) -> float | None:
        lease = self._lease
        return None if lease is None or lease.due == NEVER else max(0.05, lease.due - self._clock())

    def send(self, request: Request, *, optional: bool = False) -> Reply:
        """Sends it once more with a new token if Vault answers 403, unless the right to it is `optional`."""
        if isinstance(self._auth, AgentAuth):
            return self._through_agent(request, optional)
        with self._turn():
            token = self._token()
        reply = self._connection.send(request, token)
        if reply.status == 403 and ((dead := "invalid token" in reply.errors) or not optional):
            with self._turn():
                newer = self._replace(token, dead=dead)
            if newer != token:
                reply = self._connection.send(request, newer)
                if reply.status != 403:
                    self._futile_pause, self._futile_until = 0.0, -NEVER
        return reply

    def close(self) -> None:
        """Revokes a token that it logged in for. One that it was given belongs to someone else."""
        self._closed = True
        with contextlib.suppress(Unavailable), self._turn():
            if self._lease is not None and not isinstance(self._auth, TokenAuth):
                self._revoke(self._lease)
                self._lease = None

    def _through_agent(self, request: Request, optional: bool) -> Reply:
        reply = self._connection.send(request, None)
        if reply.status == 403 and "invalid token" in reply.errors:
            raise Busy("the token of Vault Agent or Proxy is expired or revoked; if it gets no new one, restart it")
        if reply.status == 403 and not optional:
            raise Denied(
                f"denied: no right to {request.path.removeprefix('/v1/')}; "
                "check that Vault Agent or Proxy has logged in, "
                "has use_auto_auth_token set, and has our policy"
            )
        return reply

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if not self._lock.acquire(timeout=self._connection.timeout):
            raise Unavailable(f"no answer from Vault to a login in {self._connection.timeout:g}s")
        try:
            yield
        finally:
            self._lock.release()

    def _token(self) -> str:
        lease = self._lease
        if isinstance(self._auth, TokenAuth):
            lease = self._from_file(self._auth)
        elif lease is None or self._clock() >= lease.expires:
            lease = self._log_in()
        if self._clock() >= lease.due:
            try:
                self._extend(lease)
            except Unavailable:
                # The token is still good, so the call goes ahead with it.
                lease = self._lease or lease
                pause = max(1.0, min(10.0, (lease.expires - self._clock()) / 4))
                self._lease = replace(lease, due=self._clock() + pause)
        return (self._lease or lease).token

    def _replace(self, refused: str, *, dead: bool) -> str:
        if isinstance(self._auth, TokenAuth):
            self._file = None  # A rewrite within one tick of the clock leaves a file's stamp as it was.
            return self._from_file(self._auth).token
        if self._lease is None or (dead and self._lease.token == refused):
            self._lease = None
            return self._log_in().token
        if self._lease.token == refused and self._clock() >= self._futile_until:
            # A new token helps if the role has gained a policy. If not, don't make a token for each call.
            self._futile_pause = min(60.0, 2 * self._futile_pause or 1.0)
            self._futile_until = self._clock() + self._futile_pause
            self._log_in()
        return self._lease.token

    def _from_file(self, auth: TokenAuth) -> _Lease:
        if self._lease is not None and self._file is not None and self._file.is_current(auth.token_file):
            return self._lease
        try:
            file = read_secret(auth.token_file, "token file")
            token = file.value
            if not token.isascii() or not set(token).isdisjoint(" \"'`{") or token.startswith("VAULT_TOKEN="):
                raise Unavailable(
                    f"token file {auth.token_file} must hold the bare token, with no quotes or other text"
                )
        except Unavailable:
            if self._lease is None:
                raise
            return self._lease  # The file may be between two writes.
        if self._lease is None or self._lease.token != token:
            self._lease = self._look_up(token)
            self.tokens += 1
        self._file = file
        return self._lease

    def _look_up(self, token: str) -> _Lease:
        asked = self._clock()
        reply: Reply = Token(self._adapter(token)).lookup_self()
        if reply.status == 403:
            return _Lease(token)  # Dead, or not allowed to ask. The call itself will tell.
        if not reply.ok:
            raise reply.failure("look up its token")
        data = reply.part("data", _TokenData)
        return _lease(token, data.renewable, data.ttl, asked)

    def _extend(self, lease: _Lease) -> None:
        asked, renewed = self._clock(), None
        if lease.renewable:
            reply: Reply = Token(self._adapter(lease.token)).renew_self()
            if reply.ok:
                renewed = _lease(lease.token, True, reply.part("auth", _Grant).lease_duration or 0.1, asked)
            elif reply.status not in (400, 403) or reply.wrong_node:
                raise reply.failure("renew its token")
        if isinstance(self._auth, TokenAuth):
            self._lease = renewed or self._look_up(lease.token)  # Vault Agent may be renewing it.
        elif renewed and renewed.seconds >= lease.seconds:
            self._lease = renewed
        else:
            # A lease that comes back short has met its maximum TTL.
            self._lease = replace(renewed or lease, renewable=False)
            self._log_in()

    def _log_in(self) -> _Lease:
        assert not isinstance(self._auth, TokenAuth | AgentAuth)
        if self._closed:
            raise Unavailable("the backend has been closed")
        log_in, credential = _login_call(self._auth, self._adapter(None))
        last = self._rejection if self._rejection and self._rejection.credential == credential else None
        if last and self._clock() < last.until:
            raise LoginRejected(last.cause)
        if isinstance(self._auth, CertAuth):
            self._connection.close()  # A client certificate is read when a connection is made.
        asked, reply = self._clock(), log_in()
        if reply.ok and reply.body.get("auth") and (grant := reply.part("auth", _Grant)).client_token:
            old, self._lease = self._lease, _lease(grant.client_token, grant.renewable, grant.lease_duration, asked)
            self._rejection = None
            self.tokens += 1
            # A call that is still using the old token gets a 403, and is sent again with the new one.
            if old is not None and old.token != grant.client_token:
                self._revoke(old)
            return self._lease
        if not reply.ok and not reply.rejects_login:
            raise reply.failure("log in")
        pauses = _LOCKABLE_PAUSES if isinstance(self._auth, AppRoleAuth | UserpassAuth) else _OTHER_PAUSES
        count = last.count + 1 if last else 0
        why = reply.errors or "no token came back; is MFA required?"
        for secret in credential:
            why = why.replace(secret.value, "...")
        cause = f"denied: Vault rejected the login at auth/{self._auth.mount} ({why})"
        self._rejection = _Rejection(credential, cause, count, self._clock() + pauses[min(count, len(pauses) - 1)])
        raise LoginRejected(cause)

    def _revoke(self, lease: _Lease) -> None:
        """A token that cannot be revoked, such as a batch token, is left to expire."""
        if self._clock() < lease.expires:
            with contextlib.suppress(Unavailable):
                Token(self._adapter(lease.token)).revoke_self()

    def _adapter(self, token: str | None) -> Adapter:
        """A caching Vault Proxy answers a request that it has seen from memory, even with a revoked token.

        So a header makes each request unique.
        """
        unique = {"X-Kmsplugin-Request": secrets.token_hex(8)}
        return Adapter(lambda request: self._connection.send(replace(request, headers=unique), token))


def _lease(token: str, renewable: bool, seconds: float, since: float) -> _Lease:
    if not seconds:
        return _Lease(token)
    return _Lease(token, renewable, seconds, since + seconds, since + max(seconds / 2, 0.5))


def _login_call(
    auth: AppRoleAuth | CertAuth | JwtAuth | UserpassAuth, adapter: Adapter
) -> tuple[Callable[[], Reply], tuple[Secret, ...]]:
    """The call that logs in, and what it sends from files, which differs once those have changed."""
    match auth:
        case AppRoleAuth():
            secret = read_secret(auth.secret_id_file, "secret id file")
            role = (read_secret(auth.role_id_file, "role id file"),) if auth.role_id_file else ()
            role_id = role[0].value if role else auth.role_id
            return partial(AppRole(adapter).login, role_id, secret.value, mount_point=auth.mount), (secret, *role)
        case JwtAuth():
            secret = read_secret(auth.jwt_file, "JWT file")
            return partial(JWT(adapter).jwt_login, auth.role, secret.value, path=auth.mount), (secret,)
        case UserpassAuth():
            secret = read_secret(auth.password_file, "password file")
            # hvac escapes the parts of every path but this one.
            log_in = partial(Userpass(adapter).login, quote(auth.username), secret.value, mount_point=quote(auth.mount))
            return log_in, (secret,)
        case CertAuth():
            # hvac's Cert.login hands the files to requests. Here the connection already presents the certificate.
            log_in = partial(adapter.login, f"/v1/auth/{quote(auth.mount)}/login", json={"name": auth.role or ""})
            return log_in, (Secret(read_text(auth.cert_file, "certificate"), (0, 0, 0, 0)),)
