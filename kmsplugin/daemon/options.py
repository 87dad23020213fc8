"""The flags that say where the config is. `serve` and the operator's commands share them."""

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.files import rereadable

Command = Callable[..., Any]
FILE = click.Path(path_type=Path, readable=False)
HELP_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100, "show_default": True}


class _InputFile(click.Path):
    """A file that a command only reads, perhaps more than once."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return rereadable(Path(value))


INPUT_FILE = _InputFile()


class StrictCommand(click.Command):
    """Refuses a repeated flag that takes one value. click would keep the last, and drop the others in silence."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for option, times in given.items():
            if times > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                raise click.UsageError(f"{option.opts[0]} was given {times} times, and takes one value.", ctx)
        return super().parse_args(ctx, args)


def example(line: str) -> str:
    return f"\b\nExample:\n  {line}"


config_option = click.option(
    "--config",
    type=INPUT_FILE,
    metavar="FILE",
    help="The daemon's config. Default: $KMSPLUGIN_CONFIG, or /etc/kmsplugin/config.toml.",
)
socket_option = click.option("--socket", metavar="PATH", help="The daemon's socket. Default: the one in the config.")


def with_config(command: Command) -> Command:
    """Adds --config, --socket and --keyring, and passes them to the command as `source`."""

    @config_option
    @socket_option
    @click.option(
        "--keyring",
        type=INPUT_FILE,
        metavar="FILE",
        help="Use this local keyring instead of the backends in the config.",
    )
    @functools.wraps(command)
    def wrapper(config: Path | None, socket: str | None, keyring: Path | None, **others: Any) -> Any:
        return command(source=ConfigSource(config, socket, keyring), **others)

    return wrapper
