"""`kmsplugin reencrypt`."""

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.actions import reencrypt as action
from kmsplugin.tool.commands.options import command
from kmsplugin.tool.commands.rewrite_options import with_job


@command("kmsplugin reencrypt --all")
@with_job
def reencrypt(source: ConfigSource, job: action.Job) -> action.Result:
    """Make the apiserver rewrite stored objects under the active key.

    No field of any object changes. It is safe to interrupt, and to run again.
    """
    try:
        return action.reencrypt(job)
    except KeyboardInterrupt:
        raise KmsError("interrupted, and nothing is lost; run the same command again to finish") from None
