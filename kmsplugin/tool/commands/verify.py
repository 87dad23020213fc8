"""`kmsplugin verify`."""

import contextlib
from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.config.schema import Config
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.actions import verify as action
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.checks.verdicts.encryption import ChosenResources
from kmsplugin.tool.client import DaemonClient
from kmsplugin.tool.commands.cluster_options import with_cluster, with_resources
from kmsplugin.tool.commands.options import command, json_option, recovery_keys_option, refuse_flags
from kmsplugin.tool.commands.reports import print_verification
from kmsplugin.tool.keys.in_process import opened_keys
from kmsplugin.tool.keys.recovery import read_keys
from kmsplugin.tool.output import print_json


@command("kmsplugin verify --all")
@with_resources()
@recovery_keys_option(
    "Prove that this recovery key alone decrypts every object, in all resources unless some are named."
)
@click.option("--allow-empty", is_flag=True, help="Pass even if a resource has no objects.")
@json_option
@with_cluster()
@with_config
def verify(
    source: ConfigSource,
    where: ClusterFlags,
    chosen: ChosenResources,
    recovery_keys: tuple[Path, ...],
    allow_empty: bool,
    as_json: bool,
) -> int:
    """Read etcd, and show which key protects each object.

    Exits with 1 unless every chosen object is under the active key and could be decrypted after a restart. Parts of the
    cluster that it cannot see are listed, but do not make it fail. To gate a change, use `kmsplugin check`.
    """
    if not recovery_keys:
        address = source.address()
        with opened_keys(source.load()) if source.keyring else contextlib.nullcontext(DaemonClient(address)) as keys:
            result = action.verify(Survey(where, address, may_log_in=True), keys, chosen, allow_empty=allow_empty)
    else:
        unused = {"keyring": source.keyring, "kubeconfig": where.kube.kubeconfig, "context": where.kube.context}
        refuse_flags("with --recovery-key, only etcd and that key are used", **unused, server=where.servers)
        (key, *more), address = read_keys(recovery_keys), Config().address
        if more:
            raise click.UsageError("Give one recovery key: either the whole key, or its shares.")
        with contextlib.suppress(ConfigError):  # A drill needs no config. The socket only helps to find the apiserver.
            address = source.address()
        result = action.drill(Survey(where, address), chosen.named, key, allow_empty=allow_empty)
    if as_json:
        print_json(result, ok=result.ok)
    else:
        print_verification(result)
    return 0 if result.ok else 1
