"""Results go to standard output, as text or as one JSON object. Everything else goes to standard error."""

import json
from collections.abc import Sequence

import click
import msgspec

from kmsplugin.daemon.errors import printable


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
