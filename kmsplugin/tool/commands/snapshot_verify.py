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
    """
    with snapshot_with_progress(file, etcd_prefix) as opened:
        result = contents.verify(opened, keys)
    if as_json:
        print_json(result, ok=result.ok)
        return 0 if result.ok else 1
    say(f"{file}: {result.kind}, revision {result.revision}")
    if rows := [(row.resource, row.objects - row.plaintext, row.plaintext, row.unopenable) for row in result.resources]:
        print_table(("RESOURCE", "ENCRYPTED", "PLAINTEXT", "UNREADABLE"), rows)
    print_findings(result.findings)
    for caveat in result.caveats:
        say(f"Note: {caveat}.")
    if result.ok:
        say(f"OK: every encrypted object can be decrypted ({result.encrypted} in all).")
    else:
        say(f"{tally(result.findings)}. See the fixes above.")
    return 0 if result.ok else 1
