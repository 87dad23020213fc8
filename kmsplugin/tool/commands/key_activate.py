"""`kmsplugin key activate`."""

import click

from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.options import with_config
from kmsplugin.tool.actions.key_guards import changing_keys, refuse_if_others_lack
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.commands.announce import announce
from kmsplugin.tool.commands.cluster_options import with_cluster
from kmsplugin.tool.commands.options import VERSION, command, force_option, json_option
from kmsplugin.tool.keys.admin import find_version
from kmsplugin.tool.keys.opening import opened_admin


@command("kmsplugin key activate")
@click.argument("version", type=VERSION, required=False)
@force_option("another control-plane node lacks the key, or the cluster cannot be seen")
@json_option
@with_cluster()
@with_config
def key_activate(source: ConfigSource, where: ClusterFlags, version: int | None, force: bool, as_json: bool) -> None:
    """Start encrypting with a staged key.

    VERSION defaults to the newest key in the local keyring. With several nodes, it refuses until `kmsplugin check` has
    shown that each of them has the key.
    """
    config = source.load()
    survey = Survey(where, config.address)
    with opened_admin(config, None) as admin, changing_keys(survey, "activating a key"):
        if admin.copied_by_hand and not force:
            listing = admin.list_keys()
            kek = find_version(listing.keys, version or max(each.version for each in listing.keys))
            if kek != listing.active:
                refuse_if_others_lack(config, survey, admin, kek)
        announce(config, admin, admin.activate(version), "Activated", as_json)
