"""How a command that changes the cluster or its keys takes the cluster's lock."""

import contextlib
from collections.abc import Iterator

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.kube.lock import ClusterLock, LockHeld, Turn
from kmsplugin.tool.progress import wait_while

# Longer than the lock of a command that was killed.
_PATIENCE = 120.0


@contextlib.contextmanager
def taking_turn(survey: Survey, turn: Turn) -> Iterator[None]:
    """Raises LockHeld."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(ClusterLock(survey.kube).hold(turn))
        except KmsError as error:
            if not (turn.urgent or (turn.optional and not isinstance(error, LockHeld))):
                raise
        yield


@contextlib.contextmanager
def waiting_for_turn(survey: Survey, turn: Turn) -> Iterator[None]:
    """For a command that takes one step."""
    with contextlib.ExitStack() as stack:

        def obstacles() -> list[str]:
            try:
                stack.enter_context(taking_turn(survey, turn))
            except LockHeld as held:
                return [str(held)]
            return []

        wait_while(obstacles, _PATIENCE, "nothing was changed; run this command again once that has ended")
        yield
