"""`kmsplugin key init`."""

import os
from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.config.schema import LocalConfig
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.actions.key_guards import changing_keys, refuse_if_cluster_has_a_key, refuse_to_displace
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.commands.announce import announce, tell_about_recovery
from kmsplugin.tool.commands.cluster_options import with_cluster
from kmsplugin.tool.commands.options import (
    backend_option,
    command,
    force_option,
    json_option,
    refuse_flags,
    token_option,
)
from kmsplugin.tool.keys.opening import keyring_admin, opened_admin
from kmsplugin.tool.keys.recovery import private_key_file
from kmsplugin.tool.output import tell


@command("kmsplugin key init --token-file ~/.vault-token")
@click.option(
    "--tpm", is_flag=True, help="Seal the keyring to this machine's TPM. This needs recovery_public_key in the config."
)
@click.option("--no-recovery-key", is_flag=True, help="Make no recovery key. Each rotation then needs a new backup.")
@force_option("the cluster has a key already, or cannot be seen")
@backend_option
@token_option
@json_option
@with_cluster()
@with_config
def key_init(
    source: ConfigSource,
    where: ClusterFlags,
    tpm: bool,
    no_recovery_key: bool,
    force: bool,
    number: int,
    token_file: Path | None,
    as_json: bool,
) -> None:
    """Create the first key of a new cluster.

    With a local keyring it also creates a recovery key, as one file beside the keyring. Move that file off the node: it
    opens every later backup, whatever the key is rotated to.

    It never replaces an existing key, and refuses if this node's cluster has one. With a local keyring, run it on one
    node only, and copy the key to the others with `key export` and `key import`.
    """
    config = source.load()
    refuse_to_displace(config, number)
    survey = Survey(where, config.address)
    with opened_admin(config, token_file, number) as admin, changing_keys(survey, "making a first key"):
        backend, private_key = config.backend[number - 1], None
        if not isinstance(backend, LocalConfig) or tpm or config.recovery:
            refuse_flags("only a plain keyring with none in its config gets one", no_recovery_key=no_recovery_key)
        elif not no_recovery_key:
            private_key = private_key_file(backend.keyring)
        exists = os.path.lexists(backend.keyring) if isinstance(backend, LocalConfig) else admin.list_keys().keys
        if not (force or exists):
            refuse_if_cluster_has_a_key(config, survey, backend)
        if tpm or private_key:
            kek = keyring_admin(config, number).init(seal=tpm, make_recovery_key=private_key is not None)
        else:
            kek = admin.init()
        announce(config, admin, kek, "Created", as_json, recovery_key_file=private_key and str(private_key))
    if private_key:
        tell("This file is the recovery key. It opens every later backup, whatever the key is rotated to.")
        tell(f"Move it off this node now, to a safe place apart from your etcd backups: {private_key}")
    else:
        tell_about_recovery(config.policy.key_id(kek))
