"""`kmsplugin key init`."""

from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.commands.announce import announce
from kmsplugin.tool.commands.options import backend_option, command, json_option, token_option
from kmsplugin.tool.keys.opening import keyring_admin, opened_admin, refuse_to_displace


@command("kmsplugin key init --token-file ~/.vault-token")
@click.option(
    "--tpm", is_flag=True, help="Seal the keyring to this machine's TPM. This needs recovery_public_key in the config."
)
@backend_option
@token_option
@json_option
@with_config
def key_init(source: ConfigSource, tpm: bool, number: int, token_file: Path | None, as_json: bool) -> None:
    """Create the first key of a new cluster.

    It never replaces an existing key. With a local keyring, run it on one node only, and copy the key to the others
    with `key export` and `key import`.
    """
    config = source.load()
    refuse_to_displace(config, number)
    with opened_admin(config, token_file, number) as admin:
        kek = keyring_admin(config, number).init(seal=True) if tpm else admin.init()
        announce(config, admin, kek, "Created", as_json)
