"""`kmsplugin key retire`."""

import contextlib
from pathlib import Path

import click
from msgspec.structs import replace

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.actions import retire
from kmsplugin.tool.actions.key_guards import changing_keys
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.client import DaemonClient, KeySource, ask_to_refresh
from kmsplugin.tool.commands.cluster_options import with_cluster
from kmsplugin.tool.commands.options import (
    VERSION,
    backend_option,
    command,
    force_option,
    json_option,
    path_option,
    token_option,
    wait_option,
)
from kmsplugin.tool.commands.snapshot_options import snapshot_with_progress
from kmsplugin.tool.keys.in_process import opened_keys
from kmsplugin.tool.keys.opening import opened_admin, with_token
from kmsplugin.tool.output import print_json, say, tell
from kmsplugin.tool.snapshot.needs import refuse_if_needed
from kmsplugin.tool.wording import counted


@command("kmsplugin key retire 1")
@click.argument("version", type=VERSION, required=False)
@path_option("--keep-for", multiple=True, help="Refuse if this etcd backup needs the key. Can be repeated.")
@force_option("an apiserver cannot be seen, once the newer key is five minutes old")
@backend_option
@wait_option("6m")
@token_option
@json_option
@with_cluster()
@with_config
def key_retire(
    source: ConfigSource,
    version: int | None,
    keep_for: tuple[Path, ...],
    force: bool,
    where: ClusterFlags,
    wait: float,
    number: int,
    token_file: Path | None,
    as_json: bool,
) -> None:
    """Take an old key version out of use, once nothing is stored under it.

    A local key moves to an archive file. In Vault, min_decryption_version is raised. For an HSM, it only tells you
    which key object you may now remove.

    To learn whether a whole backend can be removed from the config, choose it with --backend and leave VERSION out.
    That changes nothing.
    """
    config = source.load()
    survey = Survey(where, config.address)
    stores = survey.require_etcd()
    with contextlib.ExitStack() as stack:
        admin = stack.enter_context(opened_admin(config, token_file, number))
        retiring = retire.RetiringKeys.choose(admin, version, writes=number == 1)
        for file in keep_for:
            with snapshot_with_progress(file, stores.etcds[0].prefix) as snapshot:
                old = refuse_if_needed(snapshot, str(file), retiring.needed_by)
            if old:
                tell(f"Note: {file} has {counted(old, 'old revision')} under this key. A restore does not read them.")
        key_source: KeySource = DaemonClient(config.address)
        # The daemon on this socket may be another cluster's, and its keys must not stand in for those of this config.
        report, listed = ask_to_refresh(config.address), {kek.id for kek in admin.list_keys().keys}
        if not isinstance(report, Report) or listed.isdisjoint(key.id for each in report.backends for key in each.keys):
            backends = tuple(with_token(backend, token_file) for backend in config.backend)
            key_source = stack.enter_context(opened_keys(replace(config, backend=backends)))
        if retiring.newest:
            stack.enter_context(changing_keys(survey, "retiring a key"))
        done = retire.retire(retiring, survey, key_source, wait, force=force)
    ask_to_refresh(config.address)
    if as_json:
        print_json(done, ok=True)
    else:
        say(f"Nothing in etcd is under {', '.join(done.key_ids)} ({done.scanned} scanned).\n{done.message}")
    for name in done.unseen_apiservers:
        tell(
            f"Warning: apiserver {name} was not seen. It has had five minutes to switch to the newer key. "
            "If its daemon "
            "lacks that key, undo this retirement. `kmsplugin check` shows whether it does."
        )
    tell(f"Warning: {retire.BACKUPS}")
