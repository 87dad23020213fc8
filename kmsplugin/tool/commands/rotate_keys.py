"""`kmsplugin rotate-keys`."""

from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool.actions.reencrypt.change import Request
from kmsplugin.tool.actions.rotate import change
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.checks.verdicts.encryption import ChosenResources
from kmsplugin.tool.client import daemon_of
from kmsplugin.tool.commands.announce import tell_if_backup_is_outdated
from kmsplugin.tool.commands.cluster_options import with_resources
from kmsplugin.tool.commands.options import DURATION, command, token_option, wait_option
from kmsplugin.tool.commands.rewrite_options import report_result, rewrite_options
from kmsplugin.tool.keys.opening import opened_admin
from kmsplugin.tool.output import tell


@command("kmsplugin rotate-keys --all")
@click.option(
    "--if-older-than",
    "age",
    type=DURATION,
    help="Rotate only if the active key is older than this, such as 90d. Otherwise, "
    "only finish an unfinished rewrite. This is safe to run on every node at once.",
)
@token_option
@with_resources
@wait_option("3m")
@rewrite_options
def rotate_keys(
    source: ConfigSource,
    where: ClusterFlags,
    chosen: ChosenResources,
    token_file: Path | None,
    age: float | None,
    wait: float | None,
    dry_run: bool,
    as_json: bool,
) -> int:
    """Create a new key, and re-encrypt stored objects with it.

    It adds a key version, waits until every apiserver uses it, rewrites the objects, and verifies them in etcd. The
    old key stays available for decryption until you retire it.
    """
    config = source.load()
    if getattr(config.backend[0], "active_version", None):
        raise ConfigError(
            "active_version in the config pins the key; run `kmsplugin key rotate`, "
            "raise active_version on every node, and then run `kmsplugin reencrypt`"
        )
    daemon = daemon_of(source)
    with opened_admin(config, token_file) as admin:
        result = change.rotate_keys(Request(chosen, wait, dry_run), age, Survey(where, daemon.address), daemon, admin)
        if result.rotated:
            tell_if_backup_is_outdated(config, admin)
    if not result.ok and result.rotated:
        tell(f"The key was added, but not every object is under it. Once the causes are fixed, {change.FINISH}")
    return report_result(result, as_json)
