"""`kmsplugin snapshot keys`."""

from pathlib import Path

import click

from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.options import FILE
from kmsplugin.tool.commands.options import command, json_option
from kmsplugin.tool.commands.snapshot_options import prefix_option, snapshot_with_progress
from kmsplugin.tool.output import print_json, print_table, say, tell
from kmsplugin.tool.snapshot.needs import Needs, needs_of


@command("kmsplugin snapshot keys /backups/*.db")
@click.argument("files", type=FILE, metavar="FILE...", nargs=-1, required=True)
@prefix_option
@json_option
def snapshot_keys(files: tuple[Path, ...], etcd_prefix: str, as_json: bool) -> int:
    """Show which keys a backup needs, and what it holds in plaintext.

    This needs no key.
    """
    found, errors = [], []
    for file in files:
        try:
            with snapshot_with_progress(file, etcd_prefix) as opened:
                needs = needs_of(opened, str(file))
        except KmsError as error:
            errors.append(str(error))
            tell(f"kmsplugin: {error}")
            continue
        found.append(needs)
        if not as_json:
            _print(needs)
    if as_json:
        print_json({"files": found} | ({"error": "; ".join(errors)} if errors else {}), ok=not errors)
    return 1 if errors else 0


def _print(needs: Needs) -> None:
    say(f"{needs.file}: {needs.kind}, revision {needs.revision}")
    if needs.keys:
        rows = [(use.provider, use.key_id or "-", use.objects, use.old_revisions) for use in needs.keys]
        print_table(("PROVIDER", "KEY ID", "OBJECTS", "OLD REVISIONS"), rows)
    needed = dict.fromkeys(use.key_id or use.provider for use in needs.keys if use.objects)
    say(f"A restore needs {', '.join(needed) or 'no key'}.")
    if exposed := [row for row in needs.plaintext if row.sensitive]:
        counts = [(row.resource, row.objects, row.old_revisions, row.leftovers) for row in exposed]
        print_table(("IN PLAINTEXT", "OBJECTS", "OLD REVISIONS", "IN FREE SPACE"), counts)
    if any(row.old_revisions or row.leftovers for row in exposed):
        say("Old plaintext stays in each new backup until you run `kmsplugin scrub`.")
    if others := [row.resource for row in needs.plaintext if not row.sensitive]:
        say(f"Not encrypted at all: {', '.join(others)}.")
    if needs.free_bytes:
        say(f"Note: {needs.free_bytes:,} bytes of free space are not blank, and may hold pieces of any old value.")
    for caveat in needs.caveats:
        say(f"Note: {caveat}.")
