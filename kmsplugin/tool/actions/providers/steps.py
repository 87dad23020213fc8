"""Chooses this node's next step: the furthest one that the rules allow. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool.actions.engine import Do, Done, Refuse, Scan, Step, Wait
from kmsplugin.tool.actions.rollout import RewriteObjects
from kmsplugin.tool.actions.scrub.members import DEFRAGMENTING
from kmsplugin.tool.checks.facts import Facts, ThisNode
from kmsplugin.tool.checks.verdicts import rollout
from kmsplugin.tool.checks.verdicts.rollout import DONE, READS, WRITES, Goal
from kmsplugin.tool.encryption import document
from kmsplugin.tool.encryption.document import Rule
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube.lock import Turn
from kmsplugin.tool.node.flags import FlagChanges
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG

_RESTARTING = Turn("restarting its apiserver", lasting=True)


@dataclass(frozen=True)
class StageFile:
    """An EncryptionConfiguration that this node could be given, and how the node would look with it."""

    rules: list[Rule]
    here: ThisNode

    @property
    def data(self) -> bytes:
        return document.dump(self.rules).encode()


@dataclass(frozen=True)
class ProviderState:
    """All that the choice depends on."""

    facts: Facts
    goal: Goal
    stage_files: Sequence[StageFile]
    flags_to_add: FlagChanges = field(default_factory=FlagChanges)
    flags_to_remove: FlagChanges = field(default_factory=FlagChanges)  # Once `disable` is done with kmsplugin.
    plaintext: bool = False  # Whether `disable` was given --plaintext.
    no_first_stage: ConfigError | None = None  # Why there is no file that only adds decryption.
    scanned: Facts | None = None  # The same facts with every stored object, once a choice has needed them.
    joining: bool = False  # This node has no apiserver yet.
    has_file: bool = True
    restart_pending: bool = False  # A run has changed the manifest, and has not seen the apiserver come back.
    needs_restart: Finding | None = None  # The operator must restart k3s before its apiserver can load a file.
    kubeadm_outdated: bool = False  # kubeadm-config differs from the manifest, whose flags are final.
    must_defragment: bool = False

    @property
    def stage(self) -> int:
        return self.goal.stage_of(self.facts.here.rules)

    @property
    def loaded(self) -> bool:
        """Whether this node's apiserver runs the file that is on disk."""
        return self.facts.local is not None and self.facts.local.rules == self.facts.here.rules


@dataclass(frozen=True)
class ReplaceFile:
    """Replace the file, which the apiserver loads by itself."""

    file: StageFile


@dataclass(frozen=True)
class Restart:
    """Change the apiserver's flags and mounts. If that gives it another file, `file` is written first."""

    change: FlagChanges
    file: StageFile | None = None


@dataclass(frozen=True)
class AwaitFile:
    """The apiserver has yet to load the file that is there."""


@dataclass(frozen=True)
class AwaitRestart:
    """The apiserver has yet to come back with the manifest that is there."""


@dataclass(frozen=True)
class PrepareToJoin:
    """A joining node must read the cluster's data from its first start, so it needs the file beforehand."""

    file: StageFile | None  # None if it has one.


@dataclass(frozen=True)
class RecordFlags:
    """Otherwise kubeadm's next upgrade would write a manifest with which the apiserver cannot read its Secrets."""


@dataclass(frozen=True)
class Defragment:
    """Take the values that were replaced out of etcd's database."""


Action = ReplaceFile | Restart | RewriteObjects | AwaitFile | AwaitRestart | PrepareToJoin | RecordFlags | Defragment


def choose(now: ProviderState) -> Step[Action]:
    facts, goal, here = now.facts, now.goal, now.facts.here
    if now.joining:
        return _join(now)
    if now.restart_pending:
        # A killed run has left the apiserver restarting, whoever holds the lock now.
        return Do(AwaitRestart(), replace(_RESTARTING, urgent=True))
    if goal.enabling and now.kubeadm_outdated:
        return _record_flags()
    has_rules = bool(here.file) and here.rules is not None
    left_kmsplugin = not goal.enabling and now.stage == DONE
    if now.flags_to_add and not left_kmsplugin:
        if has_rules and ENCRYPTION_FLAG not in now.flags_to_add.flags:
            # The file stays as it is until the apiserver has its mounts, so that it can restart at any moment.
            return _restart(now, now.flags_to_add)
        file = _furthest(now, restarts=True)
        return Do(Restart(now.flags_to_add, file), _RESTARTING) if isinstance(file, StageFile) else file
    if has_rules and not facts.api_problem and not now.loaded:
        return Refuse([now.needs_restart]) if now.needs_restart else Do(AwaitFile(), _loading(goal))
    if step := _rewrite(now):
        return step
    if now.stage < DONE:
        file = _furthest(now, restarts=False)
        return Do(ReplaceFile(file), _loading(goal)) if isinstance(file, StageFile) else file
    if left_kmsplugin and now.flags_to_remove:
        return _restart(now, now.flags_to_remove)
    return _finish(now)


