"""`kmsplugin key export`."""

import os
import stat
import sys
from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.commands.options import command, keyring_backend_option, recovery_keys_option
from kmsplugin.tool.keys.opening import first_keyring, keyring_admin


@command("kmsplugin key export | ssh cp-2 kmsplugin key import")
@recovery_keys_option("Open a sealed keyring with this recovery key instead of the TPM.")
@keyring_backend_option
@with_config
def key_export(source: ConfigSource, recovery_keys: tuple[Path, ...], number: int | None) -> None:
    """Print the local keyring, to copy it to another node or to back it up.

    The output has the retired keys of the archive too, so it is a whole backup. The keys are printed unencrypted,
    so the output must go to a pipe or a file.
    """
    if sys.stdout.isatty():
        raise click.UsageError("The keys would stay in this terminal's history; send them to a pipe or a file.")
    config = source.load()
    data = keyring_admin(config, number or first_keyring(config), recovery_keys).export()
    if stat.S_ISREG((info := os.fstat(1)).st_mode) and info.st_uid == os.geteuid():
        os.fchmod(1, 0o600)
    click.echo(data, nl=False)
