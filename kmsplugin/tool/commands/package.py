"""The questions that the package's scripts ask before they restart or remove the daemon. They are not public."""

import time
from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.options import example, with_config
from kmsplugin.tool.client import DaemonClient, ask_to_refresh
from kmsplugin.tool.commands.options import manifest_option
from kmsplugin.tool.node.find import Node, find_node, names_daemon
from kmsplugin.tool.node.settings import ENCRYPTION_FLAG

_RELOAD_SECONDS = 75


@click.group(hidden=True, epilog=example("kmsplugin package may-restart"))
def package() -> None:
    """For the package's own scripts."""


@package.command(epilog=example("kmsplugin package may-restart"))
@with_config
def may_restart(source: ConfigSource) -> None:
    """Exit with 0 only if a daemon that started now would hold every key of the one that runs."""
    config = source.load()
    daemon = DaemonClient(config.address)
    running = daemon.refresh()
    if running.missing_key_ids or running.lost_key_ids:
        raise KmsError("keys that may be in use are lost; see `kmsplugin status`")
    # The running daemon may be healthy from memory alone, as with a TPM that has been cleared since it started.
    trial = daemon.try_restart()
    for backend in (*running.backends, *trial.backends):
        if backend.state != "ok":
            raise KmsError(f"{backend.name} is {backend.state}: {backend.cause}")
    held, found = ({key.id for backend in report.backends for key in backend.keys} for report in (running, trial))
    if held - found and not trial.config_problem:
        raise KmsError(f"the daemon holds {min(held - found)}, which its config no longer gives")
    if trial.problem:
        raise KmsError(trial.problem)


@package.command(epilog=example("kmsplugin package may-remove"))
@manifest_option
@with_config
def may_remove(source: ConfigSource, manifest: Path | None) -> None:
    """Exit with 0 only if this node's apiserver does not name the daemon's socket."""

    address = source.address()
    if (node := find_node(manifest, address, None, any_process=True)) is None:
        return
    # The process may have started with other settings than the node has now.
    started = [Node(node.process.settings, node.process)] if node.process else []
    for each in (node, *started):
        if (file := each.settings.file_of(ENCRYPTION_FLAG)) is None:
            continue
        if names_daemon(each, address):
            raise KmsError(f"{file} names {address}, so the apiserver needs this daemon; run `kmsplugin disable` first")
        changed = file.stat().st_mtime
        stale = each.process and each.process.started + 1 < changed
        waiting = not each.settings.reloads or time.time() - changed < _RELOAD_SECONDS
        if stale and waiting and not isinstance(ask_to_refresh(address), KmsError):
            raise KmsError(f"the apiserver may not have loaded {file} since it changed; wait a minute, or restart it")
