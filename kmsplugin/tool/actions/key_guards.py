"""Keeps a node with a local keyring from encrypting with a key that another node could not decrypt with."""

from kmsplugin.daemon.config.schema import Config
from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.checks.rules import agreement, next_event
from kmsplugin.tool.checks.survey import ClusterFlags, Survey
from kmsplugin.tool.client import DaemonClient
from kmsplugin.tool.etcd.client import EtcdUnreachable
from kmsplugin.tool.keys.admin import KeyAdmin
from kmsplugin.tool.output import tell

STAGING = """each of the {count} control-plane nodes has its own copy of a local keyring, so rotate in steps:
  1. On this node:   kmsplugin key rotate --stage
  2. To each other:  kmsplugin key export | ssh NODE kmsplugin key import
  3. On every node:  kmsplugin check, until it passes
  4. On every node:  kmsplugin key activate VERSION
  5. On any node:    kmsplugin reencrypt --all"""


def refuse_if_others_lack(config: Config, where: ClusterFlags, admin: KeyAdmin, kek: Kek | None) -> None:
    """`kek` is None for a key that is yet to be made. Where the cluster cannot be seen, this only warns."""
    facts = _look(config, where)
    if facts is None or (facts.api_problem and not facts.apiservers):
        return tell(
            "Warning: the cluster was not seen. If it has other control-plane nodes, "
            "each must have this key before any encrypts with it."
        )
    rules, own = facts.here.rules, {each.id for each in admin.list_keys().keys}
    in_use = rules is None or any(provider.ours for provider in rules.all_providers)
    # A keyring that the daemon does not encrypt with yet, as in a move to it, can hurt no other node.
    active = keyid.parse(facts.here.keys.writes)
    if facts.nodes <= 1 or not in_use or (active and active.kek not in own):
        return None
    if kek is None:
        raise KmsError(
            f"nothing was changed: {STAGING.format(count=facts.nodes)}\nOr pass --force, "
            "which makes the other nodes fail until they have the key"
        )
    if facts.api_problem:
        return tell(f"Warning: cannot see whether the other nodes have {kek.id}: {facts.api_problem}.")
    if problems := [*agreement.lacking(facts, kek.id), *next_event.of_down_nodes(facts)]:
        raise KmsError(
            "\n".join(["nothing was changed, and --force would activate the key anyway:", *map(str, problems)])
        )
    return None


def _look(config: Config, where: ClusterFlags) -> Facts | None:
    survey = Survey(where, config.address)
    try:
        if survey.node or where.etcd.endpoints:
            survey.open_etcds()
    except KmsError:
        if where.etcd.endpoints:
            raise
    try:
        return survey.look(
            NodeSetup.gather(where.encryption_config, survey.node, config.address, DaemonClient(config.address)),
            wait_for_leases=False,
        )
    except EtcdUnreachable:
        return None
