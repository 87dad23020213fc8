"""Flags that several commands share, so that they mean the same in each."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from kmsplugin.config.load import Source
from kmsplugin.config.schema import BackendConfig, Config
from kmsplugin.config.values import Duration
from kmsplugin.core.errors import ConfigError
from kmsplugin.store.resources import EVERYTHING, SECRETS, Resource, Selection

Command = Callable[..., Any]
FILE = click.Path(path_type=Path, readable=False)


def example(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


def stack(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


class Parsed(click.ParamType[Any]):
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


def with_source(command: Command) -> Command:
    """Adds --config, --socket and --keyring, and hands them over as `source`."""

    @click.option("--config", type=FILE, metavar="FILE", help="Else $KMSPLUGIN_CONFIG or /etc/kmsplugin/config.toml.")
    @click.option("--socket", metavar="PATH", help="The daemon's socket, in place of the config's.")
    @click.option("--keyring", type=FILE, metavar="FILE", help="One local keyring, in place of the config's backends.")
    @functools.wraps(command)
    def wrapper(config: Path | None, socket: str | None, keyring: Path | None, **others: Any) -> Any:
        return command(source=Source(config, socket, keyring), **others)

    return wrapper


def with_cluster(*, rewrites: bool = False) -> Callable[[Command], Command]:
    """Adds the flags that say where etcd and the API are, and hands them over as `where`."""

    def decorate(command: Command) -> Command:
        @click.option(
            "--etcd",
            "--endpoints",
            metavar="URL",
            # Where the flag changes what a command does, a variable that was set for etcdctl must not.
            envvar=None if rewrites else "ETCDCTL_ENDPOINTS",
            show_envvar=not rewrites,
            help="etcd's client URLs, with commas between. Else this node's apiserver's."
            + (" Given, it also supplies the names, and what is current is skipped." if rewrites else ""),
        )
        @_tls_option("cacert", "The CA that signed etcd's certificate.")
        @_tls_option("cert", "A client certificate for etcd.")
        @_tls_option("key", "Its private key.")
        @click.option("--etcd-user", "user", metavar="NAME", help="For etcd's password login. Else $ETCDCTL_USER.")
        @click.option(
            "--etcd-password-file", "password_file", type=FILE, metavar="FILE", help="Else $ETCDCTL_PASSWORD."
        )
        @click.option("--etcd-prefix", metavar="PREFIX", help="Else the apiserver's --etcd-prefix, or /registry.")
        @kubeconfig
        @click.option("--server", "servers", metavar="URL", multiple=True, help="Another apiserver. Repeatable.")
        @manifest
        @click.option("--encryption-config", type=FILE, metavar="FILE", help="The apiserver's file, as it is in use.")
        @functools.wraps(command)
        def wrapper(**given: Any) -> Any:
            from kmsplugin.cluster.api.access import KubeAccess
            from kmsplugin.cluster.stores import EtcdFlags
            from kmsplugin.cluster.survey import Where

            def take(*names: str) -> dict[str, Any]:
                return {name: given.pop(name) for name in names if name in given}

            where = Where(
                EtcdFlags(
                    given.pop("etcd"),
                    prefix=given.pop("etcd_prefix"),
                    **take("cacert", "cert", "key", "user", "password_file"),
                ),
                KubeAccess(**take("kubeconfig", "context", "qps", "parallel")),
                **take("servers", "manifest", "encryption_config"),
            )
            return command(where=where, **given)

        return wrapper

    return decorate


def with_wanted(command: Command) -> Command:
    """Adds --resource, --all and --namespace, and hands them over as `wanted`."""

    @resources
    @click.option("--all", "encrypted", is_flag=True, help="Every resource that the apiserver's file encrypts.")
    @namespaces
    @functools.wraps(command)
    def wrapper(resources: tuple[Resource, ...], encrypted: bool, namespaces: tuple[str, ...], **others: Any) -> Any:
        from kmsplugin.cluster.judge.encryption import Wanted

        # A recovery drill is about everything, unless some resources are named.
        default = (EVERYTHING,) if others.get("recovery_keys") else () if encrypted else (SECRETS,)
        return command(
            wanted=Wanted(Selection(resources or default, tuple(dict.fromkeys(namespaces))), encrypted), **others
        )

    return wrapper


def wait(default: str) -> Callable[[Command], Command]:
    return click.option(
        "--wait", type=DURATION, default=default, show_default=True, help="How long to wait for apiservers."
    )


def recovery_keys(text: str) -> Callable[[Command], Command]:
    return click.option("--recovery-key", "recovery_keys", type=FILE, metavar="FILE", multiple=True, help=text)


def backend_at(config: Config, place: int) -> BackendConfig:
    if place > len(config.backend):
        raise ConfigError(f"--backend {place}: the config has {len(config.backend)} backend(s)")
    return config.backend[place - 1]


def _tls_option(name: str, text: str) -> Callable[[Command], Command]:
    return click.option(
        f"--{name}", type=FILE, metavar="FILE", envvar=f"ETCDCTL_{name.upper()}", show_envvar=True, help=text
    )


backend_place = click.option(
    "--backend",
    "place",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="The config's Nth backend, in place of the first, which writes.",
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
token_file = click.option(
    "--token-file", type=FILE, metavar="FILE", help="A Vault token to use in place of the daemon's login."
)
resources = click.option(
    "--resource",
    "resources",
    type=RESOURCE,
    multiple=True,
    help="Such as secrets (the default), tokens.example.com, '*.example.com' or '*.*'. Repeatable.",
)
namespaces = click.option(
    "--namespace", "-n", "namespaces", type=NAMESPACE, multiple=True, help="Only this one. Repeatable."
)
kubeconfig = stack(
    click.option("--kubeconfig", type=FILE, metavar="FILE", help="Else $KUBECONFIG, ~/.kube/config or the node's own."),
    click.option("--context", metavar="NAME", help="The kubeconfig's context."),
)
manifest = click.option(
    "--apiserver-manifest", "manifest", type=FILE, metavar="FILE", help="The apiserver's static pod. Else kubeadm's."
)
