"""The one loop of `enable`, `disable`, `migrate`, `rotate-keys` and `reencrypt`: survey, choose, apply.

Nothing here records how far a change has come. Each round reads that from the files and the cluster, so a run that was
killed can simply be started again.
"""

import contextlib
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeAlias, TypeVar

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.actions.turns import taking_turn
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube.client import Unreachable
from kmsplugin.tool.kube.lock import ClusterLock, LockHeld, Turn
from kmsplugin.tool.output import tell

State = TypeVar("State")
Action = TypeVar("Action")
_Action = TypeVar("_Action", covariant=True)

# How long to keep waiting after the last sign that the command is also running on other nodes.
_LINGER = 20.0
# How long to wait for what needs no command. An apiserver asks for its key once a minute.
DEFAULT_WAIT = 180.0
_LONGEST_PAUSE = 30.0


@dataclass(frozen=True)
class Do(Generic[_Action]):
    """This node may do this now, while it holds the cluster's lock."""

    action: _Action
    turn: Turn


@dataclass(frozen=True)
class Wait:
    """Something else must happen first, and may happen while this command runs."""

    findings: list[Finding]
    for_others: bool = True  # Whether that takes a command, as opposed to time alone.
    progress: Hashable = None  # It changes when another node takes a step.


@dataclass(frozen=True)
class Refuse:
    """Waiting will not help."""

    findings: list[Finding]


@dataclass(frozen=True)
class Done:
    """The whole cluster is where the command is to bring it."""


@dataclass(frozen=True)
class Scan:
    """The choice depends on the facts that are slow to gather, such as the stored objects."""


Step: TypeAlias = Do[Action] | Wait | Refuse | Done | Scan


class Stopped(KmsError):
    """A survey or an action cannot go on until the operator does what the findings say."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(str(findings[0]))
        self.findings = findings


class Change(Protocol[State, Action]):
    """What one command looks at, and what it can do."""

    def survey(self) -> State:
        """Looks at this node and its cluster, and changes nothing."""

    def scan(self, state: State) -> State:
        """Adds what is slow to gather, and changes nothing."""

    def choose(self, state: State) -> Step[Action]:
        """Depends on `state` alone."""

    def report(self, state: State, step: Step[Action]) -> None:
        """Tells the operator, or the other nodes, where this node stands. A dry run leaves it out."""

    def apply(self, action: Action, state: State) -> Refuse | None:
        """Returns a refusal if the operator must do the rest of it. It raises if the action may still be under way."""


@dataclass(frozen=True)
class Ending(Generic[State, Action]):
    """The last step that was chosen, and from what. Only a dry run ends with a `Do`."""

    state: State | None  # None if no survey came to its end.
    step: Step[Action]


class Engine(Generic[State, Action]):
    """One run of a change on one node."""

    def __init__(self, change: Change[State, Action], survey: Survey, wait: float | None) -> None:
        """With no `wait`, it waits for other nodes only while they are running a command too."""
        self._change, self._survey, self._wait = change, survey, wait
        self._state: State | None = None
        self._last_activity = float("-inf")

    def run(self, *, dry_run: bool) -> Ending[State, Action]:
        try:
            step = self._decide()[1] if dry_run else self._advance_to_the_end()
        except Stopped as stopped:
            step = Refuse(stopped.findings)
        return Ending(self._state, step)

    def _advance_to_the_end(self) -> Step[Action]:
        waiting_since, last_wait = time.monotonic(), None
        while True:
            began = time.monotonic()
            match step := self._advance():
                case Do():
                    waiting_since = self._last_activity = time.monotonic()
                case Wait():
                    if last_wait and step.progress != last_wait.progress:
                        self._last_activity = began
                    took, waited = time.monotonic() - began, time.monotonic() - waiting_since
                    if not self._worth_waiting(step, waited):
                        return step
                    if last_wait is None or step.findings[0] != last_wait.findings[0]:
                        tell(f"Waiting: {step.findings[0].message}")
                    last_wait = step
                    # A slow survey and a long wait both make it ask less often.
                    time.sleep(min(max(2 if step.for_others else 1, took, waited / 20), _LONGEST_PAUSE))
                case _:
                    return step

    def _advance(self) -> Step[Action]:
        """One round. A `Do` means that the next one may begin at once."""
        try:
            state, step = self._decide()
            self._change.report(state, step)
            if not isinstance(step, Do):
                return step
            with taking_turn(self._survey, step.turn):
                return self._apply(state, step) or step
        except (LockHeld, Unreachable) as error:
            if isinstance(error, LockHeld):
                self._last_activity = time.monotonic()
            elif self._state is None:
                raise  # An API that has not answered once is more likely the wrong one than restarting.
            return Wait([Finding("unproven", "seen", str(error), "run this command again in a while")])

    def _apply(self, state: State, step: Do[Action]) -> Refuse | None:
        if step.turn.urgent:
            return self._change.apply(step.action, state)
        # Another command may have changed the cluster since the last survey, so look again now that none can.
        state, again = self._decide()
        if isinstance(again, Do) and again.turn == step.turn:
            return self._change.apply(again.action, state)
        return None

    def _decide(self) -> tuple[State, Step[Action]]:
        state = self._state = self._change.survey()
        step = self._change.choose(state)
        if isinstance(step, Scan):
            state = self._state = self._change.scan(state)
            step = self._change.choose(state)
        assert not isinstance(step, Scan)
        return state, step

    def _worth_waiting(self, step: Wait, waited: float) -> bool:
        if self._wait is not None:
            return waited < self._wait
        if not step.for_others:
            self._last_activity = time.monotonic()
            return waited < DEFAULT_WAIT
        with contextlib.suppress(KmsError):
            if ClusterLock(self._survey.kube).other_holders():
                self._last_activity = time.monotonic()
        return time.monotonic() - self._last_activity < _LINGER
