"""`kmsplugin encryption-config`."""

from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.commands.options import (
    command,
    file_option,
    kubeconfig_options,
    manifest_option,
    refuse_flags,
    resources_option,
)
from kmsplugin.tool.encryption import document, edit
from kmsplugin.tool.etcd.resources import SECRETS, Resource
from kmsplugin.tool.kube.client import Kube
from kmsplugin.tool.kube.discovery import labelled_crds
from kmsplugin.tool.kube.kubeconfig import KubeAccess
from kmsplugin.tool.node.find import find_node, options_of
from kmsplugin.tool.output import tell


@command("kmsplugin encryption-config --resource secrets --resource '*.example.com'")
@resources_option("secrets")
@file_option("--from", "existing", help="Start from this EncryptionConfiguration, and keep its providers.")
@click.option("--read-only", is_flag=True, help="Add kmsplugin for decryption only. This is a rollout's first step.")
@click.option("--off", is_flag=True, help="Store new data in plaintext, and keep kmsplugin for decryption.")
@click.option("--drop-old", is_flag=True, help="Remove the earlier providers of the resources that kmsplugin encrypts.")
@click.option("--no-identity", is_flag=True, help="Stop accepting plaintext for the resources that kmsplugin encrypts.")
@click.option("--crd-selector", metavar="LABEL", help="Also encrypt the custom resources whose CRDs have this label.")
@click.option(
    "--name",
    metavar="NAME",
    help="The provider's name, which is part of every stored value. Default: its present name, or kmsplugin.",
)
@kubeconfig_options
@manifest_option
@with_config
def encryption_config(
    source: ConfigSource,
    resources: tuple[Resource, ...],
    existing: Path | None,
    read_only: bool,
    off: bool,
    drop_old: bool,
    no_identity: bool,
    crd_selector: str | None,
    name: str | None,
    kubeconfig: Path | None,
    context: str | None,
    manifest: Path | None,
) -> None:
    """Print an EncryptionConfiguration that uses kmsplugin.

    This is for a file that you manage yourself; `kmsplugin enable` does the whole job. Before you give the file to an
    apiserver, test it with `kmsplugin check --next-encryption-config`.
    """
    if read_only + off + (no_identity or drop_old) > 1:
        raise click.UsageError("--read-only and --off cannot be combined with each other, --drop-old or --no-identity.")
    refuse_flags("encryption-config reads no keys", keyring=source.keyring)
    if crd_selector is None:
        refuse_flags("only --crd-selector needs the API", kubeconfig=kubeconfig, context=context)
    chosen = list(resources or (SECRETS,))
    if crd_selector is not None:
        chosen += labelled_crds(Kube(KubeAccess(kubeconfig, context)), crd_selector)
    address = source.address()
    result = edit.add_plugin(
        document.read(existing) if existing else [],
        chosen,
        address,
        options_of(find_node(manifest, address, existing) if existing or manifest else None),
        name=name,
        mode="read" if read_only else "off" if off else "write",
        identity=not no_identity,
        old_providers=not drop_old,
    )
    for note in result.notes:
        tell(f"Note: {note}.")
    click.echo(document.dump(result.rules), nl=False)
