"""Waits for the cluster, and says what for."""

import time
from collections.abc import Callable

from kmsplugin.config.values import spoken
from kmsplugin.core.errors import KmsError


def wait_while(
    obstacles: Callable[[], list[str]], seconds: float, tell: Callable[[str], None], cure: str = "", pause: float = 1
) -> None:
    """Returns once there is no obstacle, and raises with those that are left after `seconds`."""
    deadline, told = time.monotonic() + seconds, ""
    while left := "; ".join(obstacles()):
        if time.monotonic() > deadline:
            raise KmsError(f"after {spoken(seconds)}, {left}{cure}")
        if left != told:
            tell(f"Waiting: {(told := left)}")
        time.sleep(pause)
