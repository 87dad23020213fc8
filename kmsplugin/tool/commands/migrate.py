"""`kmsplugin migrate`."""

from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.options import config_option, socket_option
from kmsplugin.tool.actions.migrate import change
from kmsplugin.tool.actions.migrate.configs import ConfigFiles
from kmsplugin.tool.actions.migrate.lending import LentKeys
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.client import DaemonClient
from kmsplugin.tool.commands.options import command, file_option, path_option, recovery_keys_option
from kmsplugin.tool.commands.rollout_options import report_outcome, rollout_options


@command("kmsplugin migrate --to /etc/kmsplugin/next.toml")
@path_option("--to", help="The config to end up with. Default: that of an unfinished migration, or else today's.")
@file_option(
    "--keyring",
    "keyrings",
    multiple=True,
    help="Meanwhile, also decrypt with this keyring or archive. Can be repeated.",
)
@recovery_keys_option("Meanwhile, also decrypt with this recovery key, which is never copied to a disk.")
@click.option("--no-recovery-key", is_flag=True, help="Go ahead although the new config drops the recovery key.")
@rollout_options
@config_option
@socket_option
def migrate(
    to: Path | None,
    keyrings: tuple[Path, ...],
    recovery_keys: tuple[Path, ...],
    no_recovery_key: bool,
    where: ClusterFlags,
    dry_run: bool,
    wait: float | None,
    as_json: bool,
    config: Path | None,
    socket: str | None,
) -> int:
    """Move to another backend or key, or recover from a lost one.

    It gives the daemon a new config in stages, and rewrites every object under that config's first backend. It restarts
    nothing. Run it on every control-plane node, at the same time or one after another. It can always be run again.

    Exits with 0 when the whole cluster is done, and with 3 when something else must happen first.
    """
    source = ConfigSource(config, socket)
    files, address = ConfigFiles(source, to), source.address()
    lent = LentKeys.read(keyrings, recovery_keys, files.goal.config)
    request = change.Request(files, lent, without_recovery=no_recovery_key, dry_run=dry_run)
    outcome = change.migrate(request, Survey(where, address, any_process=True), DaemonClient(address), wait)
    done = "every node runs its new config, and every object that kmsplugin encrypts is under its active key."
    return report_outcome(outcome, done, as_json)
