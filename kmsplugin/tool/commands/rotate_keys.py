"""`kmsplugin rotate-keys`."""

from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.config.schema import Config
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool.actions.reencrypt.change import Request
from kmsplugin.tool.actions.rotate import change
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.checks.verdicts.encryption import ChosenResources
from kmsplugin.tool.client import daemon_of
from kmsplugin.tool.commands.announce import tell_if_backup_is_outdated
from kmsplugin.tool.commands.cluster_options import with_resources
from kmsplugin.tool.commands.options import DURATION, command, refuse_flags, token_option
from kmsplugin.tool.commands.rewrite_options import report_result, rewrite_options
from kmsplugin.tool.keys.opening import opened_admin
from kmsplugin.tool.output import print_json, say, tell


@command("kmsplugin rotate-keys")
@click.option(
    "--if-older-than",
    "age",
    type=DURATION,
    help="Rotate only if the active key is older than this, such as 90d. Otherwise, "
    "only finish an unfinished rewrite. This is safe to run on every node at once.",
)
@click.option("--give-up", is_flag=True, help="End a rotation that is waiting for other nodes. No key is removed.")
@token_option
@with_resources(all_by_default=True)
@click.option(
    "--wait",
    type=DURATION,
    help="How long to wait for the apiservers and for other nodes. Default: 3m. Without this flag, "
    "other nodes are waited for only while they are running this command.",
)
@rewrite_options
def rotate_keys(
    source: ConfigSource,
    where: ClusterFlags,
    chosen: ChosenResources,
    token_file: Path | None,
    age: float | None,
    give_up: bool,
    wait: float | None,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Create a new key, and re-encrypt stored objects with it.

    It adds a key version, waits until every apiserver uses it, rewrites the objects, and verifies them in etcd. The
    old key stays available for decryption until you retire it.

    With Vault or an HSM, run it on one node. With a local keyring, run it on every control-plane node, at the same time
    or one after another. It then exits with 3, and names the nodes that it waits for, until all have taken part.
    """
    config = source.load()
    if getattr(config.backend[0], "active_version", None):
        raise ConfigError(
            "active_version in the config pins the key; run `kmsplugin key rotate`, "
            "raise active_version on every node, and then run `kmsplugin reencrypt`"
        )
    if give_up:
        refuse_flags("--give-up only ends a rotation", if_older_than=age, dry_run=dry_run, wait=wait)
        return _give_up(config, where, token_file, as_json)
    daemon = daemon_of(source)
    with opened_admin(config, token_file) as admin:
        result = change.rotate_keys(Request(chosen, wait, dry_run), age, Survey(where, daemon.address), daemon, admin)
        if result.rotated:
            tell_if_backup_is_outdated(config, admin)
    if not result.ok and result.rotated and result.stage is None:
        tell(f"The key was added, but not every object is under it. Once the causes are fixed, {change.FINISH}")
    return report_result(result, as_json)


def _give_up(config: Config, where: ClusterFlags, token_file: Path | None, as_json: bool) -> int:
    with opened_admin(config, token_file) as admin:
        ended = change.give_up(Survey(where, config.address), admin)
    if as_json:
        print_json({"given_up": ended}, ok=True)
    elif ended:
        say("Gave the rotation up. Every node keeps the keys that it has, and goes on encrypting as it does now.")
    else:
        say("No rotation is under way.")
    return 0
