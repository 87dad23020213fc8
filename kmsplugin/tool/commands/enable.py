"""`kmsplugin enable`."""

import contextlib

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.actions.providers.change import change_providers
from kmsplugin.tool.actions.providers.inspection import Request
from kmsplugin.tool.checks.risks import risks_of
from kmsplugin.tool.checks.survey import ClusterFlags
from kmsplugin.tool.client import DaemonClient, KeySource, NotConnected, ask_to_refresh, daemon_of
from kmsplugin.tool.commands.announce import tell_about_recovery
from kmsplugin.tool.commands.options import Parsed, command
from kmsplugin.tool.commands.rollout_options import report_outcome, rollout_options
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.keys.in_process import opened_keys
from kmsplugin.tool.node import systemd
from kmsplugin.tool.output import tell


@command("kmsplugin enable --resource configmaps")
@click.option(
    "--resource",
    "resources",
    type=Parsed("resource", lambda name: Resource.parse(name.lower())),
    multiple=True,
    help="Also encrypt this resource, such as configmaps, cm, tokens.example.com, '*.example.com' or '*.*'. "
    "Can be repeated.",
)
@click.option("--no-scrub", is_flag=True, help="Do not end by compacting and defragmenting etcd.")
@rollout_options
@with_config
def enable(
    source: ConfigSource,
    where: ClusterFlags,
    resources: tuple[Resource, ...],
    no_scrub: bool,
    dry_run: bool,
    wait: float | None,
    as_json: bool,
) -> int:
    """Turn on encryption with kmsplugin, and rewrite what is already stored.

    Run it on every control-plane node, at the same time or one after another. Each run goes as far as is safe, and it
    can always be run again. It covers Secrets, every resource that is encrypted today, and each --resource. It ends
    by compacting and defragmenting etcd, so that the next backup holds no old plaintext.

    Exits with 0 when the whole cluster is done, and with 3 when something else must happen first.
    """
    with contextlib.ExitStack() as stack:
        key_source = _started_daemon(source, stack, dry_run=dry_run)
        request = Request(True, source.address(), resources, scrub=not no_scrub)
        outcome = change_providers(request, where, key_source, wait, dry_run=dry_run)
        if outcome.ok and not dry_run:
            report = key_source.refresh()
            tell_about_recovery(report.key_id)
            for risk in risks_of(report):
                tell(f"Warning: {risk}.")
    done = "every apiserver encrypts with kmsplugin alone, and every encrypted object is under its active key."
    return report_outcome(outcome, done, as_json)


def _started_daemon(source: ConfigSource, stack: contextlib.ExitStack, *, dry_run: bool) -> KeySource:
    """Enables and starts the daemon's systemd unit, if that is what serves this socket."""
    daemon = daemon_of(source)
    if not systemd.serves(source):
        return daemon
    if not isinstance(ask_to_refresh(daemon.address), NotConnected):
        if systemd.active() and not systemd.enabled() and not dry_run:
            systemd.enable()
        return daemon
    keys = stack.enter_context(opened_keys(source.load()))
    if (report := keys.refresh()).state != "ok":
        causes = "; ".join(backend.cause for backend in report.backends if backend.cause)
        raise KmsError(
            f"the daemon would not work: {causes}. On a cluster's first node, run `kmsplugin key init`. "
            "On any other node, run `ssh NODE kmsplugin key export | kmsplugin key import`"
        )
    if dry_run:
        tell("Would enable and start kmsplugin.service.")
        return keys
    stack.close()
    tell("Enabling and starting kmsplugin.service.")
    systemd.enable()
    return DaemonClient(daemon.address)
