"""Flags for the commands that look at a cluster or change it."""

import functools
from collections.abc import Callable
from typing import Any

import click

from kmsplugin.daemon.options import Command
from kmsplugin.tool.checks.etcds import EtcdFlags
from kmsplugin.tool.checks.survey import ClusterFlags
from kmsplugin.tool.checks.verdicts.encryption import ChosenResources
from kmsplugin.tool.commands.options import (
    file_option,
    kubeconfig_options,
    manifest_option,
    namespaces_option,
    resources_option,
)
from kmsplugin.tool.etcd.resources import EVERYTHING, SECRETS, Resource, Selection
from kmsplugin.tool.kube.kubeconfig import KubeAccess


def with_cluster(*, rewrites: bool = False) -> Callable[[Command], Command]:
    """Adds the flags that say where etcd and the API are, and passes them to the command as `where`."""

    etcd_help = "etcd's client URLs, separated by commas. Default: those of this node's apiserver."
    if rewrites:
        etcd_help += " With this flag, objects are listed from etcd, and those already on the active key are skipped."

    def tls_option(name: str, text: str) -> Callable[[Command], Command]:
        return file_option(f"--{name}", envvar=f"ETCDCTL_{name.upper()}", show_envvar=True, help=text)

    def decorate(function: Command) -> Command:
        @click.option(
            "--etcd",
            "--endpoints",
            metavar="URL",
            multiple=True,
            # Where the flag changes what a command does, a variable that was set for etcdctl must not.
            envvar=None if rewrites else "ETCDCTL_ENDPOINTS",
            show_envvar=not rewrites,
            help=etcd_help,
        )
        @tls_option("cacert", "The CA that signed etcd's certificate.")
        @tls_option("cert", "A client certificate for etcd.")
        @tls_option("key", "The private key of that certificate.")
        @click.option(
            "--etcd-user", "user", metavar="NAME", help="The user for etcd's password login. Default: $ETCDCTL_USER."
        )
        @file_option("--etcd-password-file", "password_file", help="That user's password. Default: $ETCDCTL_PASSWORD.")
        @click.option("--etcd-prefix", metavar="PREFIX", help="Default: the apiserver's --etcd-prefix, or /registry.")
        @kubeconfig_options
        @click.option(
            "--server",
            "servers",
            metavar="URL",
            multiple=True,
            help="The address of another apiserver. Can be repeated.",
        )
        @manifest_option
        @file_option("--encryption-config", "in_use", help="The EncryptionConfiguration that the apiserver is using.")
        @functools.wraps(function)
        def wrapper(**given: Any) -> Any:
            def take(*names: str) -> dict[str, Any]:
                return {name: given.pop(name) for name in names if name in given}

            login = take("cacert", "cert", "key", "user", "password_file")
            endpoints = ",".join(urls) if (urls := given.pop("etcd")) else None
            where = ClusterFlags(
                EtcdFlags(endpoints, prefix=given.pop("etcd_prefix"), **login),
                KubeAccess(**take("kubeconfig", "context", "qps", "parallel")),
                encryption_config=given.pop("in_use"),
                **take("servers", "manifest"),
            )
            return function(where=where, **given)

        return wrapper

    return decorate


def with_resources(*, all_by_default: bool = False) -> Callable[[Command], Command]:
    """Adds --resource, --all and --namespace, and passes them to the command as `chosen`."""
    return functools.partial(_with_resources, all_by_default=all_by_default)


def _with_resources(function: Command, *, all_by_default: bool) -> Command:
    @click.option("--all", "encrypted", is_flag=True, help="Every resource that the EncryptionConfiguration encrypts.")
    @resources_option("every encrypted resource" if all_by_default else "secrets")
    @namespaces_option
    @functools.wraps(function)
    def wrapper(resources: tuple[Resource, ...], encrypted: bool, namespaces: tuple[str, ...], **others: Any) -> Any:
        implied = all_by_default and not (resources or encrypted)
        if not resources and others.get("recovery_keys"):
            resources = (EVERYTHING,)  # A recovery drill is about everything, unless some resources are named.
        elif not (resources or encrypted or implied):
            resources = (SECRETS,)
        selection = Selection(resources, tuple(dict.fromkeys(namespaces)))
        return function(chosen=ChosenResources(selection, encrypted or implied, implied), **others)

    return wrapper
