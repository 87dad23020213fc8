"""Remembers what came of each login, so that a credential which was refused is not tried into a lockout."""

import time
from dataclasses import dataclass, field

from kmsplugin.daemon.errors import LoginRejected

# Vault locks an AppRole or a user after five failed logins from all nodes together, and forgets them only after 15
# minutes with none. If three nodes each wait an hour, there are 20 such minutes in every hour.
_LOCKABLE_PAUSE = 3600.0
_OTHER_PAUSES = (2.0, 5.0, 15.0, 60.0)


@dataclass
class LoginHistory:
    """The logins with one credential, for as long as its files stay as they are."""

    credential: object = field(repr=False)
    accepted: bool = False
    refusal: LoginRejected | None = None
    # The refusal says that the credential is wrong, and counts towards a lockout. Any other may pass by itself.
    is_wrong: bool = False
    _refusals: int = 0
    _retry_at: float = 0

    def note_success(self) -> None:
        self.accepted, self.refusal, self.is_wrong, self._refusals, self._retry_at = True, None, False, 0, 0

    def note_refusal(self, refusal: LoginRejected, *, is_wrong: bool) -> None:
        pause = _LOCKABLE_PAUSE if is_wrong else _OTHER_PAUSES[min(self._refusals, len(_OTHER_PAUSES) - 1)]
        self.refusal, self.is_wrong = refusal, is_wrong
        self._refusals, self._retry_at = self._refusals + 1, time.monotonic() + pause

    def raise_if_too_soon(self) -> None:
        if time.monotonic() < self._retry_at:
            self.raise_refusal()

    def raise_refusal(self) -> None:
        """As a new error each time, since one that is raised again keeps every earlier traceback."""
        if self.refusal:
            raise LoginRejected(self.refusal.cause, code=self.refusal.code)


class Logins:
    """One is shared by every backend of the daemon, so it outlasts reloads and trials of a restart."""

    def __init__(self) -> None:
        self._latest: dict[object, LoginHistory] = {}

    def history(self, settings: object, credential: object) -> LoginHistory:
        """A credential that has changed starts a new one, and so is tried at once."""
        known = self._latest.get(settings)
        if known is None or known.credential != credential:
            known = self._latest[settings] = LoginHistory(credential)
        return known
