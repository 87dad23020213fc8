"""Results go to standard output, as text or as one JSON object. Everything else goes to standard error."""

from collections.abc import Sequence
from datetime import UTC, datetime

import click
import msgspec

from kmsplugin.core.errors import printable


def print_json(result: object, *, ok: bool) -> None:
    fields = {"ok": ok, **msgspec.to_builtins(result)}
    click.echo(msgspec.json.format(msgspec.json.encode(fields)).decode())


def say(text: str) -> None:
    click.echo(printable(text))


def tell(text: str) -> None:
    click.echo(printable(text), err=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def moment(time: datetime | None) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z" if time else "unknown"
