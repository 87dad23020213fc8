"""Tries the config that `migrate` is to end with, before anything is changed."""

import shlex
from dataclasses import replace

from kmsplugin.daemon.core.report import RestartReport
from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.actions.migrate.configs import ConfigFiles
from kmsplugin.tool.client import DaemonClient, NotConnected
from kmsplugin.tool.keys.in_process import try_config_here


def try_goal(files: ConfigFiles, daemon: DaemonClient, *, dry_run: bool) -> RestartReport:
    """What the daemon would have with the new config. Raises unless all of it works."""
    try:
        daemon.report()
        tried = _try_as_the_daemon(files, daemon, dry_run=dry_run)
    except NotConnected:
        tried = try_config_here(files.goal.config)
    if problem := replace(tried, changed_settings=()).problem:
        name = files.goal_path or files.path
        # That advice would make a key for the config in use.
        problem = problem.replace("`kmsplugin key init`", f"`kmsplugin key init --config {shlex.quote(str(name))}`")
        raise KmsError(f"{name} does not work for the daemon, so nothing was changed: {problem}")
    return tried


def _try_as_the_daemon(files: ConfigFiles, daemon: DaemonClient, *, dry_run: bool) -> RestartReport:
    """Unless that takes a file which a dry run may not write."""
    if files.goal.data == files.current().data:
        return daemon.try_restart()
    if dry_run and not files.is_offered:
        return try_config_here(files.goal.config)
    with files.offered():
        return daemon.try_restart(next_config=True)
