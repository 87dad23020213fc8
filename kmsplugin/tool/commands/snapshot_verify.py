"""`kmsplugin snapshot verify`."""

from pathlib import Path

import click

from kmsplugin.daemon.options import FILE
from kmsplugin.tool.commands.options import command, json_option
from kmsplugin.tool.commands.snapshot_options import prefix_option, snapshot_with_progress, with_keys
from kmsplugin.tool.finding import print_findings, tally
from kmsplugin.tool.output import print_json, print_table, say
from kmsplugin.tool.snapshot import contents
from kmsplugin.tool.snapshot.keys import BackupKeys


@command("kmsplugin snapshot verify backup.db --keyring keyring.archive.json")
@click.argument("file", type=FILE)
@with_keys
@prefix_option
@json_option
def snapshot_verify(file: Path, keys: BackupKeys, etcd_prefix: str, as_json: bool) -> int:
    """Prove that every encrypted object in a backup can be decrypted.

    An object under an old key passes, as long as that key is available. With --encryption-config, it also proves
    that an apiserver with that file could read every object after a restore.

    It also counts the plaintext in the backup. The exit code says only whether the backup opens.
    """
    with snapshot_with_progress(file, etcd_prefix) as opened:
        result = contents.verify(opened, keys)
    if as_json:
        print_json(result, ok=result.ok)
        return 0 if result.ok else 1
    say(f"{file}: {result.kind}, revision {result.revision}")
    _print_table(result)
    print_findings(result.findings)
    for caveat in result.caveats:
        say(f"Note: {caveat}.")
    if not result.ok:
        say(f"{tally(result.findings)}. See the fixes above.")
        return 1
    opens = f"every encrypted object can be decrypted ({result.encrypted} in all)"
    if result.plaintext:
        say(f"NOT FULLY ENCRYPTED: {opens}, but anyone who has this backup can read the plaintext above.")
        say("To keep it out of later backups, run `kmsplugin enable` on the cluster.")
    elif result.unidentified_bytes:
        say(f"OK: {opens}.")
        say(
            f"Not proven to be free of plaintext: {result.unidentified_bytes:,} bytes of free space hold pieces of old "
            "values, of which nothing can be told. They are harmless if etcd was defragmented after encryption was on."
        )
    else:
        say(f"OK: {opens}.")
    return 0


def _print_table(result: contents.Verified) -> None:
    """OLD PLAINTEXT is what old revisions and free space hold."""
    old = {row.resource: row.old_revisions + row.leftovers for row in result.plaintext}
    rows = [
        (row.resource, row.objects - row.plaintext, row.plaintext, old.pop(row.resource, 0), row.unopenable)
        for row in result.resources
    ]
    rows += [(row.resource, 0, row.objects, old[row.resource], 0) for row in result.plaintext if row.resource in old]
    if rows:
        print_table(("RESOURCE", "ENCRYPTED", "PLAINTEXT", "OLD PLAINTEXT", "UNREADABLE"), rows)
