"""Flags that several commands share, so that they mean the same in each."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click

from kmsplugin.daemon.config.schema import Duration
from kmsplugin.daemon.options import FILE, INPUT_FILE, Command, StrictCommand, example
from kmsplugin.tool.etcd.resources import Resource

# A command's own flags come first in its help. These follow, since most runs need none of them.
_SECTIONS = {
    "Finding etcd (automatic on a control-plane node)": (
        "etcd",
        "cacert",
        "cert",
        "key",
        "user",
        "password_file",
        "etcd_prefix",
    ),
    "Finding the apiservers (automatic on a control-plane node)": (
        "kubeconfig",
        "context",
        "servers",
        "manifest",
        "in_use",
    ),
    "Finding the daemon": ("config", "socket", "keyring"),
}
_LONG_LIST = 7


class _SectionedCommand(StrictCommand):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Options": [], **{heading: [] for heading in _SECTIONS}}
        for parameter in self.get_params(ctx):
            heading = next((heading for heading, names in _SECTIONS.items() if parameter.name in names), "Options")
            if row := parameter.get_help_record(ctx):
                sections[heading if len(self.params) >= _LONG_LIST else "Options"].append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def command(usage: str) -> Callable[[Command], click.Command]:
    """Makes a command of a function. `usage` is the example that ends its help."""
    return click.command(cls=_SectionedCommand, epilog=example(usage))


def refuse_flags(reason: str, **flags: object) -> None:
    """For flags that would have no effect, so that none is ignored in silence."""
    for name, value in flags.items():
        if value:
            raise click.UsageError(f"--{name.replace('_', '-')} would have no effect: {reason}.")


def stack(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda function: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), function)


class Parsed(click.ParamType[Any]):
    """A flag's type, made from a function that raises ValueError."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _version(text: str) -> int:
    if not re.fullmatch(r"v?[1-9][0-9]{0,8}", text):
        raise ValueError("expected a version such as 3 or v3")
    return int(text.removeprefix("v"))


def _namespace(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", text):
        raise ValueError("expected one namespace's name; repeat the flag for several")
    return text


VERSION = Parsed("version", _version)
RESOURCE = Parsed("resource", Resource.parse)
NAMESPACE = Parsed("name", _namespace)
DURATION = Parsed("duration", Duration.parse)


def file_option(*names: str, help: str, **more: Any) -> Callable[[Command], Command]:
    """For a small file that is only read. It may be a pipe."""
    return click.option(*names, type=INPUT_FILE, metavar="FILE", help=help, **more)


def path_option(*names: str, help: str, **more: Any) -> Callable[[Command], Command]:
    """For a file that is written, or is too large for memory, or whose name is kept."""
    return click.option(*names, type=FILE, metavar="FILE", help=help, **more)


def recovery_keys_option(text: str) -> Callable[[Command], Command]:
    return file_option(
        "--recovery-key", "recovery_keys", multiple=True, help=f"{text} For a key in shares, repeat the flag."
    )


def resources_option(default: str) -> Callable[[Command], Command]:
    return click.option(
        "--resource",
        "resources",
        type=RESOURCE,
        multiple=True,
        help="A resource such as configmaps, tokens.example.com, '*.example.com' or '*.*'. Can be repeated. "
        f"Default: {default}.",
    )


def force_option(even_if: str) -> Callable[[Command], Command]:
    return click.option("--force", is_flag=True, help=f"Go ahead even if {even_if}.")


def wait_option(default: str) -> Callable[[Command], Command]:
    return click.option(
        "--wait", type=DURATION, default=default, help="How long to wait for the apiservers to switch keys."
    )


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
backend_option = click.option(
    "--backend",
    "number",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Use the Nth backend of the config. The first one encrypts new data.",
)
keyring_backend_option = click.option(
    "--backend",
    "number",
    type=click.IntRange(1),
    metavar="N",
    help="Use the Nth backend of the config. Default: the first that is a local keyring.",
)
token_option = file_option("--token-file", help="A Vault token to use instead of the daemon's login.")
namespaces_option = click.option(
    "--namespace", "-n", "namespaces", type=NAMESPACE, multiple=True, help="Only this namespace. Can be repeated."
)
kubeconfig_options = stack(
    file_option("--kubeconfig", help="Default: $KUBECONFIG, ~/.kube/config, or this node's admin kubeconfig."),
    click.option("--context", metavar="NAME", help="The kubeconfig's context. Default: its current context."),
)
manifest_option = file_option(
    "--apiserver-manifest", "manifest", help="The apiserver's static pod. Default: kubeadm's or RKE2's."
)
