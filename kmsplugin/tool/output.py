"""Results go to standard output, as text or as one JSON object. Everything else goes to standard error."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import TypeVar

import click
import msgspec

from kmsplugin.daemon.errors import KmsError, printable

T = TypeVar("T")


def print_json(result: object, *, ok: bool) -> None:
    """In ASCII, so that a control or direction code in an object's name cannot steer a terminal."""
    fields = msgspec.json.decode(msgspec.json.encode(result))
    click.echo(json.dumps({"ok": ok, **fields}, indent=2))


def say(text: str) -> None:
    click.echo(printable(text))


def tell(text: str) -> None:
    click.echo(printable(text), err=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [list(header), *([printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip() for line in cells)
    say("\n".join(lines))


def format_time(when: datetime | None) -> str:
    return f"{when.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z" if when else "unknown"


def format_duration(seconds: float) -> str:
    """A rough duration for people: its two largest units."""
    left, parts = round(seconds), list[str]()
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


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
