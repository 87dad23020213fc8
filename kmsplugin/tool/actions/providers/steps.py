"""Chooses this node's next step: the furthest one that the rules allow. It does no I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool.actions.rollout import Blocked, require
from kmsplugin.tool.checks.facts import Facts, ThisNode
from kmsplugin.tool.checks.verdicts import rollout
from kmsplugin.tool.checks.verdicts.rollout import DONE, READS, WRITES, Goal
from kmsplugin.tool.encryption import document
from kmsplugin.tool.encryption.document import Rule
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.node.flags import FlagChanges
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG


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
    scan: Callable[[], Facts]  # The same facts with every stored object. It is slow the first time.
    goal: Goal
    stage_files: Sequence[StageFile]
    flags_to_add: FlagChanges = field(default_factory=FlagChanges)
    flags_to_remove: FlagChanges = field(default_factory=FlagChanges)  # Once `disable` is done with kmsplugin.
    plaintext: bool = False  # Whether `disable` was given --plaintext.
    no_first_stage: ConfigError | None = None  # Why there is no file that only adds decryption.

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
class RewriteObjects:
    groups: list[ObjectGroup]


@dataclass(frozen=True)
class AwaitFile:
    """The apiserver has yet to load the file that is there."""


Choice = ReplaceFile | Restart | RewriteObjects | AwaitFile


def choose(now: ProviderState) -> Choice | None:
    """Returns None once the whole cluster is done. Raises Blocked."""
    facts, goal, here = now.facts, now.goal, now.facts.here
    left_kmsplugin = not goal.enabling and now.stage == DONE
    if now.flags_to_add and not left_kmsplugin:
        if here.file and here.rules is not None and ENCRYPTION_FLAG not in now.flags_to_add.flags:
            # The file stays as it is until the apiserver has its mounts, so that it can restart at any moment.
            require(_against(now, here, restarts=True))
            return Restart(now.flags_to_add)
        return Restart(now.flags_to_add, _furthest(now, restarts=True))
    if here.file and here.rules is not None and not facts.api_problem and not now.loaded:
        return AwaitFile()
    all_write = now.stage >= WRITES and not facts.api_problem and not rollout.behind(facts, goal, WRITES)
    if all_write and (left := rollout.left_to_rewrite(now.scan(), goal)):
        require(rollout.against_rewrite(now.scan(), goal))
        return RewriteObjects(left)
    if now.stage < DONE:
        return ReplaceFile(_furthest(now, restarts=False))
    if left_kmsplugin and now.flags_to_remove:
        require(_against(now, here, restarts=True))
        return Restart(now.flags_to_remove)
    require(rollout.behind(facts, goal, DONE) or rollout.unfinished(now.scan(), goal))
    return None


def for_joining(now: ProviderState) -> StageFile:
    objections = [rollout.against_joining(replace(now.facts, here=file.here)) for file in now.stage_files]
    require(min(objections, key=len))
    return now.stage_files[objections.index([])]


def _furthest(now: ProviderState, *, restarts: bool) -> StageFile:
    goal = now.goal
    if not goal.enabling and not now.plaintext:
        require(rollout.against_plaintext(now.facts, goal))
    # A node that is at the end already may still have to move its file.
    least = min(now.stage + 1, DONE)
    stage, objections = DONE, list[Finding]()
    for file in reversed(now.stage_files):
        if (reached := goal.stage_of(file.here.rules)) >= least:
            stage, objections = reached, _against(now, file.here, restarts=restarts)
            if not objections:
                return file
    if now.no_first_stage and now.stage < READS and len(now.facts.apiservers) > 1:
        raise now.no_first_stage
    # Where other nodes are behind, that is the cause of whatever the rules found between them and this one.
    behind = rollout.behind(now.facts, goal, {WRITES: READS, DONE: WRITES}.get(stage, 0))
    own = [each for each in objections if not behind or (each.status == "failed" and each.topic != "agree")]
    raise Blocked(behind + own)


def _against(now: ProviderState, here: ThisNode, *, restarts: bool) -> list[Finding]:
    proposed = replace(here, mount_problems=()) if restarts else here

    def ask(facts: Facts) -> list[Finding]:
        return rollout.against_file(replace(facts, here=proposed), restarts=restarts)

    # The scan is the slow part, so it is left out while anything else speaks against the step.
    return ask(now.facts) or ask(now.scan())
