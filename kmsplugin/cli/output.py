"""Results go to standard output, as text or as one JSON object. Everything else goes to standard error."""

from collections.abc import Sequence
from datetime import UTC, datetime

import click
import msgspec


def print_json(result: object, *, ok: bool) -> None:
    fields = {"ok": ok, **msgspec.to_builtins(result)}
    click.echo(msgspec.json.format(msgspec.json.encode(fields)).decode())


def say(text: str) -> None:
    click.echo(_printable(text))


def tell(text: str) -> None:
    click.echo(_printable(text), err=True)


def _printable(text: str) -> str:
    """Names and causes come from etcd and from servers, and must not be able to steer the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def moment(time: datetime | None) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z" if time else "unknown"
