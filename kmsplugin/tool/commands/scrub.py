"""`kmsplugin scrub`."""

from pathlib import Path

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.options import FILE, with_config
from kmsplugin.tool.actions.scrub import run
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.client import daemon_of
from kmsplugin.tool.commands.cluster_options import with_cluster
from kmsplugin.tool.commands.options import command, json_option, refuse_flags
from kmsplugin.tool.finding import print_findings
from kmsplugin.tool.output import print_json, print_table, say
from kmsplugin.tool.wording import counted


@command("kmsplugin scrub --json > evidence.json")
@click.option(
    "--data-dir", type=FILE, metavar="DIR", help="etcd's data folder. Default: that of each member on this node."
)
@click.option("--dry-run", is_flag=True, help="Only search, and change nothing.")
@json_option
@with_cluster()
@with_config
def scrub(source: ConfigSource, where: ClusterFlags, data_dir: Path | None, dry_run: bool, as_json: bool) -> int:
    """Remove old plaintext from etcd's database, and search its files for what is left.

    It compacts etcd and defragments its members one at a time. Then it searches this node's data folder for values
    that are in plaintext but should be encrypted, or are under a provider or key that is no longer used.

    Exits with 0 if no file has any. Exits with 3 if one still does, as the write-ahead log will at first, or if that
    cannot be told.
    """
    refuse_flags("this command does not ask the other apiservers", server=where.servers)
    daemon = daemon_of(source)
    result = run.scrub(Survey(where, daemon.address), daemon, data_dir, dry_run=dry_run)
    if as_json:
        print_json(result, ok=result.ok)
    else:
        if rows := [(row.file, row.resource, row.stored_as, row.count) for row in result.old_values]:
            print_table(("FILE", "RESOURCE", "STORED AS", "OLD VALUES"), rows)
        print_findings(result.findings)
        say(f"Not searched: {'; '.join(result.not_seen)}.")
        searched = f"{counted(len(result.files), 'file')} of this node's etcd"
        say(f"OK: searched {searched}, and found no old value." if result.ok else f"NOT CLEAN: searched {searched}.")
    return 0 if result.ok else 3
