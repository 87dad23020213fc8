"""Tells the operator what a command is waiting for, or how far it has come."""

import sys
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.output import tell
from kmsplugin.tool.wording import format_duration

T = TypeVar("T")


def wait_while(obstacles: Callable[[], list[str]], seconds: float, fix: str = "", pause: float = 1) -> None:
    """Says what it is waiting for. Returns once there is no obstacle, and raises if any is left after `seconds`."""
    deadline, told = time.monotonic() + seconds, ""
    while left := "; ".join(obstacles()):
        if time.monotonic() > deadline:
            raise KmsError(f"after {format_duration(seconds)}, {left}", fix)
        if left != told:
            tell(f"Waiting: {(told := left)}")
        time.sleep(pause)


def with_progress(items: Iterable[T], doing: str, unit: str) -> Iterable[T]:
    """Shows a count, if standard error is a terminal and the work takes more than a moment."""
    if not (sys.stderr and sys.stderr.isatty()):
        return items
    from tqdm import tqdm

    return tqdm(items, desc=doing, unit=unit, leave=False, delay=0.5, miniters=1)
