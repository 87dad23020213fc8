"""Keeps a Vault token alive: logs in, renews, logs in again before the token dies, and revokes what it is done with."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Annotated

from msgspec import Meta, Struct

from kmsplugin.daemon.backends.logins import LoginHistory, Logins
from kmsplugin.daemon.backends.vault.connection import Call, Connection
from kmsplugin.daemon.backends.vault.credentials import (
    Credential,
    read_credential,
    read_token,
    spends_a_use,
    why_rejected,
)
from kmsplugin.daemon.backends.vault.reply import Reply
from kmsplugin.daemon.backends.vault.secret_id import SecretId
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.config.schema import AppRoleAuth, LoginAuth, TokenAuth, UserpassAuth
from kmsplugin.daemon.errors import Unavailable, Untried
from kmsplugin.daemon.files import Secret

NEVER = float("inf")
_RENEWAL_TIMEOUT = 30.0  # A renewal is a write to Vault's storage, which can be slow while transit is quick.
_STANDBY_LAG, _STANDBY_PAUSE = 2.0, 0.25
_MOST_TRIES = 12


class _TokenData(Struct):
    ttl: float
    renewable: bool = False
    accessor: str = ""
    num_uses: int = 0


class _Grant(Struct):
    client_token: Annotated[str, Meta(pattern=r"^[!-~]*\Z")] = ""
    accessor: str = ""
    lease_duration: float = 0
    renewable: bool = False
    num_uses: int = 0
    metadata: dict[str, str] | None = None


@dataclass
class Token:
    """One token, and when it needs attention. Times are time.monotonic."""

    value: str = field(repr=False)
    accessor: str = ""  # Set only if our own login has made it.
    uses: float = NEVER
    renewable: bool = False
    seconds: float = NEVER
    expires: float = NEVER
    due: float = NEVER  # When to renew it or replace it.
    arrived: float = field(default_factory=time.monotonic)

    def lasting(self, seconds: float, since: float, *, renewable: bool) -> "Token":
        if seconds:
            self.renewable, self.seconds = renewable, seconds
            self.expires, self.due = since + seconds, since + max(seconds / 2, 0.5)
        return self


class Login:
    """Sends calls with a live token. Its threads take turns to log in, so that one login serves them all."""

    def __init__(self, connection: Connection, auth: TokenAuth | LoginAuth, logins: Logins) -> None:
        self._connection, self._auth, self._logins = connection, auth, logins
        self._lock, self._renewing = threading.Lock(), threading.Lock()
        self.token: Token | None = None
        self._file: Secret | None = None
        self.secret_id: SecretId | None = None
        if isinstance(auth, AppRoleAuth) and spends_a_use(auth):
            self.secret_id = SecretId(auth, lambda call: self._about(self._take(), call))
        self._futile_pause, self._futile_until = 0.0, -NEVER
        self._closed = False

    @property
    def expires(self) -> datetime | None:
        if (token := self.token) is None or token.expires == NEVER:
            return None
        return (datetime.now(UTC) + timedelta(seconds=token.expires - time.monotonic())).replace(microsecond=0)

    @property
    def due_in(self) -> float | None:
        token = self.token
        return None if token is None or token.due == NEVER else max(0.05, token.due - time.monotonic())

    def send(self, connection: Connection, call: Call, *, optional: bool, repeatable: bool) -> Reply:
        """After a 403 it tries again, with a new token if need be, unless the right to the call is `optional`."""
        replaced = False
        for _ in range(_MOST_TRIES):
            token = self._take()
            reply = connection.send(call, token.value, repeatable=repeatable)
            if reply.status not in (403, 412) or (optional and reply.status == 403 and not reply.token_is_dead):
                break
            if reply.token_is_dead and (token is not self.token or not token.uses):
                continue  # Other calls have used it up, or replaced it.
            if time.monotonic() < token.arrived + _STANDBY_LAG and token.uses == NEVER:
                time.sleep(_STANDBY_PAUSE)  # A standby may not know a token that was made a moment ago.
            elif replaced or reply.status == 412 or not (replaced := self._replace(token, dead=reply.token_is_dead)):
                break
        if replaced and reply.status != 403:
            self._futile_pause, self._futile_until = 0.0, -NEVER
        return reply

    def vouches_for_next_login(self, *, may_log_in: bool) -> bool:
        """True if a restart's login is known to work, and False if one should be made to find out. Else it raises."""
        if self.secret_id is None:
            return False
        _, history = self._credential()
        history.raise_if_too_soon()
        if history.refusal and may_log_in:
            return False
        if history.is_wrong:
            history.raise_refusal()
        if self.secret_id.look_up() or (history.accepted and not may_log_in):
            return True
        if may_log_in:
            return False
        raise Untried("its secret id has changed, and the daemon may not look it up; `kmsplugin check` tries it")

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(Unavailable), self._turn():
            token, self.token = self.token, None
            self._revoke(token)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if not self._lock.acquire(timeout=self._connection.timeout):
            raise Unavailable(
                f"no answer from Vault to a login in {self._connection.timeout:g}s", code=Code.UNREACHABLE
            )
        try:
            yield
        finally:
            self._lock.release()

    def _take(self) -> Token:
        """A token for one request. A renewal that is due runs beside that request, and is not waited for."""
        with self._turn():
            token, now = self.token, time.monotonic()
            if isinstance(self._auth, TokenAuth):
                token = self._from_file(self._auth)
            else:
                if token is None or now >= token.expires or token.uses < 1:
                    token = self.token = self._log_in()
                token.uses -= 1
            if now >= token.due:
                token.due = now + max(1.0, min(10.0, (token.expires - now) / 4))  # In case the renewal fails.
                if self._renewing.acquire(blocking=False):
                    threading.Thread(target=self._renew, args=(token,), daemon=True).start()
            return token

    def _replace(self, refused: Token, *, dead: bool) -> bool:
        """Whether there is now another token to try."""
        with self._turn():
            if isinstance(self._auth, TokenAuth):
                self._file = None  # A rewrite within one tick of the clock leaves a file's stamp as it was.
                return self._from_file(self._auth) is not refused
            if self.token is not refused or dead:
                self.token = None if self.token is refused else self.token
                return True
            if time.monotonic() < self._futile_until:
                return False
            self._futile_pause = min(60.0, 2 * self._futile_pause or 1.0)
            self._futile_until = time.monotonic() + self._futile_pause
            # A new token helps if the role has gained a policy, which is not worth a secret id's last uses.
            # OpenBao's 403 does not say that a token is dead, so the token is also asked about.
            is_free = self.secret_id is None or self.secret_id.is_unlimited
            if not is_free and self._about(refused, lambda client: client.auth.token.lookup_self()).ok:
                return False
            self.token = self._log_in()
        self._revoke(refused)
        return True

    def _from_file(self, auth: TokenAuth) -> Token:
        if self.token is not None and self._file is not None and self._file.is_current(auth.token_file):
            return self.token
        try:
            file = read_token(auth.token_file)
        except Unavailable:
            if self.token is None:
                raise
            return self.token  # The file may be between two writes.
        if self.token is None or self.token.value != file.value:
            self.token = self._look_up(Token(file.value))
        self._file = file
        return self.token

    def _look_up(self, token: Token) -> Token:
        asked, reply = time.monotonic(), self._about(token, lambda client: client.auth.token.lookup_self())
        if reply.status in (403, 412):
            # It is dead, too new for this standby, or not allowed to ask. The call itself will tell.
            if time.monotonic() < token.arrived + _STANDBY_LAG:
                token.due = token.arrived + _STANDBY_LAG
            elif token.expires == NEVER:
                token.due = NEVER
            return token
        if not reply.ok:
            raise reply.failure("look up its token")
        data = reply.part("data", _TokenData)
        token.uses, token.due = data.num_uses or NEVER, NEVER
        return token.lasting(data.ttl, asked, renewable=data.renewable)

    def _renew(self, token: Token) -> None:
        """Runs in a thread of its own, and holds no lock that a call needs while Vault answers."""
        try:
            asked, before = time.monotonic(), token.seconds
            if token.renewable:
                reply = self._about(token, lambda client: client.auth.token.renew_self(), slow=True)
                if reply.ok:
                    token.lasting(reply.part("auth", _Grant).lease_duration or 0.1, asked, renewable=True)
                    # A lease that comes back short has met its maximum TTL.
                    if token.seconds >= before or isinstance(self._auth, TokenAuth):
                        return
                elif reply.status not in (400, 403) or reply.wrong_node:
                    return
            if isinstance(self._auth, TokenAuth):
                self._look_up(token)  # Vault Agent may be renewing it.
                return
            token.renewable = False
            newer = self._log_in()
            with self._lock:
                older, self.token = (newer, None) if self._closed else (self.token, newer)
            # A call that is still using the old token gets a 403, and is sent again with the new one.
            self._revoke(older)
        except Unavailable:
            pass  # The token is still good, and its next turn is set.
        finally:
            self._renewing.release()

    def _log_in(self) -> Token:
        assert isinstance(self._auth, LoginAuth)
        if self._closed:
            raise Unavailable("the backend has been closed")
        credential, history = self._credential()
        history.raise_if_too_soon()
        asked = time.monotonic()
        reply = self._connection.send(credential.log_in, "", namespace=self._auth.namespace, repeatable=False)
        if reply.ok and reply.body.get("auth") and (grant := reply.part("auth", _Grant)).client_token:
            history.note_success()
            if self.secret_id:
                self.secret_id.note_login(credential, (grant.metadata or {}).get("role_name", ""))
            # A token that comes from a Proxy's cache was made for someone else's login.
            token = Token(grant.client_token, "" if reply.cached else grant.accessor, grant.num_uses or NEVER)
            return token.lasting(grant.lease_duration, asked, renewable=grant.renewable)
        if not reply.ok and not reply.rejects_login:
            raise reply.failure("log in")
        # A 403 says nothing of the credential, and does not count towards a lockout.
        lockable = isinstance(self._auth, AppRoleAuth | UserpassAuth) and reply.status != 403
        refusal = why_rejected(reply, self._auth, credential)
        history.note_refusal(refusal, is_wrong=lockable)
        raise refusal

    def _credential(self) -> tuple[Credential, LoginHistory]:
        assert isinstance(self._auth, LoginAuth)
        credential = read_credential(self._auth)
        return credential, self._logins.history((*self._connection.addresses, self._auth), credential.secrets)

    def _revoke(self, token: Token | None) -> None:
        """Only if Vault confirms that it is our login's. A Proxy or a gateway may put its own token in its place."""
        if token and token.accessor and time.monotonic() < token.expires:
            with contextlib.suppress(Unavailable):
                reply = self._about(token, lambda client: client.auth.token.lookup_self())
                if reply.ok and reply.part("data", _TokenData).accessor == token.accessor:
                    self._about(token, lambda client: client.auth.token.revoke_self())

    def _about(self, token: Token, call: Call, *, slow: bool = False) -> Reply:
        """A call about the token or its login, which belongs in the login's namespace."""
        timeout = _RENEWAL_TIMEOUT if slow else 0
        return self._connection.send(
            call, token.value, namespace=self._auth.namespace, repeatable=not slow, timeout=timeout
        )
