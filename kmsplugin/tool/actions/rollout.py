"""Runs a change that every node must make in stages, where a stage waits until the other nodes have caught up.

Nothing records how far a rollout has come. Each run reads that from the files and the cluster, so a run that was
killed can simply be started again.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from kmsplugin.daemon.atomic import locked_folder
from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.actions.rewrite import Rewriter
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube.client import Unreachable
from kmsplugin.tool.kube.lock import ClusterLock, LockHeld
from kmsplugin.tool.output import tell

# How long to keep waiting after the last sign that the command is also running on other nodes.
_LINGER = 20.0
_MOST_REWRITES = 3
REWRITING_OBJECTS = "rewriting objects"


class Blocked(KmsError):
    """Something else must happen first. The findings name it."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(str(findings[0]))
        self.findings = findings


class NeedsOperator(Blocked):
    """Waiting will not help."""


class StillUnderWay(NeedsOperator):
    """A step was started and has not been seen to end, so other nodes must not start theirs yet."""


def require(objections: list[Finding]) -> None:
    if objections:
        raise Blocked(objections)


@dataclass(frozen=True)
class Step:
    """Something that this node may do now, while it holds the cluster's lock."""

    # Shown to the other nodes. Releases compare it to share the lock, so an existing text must not change.
    doing: str
    take: Callable[[], None]
    shared: bool = False  # Whether other nodes may take the same step at the same time.
    urgent: bool = False  # Whether it goes ahead even if the lock cannot be had.


class Change(Protocol):
    """What a rollout changes on this node."""

    stage: int  # As of the last look.

    def next_step(self) -> Step | None:
        """Looks at the cluster again. Returns None once all of it is done, and raises Blocked if a step must wait."""

    def preview(self) -> tuple[list[Finding], list[str]]:
        """Returns what blocks the next step, and what the remaining steps would change. It changes nothing."""


@dataclass(frozen=True)
class Outcome:
    ok: bool
    stage: int
    dry_run: bool
    findings: list[Finding] = field(default_factory=list)  # What must happen first.
    differences: list[str] = field(default_factory=list)
    note: str = ""  # What the last line must also say.


class Rollout:
    """One run of a change on one node."""

    def __init__(self, change: Change, survey: Survey, wait: float | None) -> None:
        """With no `wait`, it waits for other nodes only while they are running a rollout too."""
        self._change, self._survey, self._wait = change, survey, wait
        self._last_activity, self._rewrites = float("-inf"), 0

    def run(self, folder: Path, *, dry_run: bool) -> Outcome:
        """`folder` is locked meanwhile, so that two runs on one node do not interleave."""
        try:
            if dry_run:
                findings, differences = self._change.preview()
                return Outcome(not findings, self._change.stage, True, findings, differences)
            with locked_folder(folder):
                self._advance_to_the_end()
        except Blocked as blocked:
            return Outcome(False, self._change.stage, dry_run, blocked.findings)
        except OSError as error:
            raise KmsError(f"cannot change {error.filename or folder}: {error.strerror}") from None
        except KeyboardInterrupt:
            raise KmsError("interrupted, and nothing is lost; run the same command again to continue") from None
        return Outcome(True, self._change.stage, False)

    def _advance_to_the_end(self) -> None:
        waiting_since, told = time.monotonic(), ""
        while True:
            began = time.monotonic()
            try:
                if (step := self._change.next_step()) is None:
                    return
                self._take(step)
                waiting_since = self._last_activity = time.monotonic()
                continue
            except (LockHeld, Unreachable) as error:
                self._last_activity = began if isinstance(error, LockHeld) else self._last_activity
                blocked = Blocked([Finding("unproven", "seen", str(error), "run this command again in a while")])
            except NeedsOperator:
                raise
            except Blocked as error:
                blocked = error
            took = time.monotonic() - began
            if not self._worth_waiting(time.monotonic() - waiting_since):
                raise blocked
            if blocked.findings[0].message != told:
                tell(f"Waiting: {(told := blocked.findings[0].message)}")
            time.sleep(min(max(2, took), 30))

    def _take(self, step: Step) -> None:
        if step.urgent:
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(KmsError):
                    stack.enter_context(ClusterLock(self._survey.kube).hold(step.doing, shared=step.shared))
                return self._count_and_take(step)
        blocked = None
        with ClusterLock(self._survey.kube).hold(step.doing, shared=step.shared):
            # Another node may have changed the cluster since the last look, so look again now that none can.
            try:
                if (again := self._change.next_step()) and again.doing == step.doing:
                    self._count_and_take(again)
            except StillUnderWay:
                raise
            except Blocked as error:
                blocked = error
        if blocked:
            raise blocked  # Only after the block, since an error inside it would keep the lock.
        return None

    def _count_and_take(self, step: Step) -> None:
        self._rewrites += step.doing == REWRITING_OBJECTS
        if self._rewrites > _MOST_REWRITES:
            raise KmsError(
                "some objects stay as they are when rewritten, so no old key or provider was removed",
                "`kmsplugin check` names them",
            )
        step.take()

    def _worth_waiting(self, waited: float) -> bool:
        if self._wait is not None:
            return waited < self._wait
        with contextlib.suppress(KmsError):
            if ClusterLock(self._survey.kube).other_holders():
                self._last_activity = time.monotonic()
        return time.monotonic() - self._last_activity < _LINGER


def rewriting(survey: Survey, groups: Sequence[ObjectGroup]) -> Step:
    """Stage 3 of every rollout."""

    def take() -> None:
        tell(f"Stage 3: rewriting {resources_of(groups)}.")
        Rewriter(survey).move(groups)

    return Step(REWRITING_OBJECTS, take)


def resources_of(groups: Sequence[ObjectGroup]) -> str:
    return ", ".join(dict.fromkeys(layout.label(group.resource) for group in groups))
