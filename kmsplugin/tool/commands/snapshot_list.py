"""`kmsplugin snapshot list`."""

from pathlib import Path

import click

from kmsplugin.daemon.options import FILE
from kmsplugin.tool.commands.options import RESOURCE, command, json_option, namespaces_option
from kmsplugin.tool.commands.snapshot_options import prefix_option, snapshot_with_progress
from kmsplugin.tool.etcd.resources import EVERYTHING, Resource
from kmsplugin.tool.output import print_json, print_table
from kmsplugin.tool.snapshot import lookup


@command("kmsplugin snapshot list backup.db secrets -n default")
@click.argument("file", type=FILE)
@click.argument("resource", type=RESOURCE, required=False)
@namespaces_option
@click.option("--deleted", is_flag=True, help="List deleted objects whose last version is still in the backup.")
@prefix_option
@json_option
def snapshot_list(
    file: Path, resource: Resource | None, namespaces: tuple[str, ...], deleted: bool, etcd_prefix: str, as_json: bool
) -> None:
    """List the names of the objects in a backup.

    This needs no key.
    """
    with snapshot_with_progress(file, etcd_prefix) as opened:
        found = lookup.names(opened, resource or EVERYTHING, namespaces, deleted=deleted)
    if as_json:
        print_json({"objects": found}, ok=True)
    else:
        print_table(
            ("RESOURCE", "NAMESPACE", "NAME"), [(each.resource, each.namespace or "-", each.name) for each in found]
        )