def _join(now: ProviderState) -> Step[Action]:
    turn = Turn("preparing to join", urgent=True)
    if now.has_file:
        return Do(PrepareToJoin(None), turn)
    objections = [rollout.against_joining(replace(now.facts, here=file.here)) for file in now.stage_files]
    if fewest := min(objections, key=len):
        return Wait(fewest)
    return Do(PrepareToJoin(now.stage_files[objections.index([])]), turn)


def _rewrite(now: ProviderState) -> Step[Action] | None:
    """None if this is not the time for stage 3, or nothing is left for it."""
    if now.stage < WRITES or rollout.behind(now.facts, now.goal, WRITES):
        return None
    if now.scanned is None:
        return Scan()
    if not (left := rollout.left_to_rewrite(now.scanned, now.goal)):
        return None
    if objections := rollout.against_rewrite(now.scanned, now.goal):
        return Wait(objections)
    return RewriteObjects(left).step()


def _restart(now: ProviderState, change: FlagChanges) -> Step[Action]:
    objections = _against(now, now.facts.here, restarts=True)
    if objections is None:
        return Scan()
    return Wait(objections) if objections else Do(Restart(change), _RESTARTING)


def _finish(now: ProviderState) -> Step[Action]:
    if behind := rollout.behind(now.facts, now.goal, DONE):
        return Wait(behind)
    if now.scanned is None:
        return Scan()
    if unfinished := rollout.unfinished(now.scanned, now.goal):
        return Wait(unfinished)
    # While the nodes of a `disable` drop their flags one by one, kubeadm-config must keep them for the others.
    if now.kubeadm_outdated:
        return _record_flags()
    return Do(Defragment(), DEFRAGMENTING) if now.must_defragment else Done()


def _furthest(now: ProviderState, *, restarts: bool) -> StageFile | Wait | Scan:
    goal = now.goal
    if not goal.enabling and not now.plaintext and (to_plaintext := rollout.against_plaintext(now.facts, goal)):
        return Wait(to_plaintext)
    # A node that is at the end already may still have to move its file.
    least = min(now.stage + 1, DONE)
    stage, objections = DONE, list[Finding]()
    for file in reversed(now.stage_files):
        if (reached := goal.stage_of(file.here.rules)) < least:
            continue
        if (found := _against(now, file.here, restarts=restarts)) is None:
            return Scan()
        if not found:
            return file
        stage, objections = reached, found
    if now.no_first_stage and now.stage < READS and len(now.facts.apiservers) > 1:
        raise now.no_first_stage
    behind = rollout.behind(now.facts, goal, {WRITES: READS, DONE: WRITES}.get(stage, 0))
    if not behind:
        return Wait(objections)
    # Where other nodes are behind, that is the cause of whatever was found between them and this one.
    return Wait(behind + [each for each in objections if each.status == "failed" and each.topic != "agree"])


def _against(now: ProviderState, here: ThisNode, *, restarts: bool) -> list[Finding] | None:
    """None if only a scan can tell. That is the slow part, so it is left out while anything else speaks against."""
    proposed = replace(here, mount_problems=()) if restarts else here
    if objections := rollout.against_file(replace(now.facts, here=proposed), restarts=restarts):
        return objections
    if now.scanned is None:
        return None
    return rollout.against_file(replace(now.scanned, here=proposed), restarts=restarts)


def _loading(goal: Goal) -> Turn:
    return Turn(f"loading a file for `{'enable' if goal.enabling else 'disable'}`", shared=True, lasting=True)


def _record_flags() -> Do[Action]:
    return Do(RecordFlags(), Turn("changing kubeadm-config", urgent=True))
