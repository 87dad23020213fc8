"""`kmsplugin key activate`."""

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.commands.announce import announce
from kmsplugin.tool.commands.options import VERSION, command, json_option
from kmsplugin.tool.keys.opening import opened_admin


@command("kmsplugin key activate")
@click.argument("version", type=VERSION, required=False)
@json_option
@with_config
def key_activate(source: ConfigSource, version: int | None, as_json: bool) -> None:
    """Start encrypting with a staged key.

    VERSION defaults to the newest key in the local keyring. With several nodes, `kmsplugin check` must pass first.
    """
    config = source.load()
    with opened_admin(config, None) as admin:
        announce(config, admin, admin.activate(version), "Activated", as_json)
