"""`kmsplugin key rotate`."""

from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.commands.announce import announce
from kmsplugin.tool.commands.options import command, json_option, token_option
from kmsplugin.tool.keys.opening import opened_admin


@command("kmsplugin key rotate --stage")
@click.option("--stage", is_flag=True, help="Add the version for decryption only, until `key activate` is run.")
@token_option
@json_option
@with_config
def key_rotate(source: ConfigSource, stage: bool, token_file: Path | None, as_json: bool) -> None:
    """Add a key version, and start encrypting new data with it.

    Stored objects stay under their old keys until you run `kmsplugin reencrypt`. `kmsplugin rotate-keys` does both.
    """
    config = source.load()
    with opened_admin(config, token_file) as admin:
        announce(config, admin, admin.rotate(stage=stage), "Added", as_json)
