"""`kmsplugin snapshot get`, which is the only command that prints what an object holds."""

import json
import sys
from pathlib import Path

import click

from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.options import FILE
from kmsplugin.tool.commands.options import NAMESPACE, RESOURCE, command
from kmsplugin.tool.commands.snapshot_options import prefix_option, snapshot_with_progress, with_keys
from kmsplugin.tool.etcd.resources import ObjectName, Resource
from kmsplugin.tool.output import tell
from kmsplugin.tool.snapshot import contents
from kmsplugin.tool.snapshot.keys import BackupKeys
from kmsplugin.tool.snapshot.objects import restorable


@command("kmsplugin snapshot get backup.db secrets db-password -n shop")
@click.argument("file", type=FILE)
@click.argument("resource", type=RESOURCE)
@click.argument("name")
@click.option("--namespace", "-n", type=NAMESPACE, help="The object's namespace. Default: default.")
@click.option("--deleted", is_flag=True, help="Print the last version of an object that had been deleted.")
@click.option(
    "--raw", is_flag=True, help="Print the decrypted bytes as they are stored. This works for any kind of object."
)
@with_keys
@prefix_option
def snapshot_get(
    file: Path,
    resource: Resource,
    name: str,
    namespace: str | None,
    deleted: bool,
    raw: bool,
    keys: BackupKeys,
    etcd_prefix: str,
) -> None:
    """Print an object from a backup, as JSON that `kubectl create -f -` accepts."""
    if resource.wild:
        raise click.UsageError("Name one resource, such as secrets.")
    if raw and sys.stdout.isatty():
        raise click.UsageError("--raw is binary; send it to a file or a pipe.")
    with snapshot_with_progress(file, etcd_prefix) as opened:
        revision = contents.find(opened, ObjectName(resource, namespace or "", name), deleted=deleted)
    for caveat in opened.source.caveats:
        tell(f"Note: {file}: {caveat}.")
    try:
        plain = contents.content_of(revision, resource, keys)
        restored = None if raw else restorable(plain)
    except KmsError as error:
        raise KmsError(f"{resource} {name}: {error}") from None
    if restored and restored.owners:
        tell(
            "Note: its owners are left out, since the garbage collector deletes an object whose owners are gone: "
            f"{', '.join(restored.owners)}."
        )
    click.echo(json.dumps(restored.document, indent=2) if restored else plain, nl=not raw)
