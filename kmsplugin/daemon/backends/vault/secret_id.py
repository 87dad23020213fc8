"""Learns how long an AppRole's secret id will go on working. A lookup spends no use, and never locks the role."""

import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from kmsplugin.daemon.backends.vault.connection import Call
from kmsplugin.daemon.backends.vault.credentials import Credential, read_credential
from kmsplugin.daemon.backends.vault.reply import Reply
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.config.schema import AppRoleAuth
from kmsplugin.daemon.errors import LoginRejected, Unavailable

_LOOKUP_KEPT = 300.0
_FEW_USES, _SOON = 3, timedelta(days=7)
_DEAD = "its secret id has expired, is used up or was destroyed"


class _Life(Struct):
    """A zero stands for no limit."""

    secret_id_num_uses: int
    secret_id_ttl: int
    expiration_time: datetime

    @property
    def left(self) -> timedelta:
        return self.expiration_time - datetime.now(UTC) if self.secret_id_ttl else timedelta.max


class SecretId:
    """The secret id that is in the file now, as Vault last described it."""

    def __init__(self, auth: AppRoleAuth, send: Callable[[Call], Reply]) -> None:
        self._auth, self._send = auth, send
        self._role_id = self._role = ""  # Those of the last login.
        self._life: _Life | None = None
        self._looked_up: tuple[object, float] = None, 0  # Which credential, and when.

    @property
    def is_unlimited(self) -> bool:
        """Whether it is known to allow any number of logins."""
        return self._life is not None and not self._life.secret_id_num_uses

    def note_login(self, credential: Credential, role: str) -> None:
        self._role_id, self._role, self._looked_up = credential.secrets[0].value, role, (None, 0)

    def look_up(self, *, kept: float = 0) -> bool:
        """False if that cannot be done. Raises LoginRejected if it is dead. An answer counts for `kept` seconds."""
        secrets = read_credential(self._auth).secrets
        if secrets == self._looked_up[0] and time.monotonic() - self._looked_up[1] < kept:
            return self._life is not None
        role_id, secret_id = (each.value for each in secrets)
        life, mount = None, self._auth.mount
        if self._role and role_id == self._role_id:
            reply = self._send(lambda client: client.auth.approle.read_secret_id(self._role, secret_id, mount))
            life = reply.part("data", _Life) if reply.ok and reply.body.get("data") else None
            if (reply.ok and (life is None or life.left < timedelta())) or "does not exist" in reply.errors:
                self._life, self._looked_up = None, (None, 0)
                raise LoginRejected(
                    f"denied: Vault would reject the login at auth/{mount}: {_DEAD}", code=Code.SECRET_ID_UNUSABLE
                )
            if not reply.ok and reply.status != 403:
                raise reply.failure("look up its secret id")
        self._life, self._looked_up = life, (secrets, time.monotonic())
        return life is not None

    def is_hidden(self) -> bool:
        """Whether the policy lacks the right to look it up."""
        try:
            return not self.look_up()
        except Unavailable:
            return False

    def warning(self) -> str:
        """Says so if it will soon stop working."""
        try:
            self.look_up(kept=_LOOKUP_KEPT)
        except LoginRejected:
            return _DEAD
        except Unavailable:
            pass  # What was last known still holds.
        if (life := self._life) is None:
            return ""
        # One that is short-lived on purpose is replaced by a program, which gets two thirds of its life to do so.
        if life.left < min(_SOON, timedelta(seconds=life.secret_id_ttl / 3)):
            return f"its secret id expires at {life.expiration_time.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"
        if 0 < life.secret_id_num_uses <= _FEW_USES:
            return f"its secret id has only {life.secret_id_num_uses} of its uses left, and each login spends one"
        return ""
