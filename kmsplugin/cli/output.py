"""Results go to standard output, as text or as one JSON object. Everything else goes to standard error."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from kmsplugin.core.errors import printable

if TYPE_CHECKING:
    from kmsplugin.store.snapshot.revisions import Snapshot


def print_json(result: object, *, ok: bool) -> None:
    fields = {"ok": ok, **msgspec.to_builtins(result)}
    click.echo(msgspec.json.format(msgspec.json.encode(fields)).decode())


def say(text: str) -> None:
    click.echo(printable(text))


def tell(text: str) -> None:
    click.echo(printable(text), err=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [list(header), *([printable(str(cell)).replace("\n", "\\n") for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip() for line in cells)
    say("\n".join(lines))


@contextlib.contextmanager
def opened_snapshot(file: Path, prefix: str) -> Iterator["Snapshot"]:
    """With a progress bar, if standard error is a terminal."""
    from kmsplugin.store.snapshot import open_snapshot

    with open_snapshot(file, prefix) as snapshot, contextlib.ExitStack() as stack:
        if sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm

            bar = tqdm(desc=printable(file.name), total=snapshot.source.size, unit="B", unit_scale=True, leave=False)
            snapshot.on_progress = stack.enter_context(bar).update
        yield snapshot


def moment(time: datetime | None) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z" if time else "unknown"
