"""The command tree, and the one place where an error becomes a message and an exit code."""

import contextlib
import errno
import importlib
import os
from collections.abc import Mapping
from typing import Any

import click

from kmsplugin import __version__
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.errors import ConfigError, KmsError, unexpected
from kmsplugin.daemon.options import HELP_SETTINGS, example
from kmsplugin.tool.output import print_json, tell

_OUTPUT_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Commands(click.Group):
    """Lists its commands under headings, and imports the file of each only when it is needed."""

    def __init__(self, *arguments: Any, sections: Mapping[str, str], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._sections = {heading: names.split() for heading, names in sections.items()}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in self._sections.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands or cmd_name not in self.list_commands(ctx):
            return self.commands.get(cmd_name)
        name = (cmd_name if self is root else f"{self.name}_{cmd_name}").replace("-", "_")
        module = "kmsplugin.daemon.serve" if name == "serve" else f"kmsplugin.tool.commands.{name}"
        command: click.Command = getattr(importlib.import_module(module), name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.list_commands(ctx)))
        for heading, names in self._sections.items():
            commands = {
                name: command for name in names if (command := self.get_command(ctx, name)) and not command.hidden
            }
            with formatter.section(heading):
                formatter.write_dl(
                    [(name.ljust(width), each.get_short_help_str(200)) for name, each in commands.items()]
                )


@click.group(
    cls=Commands,
    sections={
        "Run": "serve status",
        "Turn on, change, turn off": "enable rotate-keys migrate scrub disable",
        "Is it safe? Why is it broken?": "check doctor",
        "Keys and backups": "key recovery-key snapshot",
        "Single steps, for scripts": "encryption-config reencrypt verify package",
    },
    context_settings=HELP_SETTINGS,
    epilog=example("kmsplugin enable --dry-run"),
)
@click.version_option(__version__, message="kmsplugin %(version)s")
def root() -> None:
    """A Kubernetes KMS v2 plugin. It keeps the key that encrypts etcd in a local keyring, in Vault or on an HSM.

    Commands exit with 0 on success, 1 if a check or an operation fails, and 2 on bad usage or a bad config. Those that
    change the cluster in stages exit with 3 when something else must happen first.
    """


@root.group(
    cls=Commands,
    sections={"Commands": "init list rotate activate retire export import seal"},
    epilog=example("kmsplugin key list"),
)
def key() -> None:
    """Create, list, rotate, copy and retire key-encryption keys (KEKs).

    No command destroys a key.
    """


@root.group(
    cls=Commands, sections={"Commands": "keys verify list get"}, epilog=example("kmsplugin snapshot keys backup.db")
)
def snapshot() -> None:
    """Look inside an etcd backup, without etcd, an apiserver or the daemon.

    FILE is an etcd snapshot, a stopped member's data folder, or kine's SQLite file. It may be compressed, in a tar or a
    zip, or a pipe; - is standard input. It is never changed.
    """


def run(arguments: list[str]) -> int:
    code = Code.NONE
    try:
        return int(root.main(arguments, "kmsplugin", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "kmsplugin"
        status, message = 2, f"{error.format_message()}\nSee `{command} --help`."
    except click.Abort:
        status, message = 1, "interrupted"
    except KmsError as error:
        status, message = 2 if isinstance(error, ConfigError) else 1, str(error)
        code = error.code
    except Exception as error:
        status, message = 1, f"{unexpected(error)}; this is a bug in kmsplugin"
        if isinstance(error, OSError) and error.errno in _OUTPUT_FAULTS and error.filename is None:
            message = f"cannot write the output, which is incomplete: {error.strerror}"
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python would try the rest again as it exits.
    with contextlib.suppress(OSError):
        tell(f"kmsplugin: {message}")
        if "--json" in arguments:
            print_json({"error": message, "code": code}, ok=False)
    return status
