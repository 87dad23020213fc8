"""The flags and the output that `reencrypt` and `rotate-keys` share."""

import click

from kmsplugin.daemon.options import with_config
from kmsplugin.tool.actions.reencrypt.result import Result
from kmsplugin.tool.commands.cluster_options import with_cluster
from kmsplugin.tool.commands.options import json_option, stack
from kmsplugin.tool.commands.reports import print_verification
from kmsplugin.tool.commands.rollout_options import NEEDS_SOMETHING_FIRST
from kmsplugin.tool.finding import print_findings, tally
from kmsplugin.tool.output import print_json, print_table, say
from kmsplugin.tool.wording import counted

rewrite_options = stack(
    click.option("--dry-run", is_flag=True, help="Run the checks and count the objects, but change nothing."),
    click.option(
        "--qps",
        type=click.FloatRange(0),
        default=0,
        metavar="N",
        help="Send at most N requests a second. 0 means no limit.",
    ),
    click.option(
        "--parallel", type=click.IntRange(1, 256), default=16, metavar="N", help="Rewrite N objects at a time."
    ),
    json_option,
    with_cluster(rewrites=True),
    with_config,
)


def report_result(result: Result, as_json: bool) -> int:
    """Returns the exit code."""
    if as_json:
        print_json(result, ok=result.ok)
    else:
        _print(result)
        if result.left_out and not result.dry_run:
            say(
                f"Not rewritten, so possibly still under an old key: {', '.join(result.left_out)}. "
                "`kmsplugin reencrypt --all` rewrites them."
            )
    if result.stage is not None:
        return NEEDS_SOMETHING_FIRST
    return 0 if result.ok else 1


def _print(result: Result) -> None:
    if result.stage is not None:
        print_findings(result.findings)
        say(
            f"NOT DONE: this node is at stage {result.stage} of 5. Apply the fixes above, then run this command here "
            "again. To end the rotation instead, run `kmsplugin rotate-keys --give-up`."
        )
        return
    rows = [row for row in result.resources if row.objects or row.failed] or result.resources
    fields = ("pending", "unchanged") if result.dry_run else ("rewritten", "unchanged", "vanished", "failed")
    header = ["RESOURCE", "OBJECTS", *("TO REWRITE" if field == "pending" else field.upper() for field in fields)]
    print_table(header, [[row.resource, row.objects, *(getattr(row, field) for field in fields)] for row in rows])
    for failure in result.failures:
        say(f"{failure.resource} {failure.name}: {failure.problem}")
    if (failed := sum(row.failed for row in rows)) > len(result.failures):
        say(f"and {failed - len(result.failures)} more")
    if result.dry_run:
        say("Dry run: nothing was changed.")
    elif result.verification:
        say("")
        print_verification(result.verification)
    elif result.failures:
        say(
            f"FAILED: {counted(failed, 'object')} could not be rewritten. Fix the causes above, "
            "then run `kmsplugin reencrypt` again."
        )
    elif result.findings and result.ok:
        say("\n".join(finding.message for finding in result.findings))
        say("Done: the objects are stored as that file says, which is NOT under kmsplugin's key.")
    elif result.findings:
        print_findings(result.findings)
        say(f"FAILED: {tally(result.findings)}, so not every object is under the active key.")
    else:
        say("The apiserver was asked to rewrite every object. etcd was not read, so run `kmsplugin check` for proof.")
