"""Chooses this node's next stage of `migrate`. It does no I/O."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from kmsplugin.daemon.codes import Code
from kmsplugin.tool.actions.engine import Do, Done, Refuse, Scan, Step, Wait
from kmsplugin.tool.actions.rollout import RewriteObjects
from kmsplugin.tool.checks.facts import DaemonKeys, Facts
from kmsplugin.tool.checks.verdicts import migration
from kmsplugin.tool.checks.verdicts.rollout import DONE, READS, UNTOUCHED, WRITES
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube.lock import Turn

NO_DAEMON = Finding(
    "failed", "seen", "the daemon is not running", "run `systemctl start kmsplugin`", code=Code.NO_DAEMON
)


@dataclass(frozen=True)
class MigrationState:
    """All that the choice depends on."""

    facts: Facts  # With the stored objects counted, and not opened.
    key_id: str  # With which the new config encrypts.
    later_keys: DaemonKeys  # What this node would hold at stage 2.
    # How far the config on disk has come.
    decrypts: bool = False
    encrypts: bool = False
    finished: bool = False
    daemon_runs: bool = True
    keyring_gone: bool = False  # The config names one that is missing, so no daemon can start with it.
    reloaded: bool = True  # This run has had the daemon load the config that is on disk.
    edited: Finding | None = None  # A person has changed that config since the daemon loaded it.
    keys_offered: bool = False  # The operator has given keys to lend.
    keys_to_lend: bool = False  # Some object needs one of those, and the daemon lacks it.
    against_goal: list[Finding] = field(default_factory=list)  # Why the new config must not drop the recovery key.
    unsaved_recovery_key: Finding | None = None
    scanned: Facts | None = None  # The same facts with every object opened, once a choice has needed them.

    @property
    def stage(self) -> int:
        if self.finished:
            return DONE
        if self.encrypts:
            return WRITES
        return READS if self.decrypts else UNTOUCHED


class ConfigAction(Enum):
    """What is done to the daemon. Each stage is a config on disk, so a restart keeps its place."""

    RELOAD = auto()
    DECRYPT = auto()  # Stage 1.
    ENCRYPT = auto()  # Stage 2.
    AWAIT_APISERVER = auto()
    FINISH = auto()  # Stage 4.


Action = ConfigAction | RewriteObjects


def choose(now: MigrationState) -> Step[Action]:
    facts = now.facts
    # With the key in its text, two different migrations never share the lock.
    turn = Turn(f"migrating to {now.key_id}", shared=True, lasting=True)
    if objections := _less_protection(now):
        return Refuse(objections)
    if now.edited:
        return Refuse([now.edited])
    if now.daemon_runs and not now.reloaded:
        # A run that was killed may have left a file that the daemon has not loaded.
        return Do(ConfigAction.RELOAD, replace(turn, urgent=True))
    if not now.daemon_runs and (now.encrypts or not now.keyring_gone):
        return Refuse([NO_DAEMON])
    if objections := migration.against_replacing(facts, now.later_keys):
        return Refuse(objections)
    if now.daemon_runs and (now.keys_to_lend or not now.decrypts):
        # Decrypting with more keys can hurt no other node, and the API may be waiting for just that.
        return Do(ConfigAction.DECRYPT, replace(turn, urgent=True))
    if not now.encrypts:
        if objections := migration.against_writing(facts, now.key_id, _migrating_nodes(now)):
            return Wait(objections)
        return Do(ConfigAction.ENCRYPT, replace(turn, urgent=bool(facts.here.keys.problem)))
    return _after_stage_two(now, turn)


def _less_protection(now: MigrationState) -> list[Finding]:
    # A node that is broken, or needs lent keys, must get its keys back before anything else can be done.
    if now.facts.here.keys.problem or now.keys_offered:
        return now.against_goal
    unsaved = [now.unsaved_recovery_key] if now.unsaved_recovery_key else []
    return [*now.against_goal, *migration.against_other_writers(now.facts), *unsaved]


def _migrating_nodes(now: MigrationState) -> list[str]:
    """Those whose records say that they are migrating, and that they hold the new key."""
    migrating = (record for record in now.facts.records if record.keys.migrating)
    return [record.host for record in migrating if DaemonKeys(holds=record.keys.holds).opens(now.key_id)]


def _after_stage_two(now: MigrationState, turn: Turn) -> Step[Action]:
    facts, keys = now.facts, now.facts.here.keys
    if keys.problem:
        return Refuse(
            [Finding("failed", "seen", f"kmsplugin: {keys.problem}", "run `kmsplugin doctor`", code=keys.code)]
        )
    if facts.local and migration.not_following(facts, [facts.local]):
        return Do(ConfigAction.AWAIT_APISERVER, turn)
    # The key may have been rotated since the new config was tried, so this goes by the daemon's.
    if stale := migration.stale(facts, keys.writes):
        objections = migration.against_other_writers(facts) or migration.against_rewriting(facts)
        return Wait(objections) if objections else RewriteObjects(stale).step()
    if not now.finished:
        objections = migration.against_dropping(facts)
        return Wait(objections) if objections else Do(ConfigAction.FINISH, turn)
    if now.scanned is None:
        return Scan()
    unfinished = migration.unfinished(now.scanned)
    return Wait(unfinished) if unfinished else Done()
