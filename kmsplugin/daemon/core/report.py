"""What the daemon says about itself. proto/admin.proto and `status --json` have the same fields."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import zip_longest
from typing import Literal, NamedTuple

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.core.backend import Kek

State = Literal["ok", "degraded", "failed"]


class Notice(NamedTuple):
    """One of the daemon's warnings."""

    text: str
    code: Code = Code.NONE


@dataclass(frozen=True)
class KeyReport:
    id: str
    version: int
    created: datetime | None = None
    active: bool = False
    algorithm: str = ""

    @classmethod
    def of(cls, kek: Kek, active: Kek | None) -> "KeyReport":
        return cls(kek.id, kek.version, kek.created, active is not None and kek.id == active.id, kek.algorithm)


@dataclass(frozen=True)
class BackendReport:
    name: str
    writes: bool
    state: State
    cause: str = ""
    grace_left_seconds: float | None = None
    credential_expires: datetime | None = None
    keys: tuple[KeyReport, ...] = ()
    # Whether every node that uses this backend sees the same keys, with nothing to copy.
    shared: bool = False
    keyring: str = ""  # The file of a local backend.
    only_in_memory: bool = False  # That file is gone or unreadable, and the daemon still serves its keys.
    lent: bool = False  # `kmsplugin migrate` has lent it to the daemon, and a restart would lose it.
    credential_warning: str = ""  # Why its next login will soon fail.
    settings_digest: str = ""  # By which a command knows that its own config has the same backend.
    code: Code = Code.NONE  # Of the cause.


@dataclass(frozen=True)
class CacheReport:
    entries: int
    size: int
    hits: int
    misses: int


@dataclass(frozen=True)
class Report:
    state: State
    healthz: str
    key_id: str
    key_hierarchy: bool
    backends: tuple[BackendReport, ...]
    cache: CacheReport
    warnings: tuple[str, ...] = ()
    rejected_pin_files: tuple[str, ...] = ()
    version: str = ""
    # Why the daemon is not running the config that it was last told to reload.
    reload_problem: str = ""
    # Key ids that Decrypt was recently asked for, and that no backend has.
    missing_key_ids: tuple[str, ...] = ()
    # How long this daemon has been writing with `key_id`.
    key_active_seconds: float = 0
    # Why the socket's name no longer leads to this daemon.
    socket_problem: str = ""
    log_lines_dropped: int = 0
    # Keys that left a backend while DEKs may still have been stored under them.
    lost_key_ids: tuple[str, ...] = ()
    # Why the last trial of a restart failed.
    restart_problem: str = ""
    # Whether `kmsplugin migrate` has begun on this node, and has not ended.
    migrating: bool = False
    # The recovery key to which new DEKs are sealed, from the config or from the keyring.
    recovery_public_key: str = ""
    warning_codes: tuple[Code, ...] = ()  # One for each of `warnings`, in the same order.

    @property
    def notices(self) -> list[Notice]:
        return [Notice(text, Code(code)) for text, code in zip_longest(self.warnings, self.warning_codes, fillvalue="")]

    def with_notices(self, more: Iterable[Notice]) -> "Report":
        """One with no text is left out."""
        notices = [notice for notice in (*self.notices, *more) if notice.text]
        return replace(
            self,
            warnings=tuple(notice.text for notice in notices),
            warning_codes=tuple(notice.code for notice in notices),
        )

    def trusting_only(self, names: Collection[str], cause: str) -> "Report":
        """The same, with every other backend that seemed to work as degraded by `cause`."""
        backends = tuple(
            replace(each, state="degraded", cause=cause) if each.state == "ok" and each.name not in names else each
            for each in self.backends
        )
        return replace(self, state=overall_state(backends), backends=backends)


@dataclass(frozen=True)
class RestartReport:
    """What a daemon that started now would find."""

    config_file: str = ""
    config_problem: str = ""  # Why it would exit at once.
    changed_settings: tuple[str, ...] = ()  # Those that differ from the running ones, and bear on keys or the socket.
    key_id: str = ""
    backends: tuple[BackendReport, ...] = ()  # One that could not safely be tried is "degraded".

    @property
    def problem(self) -> str:
        changed = self.changed_settings and f"{', '.join(self.changed_settings)} changed in its config file"
        return (
            self.config_problem
            or changed
            or "; ".join(f"{each.name}: {each.cause}" for each in self.backends if each.cause)
        )


def overall_state(backends: Sequence[BackendReport]) -> State:
    """The writer's, or degraded if only a reader fails. A key that a restart would lose is always a failure."""
    if any(each.only_in_memory for each in backends):
        return "failed"
    writer, *readers = backends
    return "degraded" if writer.state == "ok" and any(each.state != "ok" for each in readers) else writer.state
