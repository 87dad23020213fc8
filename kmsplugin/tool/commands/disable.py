"""`kmsplugin disable`."""

from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.actions.providers.change import change_providers
from kmsplugin.tool.actions.providers.inspection import Request
from kmsplugin.tool.checks.survey import ClusterFlags
from kmsplugin.tool.client import daemon_of
from kmsplugin.tool.commands.options import command, file_option
from kmsplugin.tool.commands.rollout_options import report_outcome, rollout_options


@command("kmsplugin disable --to old-encryption.yaml")
@file_option("--to", "back_to", help="Go back to the providers in this EncryptionConfiguration.")
@click.option("--plaintext", is_flag=True, help="Store everything in plaintext, even if there was an earlier provider.")
@rollout_options
@with_config
def disable(
    source: ConfigSource,
    where: ClusterFlags,
    back_to: Path | None,
    plaintext: bool,
    dry_run: bool,
    wait: float | None,
    as_json: bool,
) -> int:
    """Stop using kmsplugin, and move every object back to the earlier provider.

    The earlier provider is the one in the file that `enable` kept. If there was none, objects go back to plaintext. Run
    it on every control-plane node.

    Exits with 0 when the whole cluster is done, and with 3 when something else must happen first.
    """
    if back_to and plaintext:
        raise click.UsageError("Give either --to or --plaintext.")
    request = Request(False, source.address(), back_to=back_to, plaintext=plaintext)
    outcome = change_providers(request, where, daemon_of(source), wait, dry_run=dry_run)
    return report_outcome(
        outcome, "no apiserver uses kmsplugin, and no object is under it. Keep its keys for your backups.", as_json
    )
