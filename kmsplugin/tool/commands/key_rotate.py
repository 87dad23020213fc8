"""`kmsplugin key rotate`."""

from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.actions.key_guards import changing_keys, refuse_during_rotation, refuse_if_others_lack
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.commands.announce import announce, tell_if_backup_is_outdated
from kmsplugin.tool.commands.cluster_options import with_cluster
from kmsplugin.tool.commands.options import command, force_option, json_option, token_option
from kmsplugin.tool.keys.opening import opened_admin


@command("kmsplugin key rotate --stage")
@click.option("--stage", is_flag=True, help="Add the version for decryption only, until `key activate` is run.")
@force_option("another control-plane node lacks the key, a rotation is under way, or the cluster cannot be seen")
@token_option
@json_option
@with_cluster()
@with_config
def key_rotate(
    source: ConfigSource, where: ClusterFlags, stage: bool, force: bool, token_file: Path | None, as_json: bool
) -> None:
    """Add a key version, and start encrypting new data with it.

    Stored objects stay under their old keys until you run `kmsplugin reencrypt`. `kmsplugin rotate-keys` does both.

    With a local keyring on several nodes, it refuses without --stage, since the other nodes lack the new key.
    """
    config = source.load()
    survey = Survey(where, config.address)
    with opened_admin(config, token_file) as admin, changing_keys(survey, "adding a key"):
        if admin.copied_by_hand and not force:
            admin.list_keys()  # A keyring that does not open is the first thing to report.
            refuse_during_rotation(survey)
            if not stage:
                refuse_if_others_lack(config, survey, admin, None)
        announce(config, admin, admin.rotate(stage=stage), "Added", as_json)
        tell_if_backup_is_outdated(config, admin)
