"""What is known of one backend, and the pure step that moves it on. docs/outages.md has the same rules as a table."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.core.backend import Kek, Listing
from kmsplugin.daemon.core.report import State
from kmsplugin.daemon.errors import NoWritingKey, Unavailable

_NO_ANSWER = "no answer yet"


@dataclass(frozen=True)
class BackendState:
    """One backend at one moment. It holds no secret, and only `step` makes the next one."""

    writes: bool
    grace: float
    revocable: bool = True  # If not, the grace never ends, since memory may hold the last copy of its keys.
    answered: bool = False
    keks: Mapping[str, Kek] = field(default_factory=dict)
    remembered: Mapping[str, Kek] = field(default_factory=dict)  # Not in `keks`, and still good for a Decrypt.
    # The key that the backend says should write, and the key that does: it becomes active once a probe has opened.
    candidate: Kek | None = None
    active: Kek | None = None
    # The backend has said that it has no key to write with, which is not the same as saying nothing.
    keyless: bool = False
    cause: str = _NO_ANSWER
    code: Code = Code.UNREACHABLE
    failing_since: float | None = None
    # It has never answered, or has been failing for the whole grace. Nothing of it is then served from memory.
    closed: bool = True
    # Since when its listings have lacked the newest keys with no sign that those still exist.
    behind_since: float | None = None
    lost: frozenset[str] = frozenset()  # Keys that vanished while DEKs may still have been stored under them.
    replaced: frozenset[str] = frozenset()  # Keys that no longer open what they once did.
    credential_expires: datetime | None = None
    credential_warning: str = ""
    warnings: tuple[str, ...] = ()

    @property
    def failing(self) -> bool:
        return not self.answered or self.failing_since is not None

    @property
    def serves(self) -> bool:
        """Whether the apiserver can use it, if only from memory."""
        return not self.closed and not (self.writes and self.active is None)

    @property
    def only_in_memory(self) -> bool:
        """Whether its keys would be gone after a restart, because their file is."""
        return not self.revocable and self.failing and not self.closed

    @property
    def health(self) -> State:
        if not self.serves or self.only_in_memory:
            return "failed"
        return "degraded" if self.failing else "ok"

    @property
    def served(self) -> frozenset[str]:
        """The KEKs whose secrets may be held in memory."""
        return frozenset(() if self.closed else (*self.keks, *self.remembered))

    @property
    def closes_at(self) -> float | None:
        if self.revocable and self.answered and self.failing_since is not None:
            return self.failing_since + self.grace
        return None

    @property
    def write_refusal(self) -> type[NoWritingKey | Unavailable] | None:
        """The error that an Encrypt gets at once, if there is one."""
        if self.keyless and not self.failing:
            return NoWritingKey
        return Unavailable if self.closed or self.active is None or self.active.id in self.replaced else None


@dataclass(frozen=True)
class Listed:
    """The backend has said which keys it has."""

    listing: Listing


@dataclass(frozen=True)
class Sampled:
    """The backend was asked to unwrap something that this key is known to have wrapped."""

    kek_id: str
    opened: bool


@dataclass(frozen=True)
class Worked:
    """A refresh has ended well. `proven` is the key that it saw at work, if it saw one."""

    proven: Kek | None


@dataclass(frozen=True)
class Failed:
    cause: str
    code: Code = Code.NONE


@dataclass(frozen=True)
class TimePassed:
    pass


@dataclass(frozen=True)
class Reloaded:
    """The backend goes on under a new config. With `writes_anew`, it has yet to prove that it can write so."""

    writes: bool
    grace: float
    writes_anew: bool


Event = Listed | Sampled | Worked | Failed | TimePassed | Reloaded


def step(state: BackendState, event: Event, now: float) -> BackendState:
    match event:
        case Listed(listing):
            state = _listed(state, listing, now)
        case Sampled(kek_id, opened):
            state = replace(state, replaced=state.replaced - {kek_id} if opened else state.replaced | {kek_id})
        case Worked(proven):
            active = proven if state.writes else state.candidate
            behind_since = None if proven else state.behind_since
            state = replace(state, active=active, failing_since=None, behind_since=behind_since)
            if not (state.writes and state.keyless):
                state = replace(state, cause="", code=Code.NONE)
        case Failed(cause, code):
            since = now if state.failing_since is None else state.failing_since
            state = replace(state, cause=cause, code=code, failing_since=since)
        case Reloaded(writes, grace, writes_anew):
            # A reload is the operator's word that losses are dealt with, but not while the key in question writes.
            still = state.replaced & {kek.id for kek in (state.active, state.candidate) if kek and writes}
            state = replace(state, writes=writes, grace=grace, lost=frozenset(), replaced=still)
            if writes_anew:
                state = replace(state, active=None, cause=state.cause or _NO_ANSWER)
    # The one place where the grace is enforced.
    closes_at = state.closes_at
    return replace(state, closed=not state.answered or (closes_at is not None and now >= closes_at))


def _listed(state: BackendState, listing: Listing, now: float) -> BackendState:
    keks = {kek.id: kek for kek in listing.keys}
    state = replace(
        state,
        credential_expires=listing.credential_expires,
        credential_warning=listing.credential_warning,
        warnings=listing.warnings,
    )
    if listing.may_lag and _is_earlier(listing, state):
        # A replica that lags looks just like a restore. It is believed only once it has stayed so, and the newest
        # key has not been seen at work meanwhile.
        since = now if state.behind_since is None else state.behind_since
        if now - since < listing.may_lag:
            return replace(state, behind_since=since)
    # A key below the active version that goes was retired. Any other was lost.
    floor = min(state.active.version, listing.active.version) if state.active and listing.active else 0
    lost = state.lost | {kek.id for kek in state.keks.values() if kek.version >= floor}
    keyless = isinstance(listing.writer, NoWritingKey)
    active = keks.get(state.active.id) if state.active and not keyless else None
    cause, code = state.cause, state.code
    if state.writes and isinstance(listing.writer, NoWritingKey):
        cause, code = str(listing.writer), listing.writer.code
    elif state.writes and state.active and not active:
        cause, code = "its active key is gone", Code.KEY_LOST
    return replace(
        state,
        answered=True,
        keks=keks,
        remembered={kek.id: kek for kek in listing.remembered},
        candidate=listing.active,
        active=active,
        keyless=keyless,
        cause=cause,
        code=code,
        behind_since=None,
        lost=frozenset(lost - keks.keys()),
    )


def _is_earlier(listing: Listing, state: BackendState) -> bool:
    """Whether this is what the backend listed before its last rotations: nothing new, and the newest missing."""
    theirs, ours = listing.active, state.candidate
    if theirs is None or ours is None or theirs.version >= ours.version:
        return False
    return theirs.id in state.keks or all(kek.version > theirs.version for kek in state.keks.values())


def lost_keys(backend: str, ids: list[str], state: BackendState) -> str:
    """With no key left to write with, a rewrite alone cannot save anything."""
    rescue = "run `kmsplugin reencrypt`" if state.candidate else "move to a new key with `kmsplugin migrate`"
    return f"{backend} no longer has {', '.join(ids)}; restore what was lost, or {rescue} before any apiserver restarts"


def replaced_key(kek_id: str) -> str:
    return (
        f"{kek_id} no longer decrypts what it encrypted, so its material was replaced. Do not restart anything. Put "
        "the old key back, or run `kmsplugin key rotate` and `kmsplugin reencrypt --all`, and then reload the daemon"
    )
