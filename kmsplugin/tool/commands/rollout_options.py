"""The flags and the output that the staged commands share."""

import click

from kmsplugin.tool.actions.rollout import Outcome
from kmsplugin.tool.commands.cluster_options import with_cluster
from kmsplugin.tool.commands.options import DURATION, json_option, stack
from kmsplugin.tool.finding import print_findings, tally
from kmsplugin.tool.output import print_json, say

NEEDS_SOMETHING_FIRST = 3

rollout_options = stack(
    click.option("--dry-run", is_flag=True, help="Show what would change, without any keys, and change nothing."),
    click.option(
        "--wait",
        type=DURATION,
        help="How long to wait for this apiserver and for other nodes. Default: 6m. Without this flag, "
        "other nodes are waited for only while they are running this command.",
    ),
    json_option,
    with_cluster(),
)


def report_outcome(outcome: Outcome, done: str, as_json: bool) -> int:
    """Returns the exit code."""
    if as_json:
        print_json(outcome, ok=outcome.ok)
    else:
        for difference in outcome.differences:
            say(difference)
        print_findings(outcome.findings)
        if outcome.dry_run:
            say("Dry run: nothing was changed.")
        elif outcome.ok:
            say(f"Done: {done} {outcome.note}".rstrip())
        else:
            say(
                f"NOT DONE: this node is at stage {outcome.stage} of 4, and {tally(outcome.findings)}. "
                "Apply the fixes above, then run this command here again."
            )
    return 0 if outcome.ok else NEEDS_SOMETHING_FIRST
