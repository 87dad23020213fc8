"""`kmsplugin reencrypt`."""

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.actions.reencrypt import change
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.checks.verdicts.encryption import ChosenResources
from kmsplugin.tool.client import daemon_of
from kmsplugin.tool.commands.cluster_options import with_resources
from kmsplugin.tool.commands.options import command, wait_option
from kmsplugin.tool.commands.rewrite_options import report_result, rewrite_options


@command("kmsplugin reencrypt --all")
@with_resources()
@wait_option("3m")
@rewrite_options
def reencrypt(
    source: ConfigSource, where: ClusterFlags, chosen: ChosenResources, wait: float, dry_run: bool, as_json: bool
) -> int:
    """Make the apiserver rewrite stored objects under the active key.

    No field of any object changes. It is safe to interrupt, and to run again.
    """
    daemon = daemon_of(source)
    try:
        result = change.reencrypt(change.Request(chosen, wait, dry_run), Survey(where, daemon.address), daemon)
    except KeyboardInterrupt:
        raise KmsError("interrupted, and nothing is lost; run the same command again to finish") from None
    return report_result(result, as_json)
