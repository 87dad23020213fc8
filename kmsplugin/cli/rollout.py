"""enable and disable."""

import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kmsplugin.cli import options
from kmsplugin.cli.keys import opened_keys
from kmsplugin.cli.options import DURATION, FILE, Command, example, json_flag, with_cluster, with_source
from kmsplugin.cli.output import print_json, say, tell
from kmsplugin.config.load import DEFAULT_PATH, Source
from kmsplugin.core.errors import KmsError
from kmsplugin.store.resources import Resource

if TYPE_CHECKING:
    from kmsplugin.client import Keyholder
    from kmsplugin.cluster.rollout.runner import Outcome
    from kmsplugin.cluster.rollout.view import Request
    from kmsplugin.cluster.survey import Where

NEEDS_SOMETHING_FIRST = 3


def _with_rollout(command: Command) -> Command:
    """Adds the options that both commands share, and carries out the request that `command` makes."""

    @click.option("--dry-run", is_flag=True, help="Show the differences, without keys, and change nothing.")
    @click.option(
        "--wait",
        type=DURATION,
        help="How long to wait for this apiserver, and for other nodes. Else 6m, and only while they are at work.",
    )
    @with_cluster()
    @json_flag
    @with_source
    @functools.wraps(command)
    def wrapper(source: Source, where: "Where", dry_run: bool, wait: float | None, as_json: bool, **given: Any) -> int:
        from kmsplugin.cluster.rollout.runner import Rollout
        from kmsplugin.cluster.survey import Survey

        request = command(source, **given)
        survey = Survey(where, request.daemon, tell, any_process=True)
        with contextlib.ExitStack() as stack:
            keyholder = _keyholder(source, stack, start=request.enabling, dry_run=dry_run)
            rollout = Rollout(request, survey, keyholder, wait)
            try:
                outcome = rollout.preview() if dry_run else rollout.run()
            except KeyboardInterrupt:
                raise KmsError("interrupted, and nothing is lost; run the same command again to go on") from None
        if as_json:
            print_json(outcome, ok=outcome.ok)
        else:
            _print_outcome(request, outcome)
        return 0 if outcome.ok else NEEDS_SOMETHING_FIRST

    return wrapper


@click.command(epilog=example("kmsplugin enable --resource configmaps"))
@options.resources
@_with_rollout
def enable(source: Source, resources: tuple[Resource, ...]) -> "Request":
    """Turn encryption on, as far as is safe on this node now.

    It covers Secrets, whatever is encrypted today, and each --resource. Run it on every control-plane node, at once
    or in turn. It exits 0 when the cluster is done, and 3 when it needs something first. It can always be run again.
    """
    from kmsplugin.cluster.rollout.view import Request

    return Request(True, source.address(), resources)


@click.command(epilog=example("kmsplugin disable --to old-encryption.yaml"))
@click.option("--to", "back_to", type=FILE, metavar="FILE", help="Go back to this EncryptionConfiguration's providers.")
@click.option("--plaintext", is_flag=True, help="Go to plaintext, even if there was another provider.")
@_with_rollout
def disable(source: Source, back_to: Path | None, plaintext: bool) -> "Request":
    """Move every object off kmsplugin, as far as is safe on this node now.

    It goes back to the providers in the file that `enable` kept, or to plaintext if there is none. Run it on every
    control-plane node. The exit codes are those of `enable`.
    """
    from kmsplugin.cluster.rollout.view import Request

    if back_to and plaintext:
        raise click.UsageError("Give either --to or --plaintext.")
    return Request(False, source.address(), back_to=back_to, plaintext=plaintext)


def _keyholder(source: Source, stack: contextlib.ExitStack, *, start: bool, dry_run: bool) -> "Keyholder":
    """The daemon, whose unit is enabled and started if it is the one that serves this socket."""
    from kmsplugin import unit
    from kmsplugin.client import Daemon, NotConnected, ask_to_refresh

    daemon = Daemon(source.address())
    if not start or source != Source() or source.path not in (None, DEFAULT_PATH) or not unit.installed():
        return daemon
    if not isinstance(ask_to_refresh(daemon.address), NotConnected):
        if unit.active() and not unit.enabled() and not dry_run:
            unit.enable()
        return daemon
    keys = stack.enter_context(opened_keys(source.load()))
    if (report := keys.refresh()).state != "ok":
        causes = "; ".join(backend.cause for backend in report.backends if backend.cause)
        raise KmsError(
            f"the daemon would not work: {causes}. On a cluster's first node, run `kmsplugin key init`; "
            "on any other, `ssh NODE kmsplugin key export | kmsplugin key import`"
        )
    if dry_run:
        tell("Would enable and start kmsplugin.service.")
        return keys
    stack.close()
    tell("Enabling and starting kmsplugin.service.")
    unit.enable()
    return Daemon(daemon.address)


def _print_outcome(request: "Request", outcome: "Outcome") -> None:
    for difference in outcome.differences:
        say(difference)
    for finding in outcome.findings:
        say(f"{finding.status:<10}{finding.evidence}\n{'':<10}next: {finding.cure}")
    if outcome.dry_run:
        say("Dry run: nothing was changed.")
    elif not outcome.ok:
        say(f"NOT DONE: this node is at stage {outcome.stage} of 4. Do the above, and then run this here again.")
    elif request.enabling:
        say("Done: every apiserver writes with kmsplugin alone, and every encrypted object is under its active key.")
    else:
        say("Done: no apiserver uses kmsplugin, and no object is under it. Keep its keys for your backups.")
