"""The questions that the package's scripts ask before they restart or remove the daemon. They are not public."""

import time
from pathlib import Path

import click

from kmsplugin.cli.keys import opened_keys
from kmsplugin.cli.options import example, manifest, with_source
from kmsplugin.config.load import Source
from kmsplugin.core.errors import KmsError
from kmsplugin.core.messages import LOST

_RELOAD_SECONDS = 75


@click.group(hidden=True, epilog=example("kmsplugin package may-restart"))
def package() -> None:
    """For the package's own scripts."""


@package.command(epilog=example("kmsplugin package may-restart"))
@with_source
def may_restart(source: Source) -> None:
    """Exit 0 only if a daemon that started now would hold every key of the one that runs."""
    from kmsplugin.client import Daemon

    config = source.load()
    running = Daemon(config.address).refresh()
    # The running daemon may be healthy from memory alone, as with a TPM that has been cleared since it started.
    with opened_keys(config) as keys:
        fresh = keys.refresh()
    for backend in (*running.backends, *fresh.backends):
        if backend.state != "ok":
            raise KmsError(f"{backend.name} is {backend.state}: {backend.cause}")
    held, found = ({key.id for backend in report.backends for key in backend.keys} for report in (running, fresh))
    if held - found:
        raise KmsError(f"the daemon holds {min(held - found)}, which its config no longer gives")
    if running.missing_key_ids or any(LOST in warning for warning in running.warnings):
        raise KmsError("keys that may be in use are lost; see `kmsplugin status`")


@package.command(epilog=example("kmsplugin package may-remove"))
@manifest
@with_source
def may_remove(source: Source, manifest: Path | None) -> None:
    """Exit 0 only if this node's apiserver does not name the daemon's socket."""
    from kmsplugin.client import ask_to_refresh
    from kmsplugin.cluster.node.find import Node, find_node, names_daemon
    from kmsplugin.cluster.node.settings import ENCRYPTION_FLAG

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
