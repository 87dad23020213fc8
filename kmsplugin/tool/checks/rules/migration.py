"""May this node take the next stage of `migrate`?"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from kmsplugin.tool.checks.facts import Apiserver, DaemonKeys, Facts
from kmsplugin.tool.checks.rules import agreement, encryption, next_event, visibility
from kmsplugin.tool.checks.rules.objects import describe
from kmsplugin.tool.checks.rules.rollout import unsound
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.finding import Finding


def stale(facts: Facts, key_id: str) -> list[ObjectGroup]:
    return [group for group in facts.groups if group.protection.ours and group.protection.key_id != key_id]


def against_writing(facts: Facts, key_id: str, later: DaemonKeys, migrating: Collection[str]) -> list[Finding]:
    """Stage 2. `later` is what this node would hold.

    A node that cannot encrypt waits only for nodes that still work: no object that it writes can make the others worse.
    An unready apiserver is not in the cluster's list of addresses. So such a node also takes the word of the nodes that
    are `migrating`: those whose records say that they are, and that they hold the key.
    """
    broken = bool(facts.here.keys.problem)
    others = [each for each in _others(facts) if not (broken and (each.kms_problem or each.name in migrating))]
    found = list(visibility.of_etcds(facts))
    if not broken:
        found += next_event.of_down_nodes(facts)
    if facts.api_problem and (others or not broken):
        return [*found, *visibility.of_apiservers(facts)]
    for server in others:
        if not agreement.holds_key(facts, server, key_id):
            fix = f"run `kmsplugin migrate` on {server.name}, with a config that has the same key"
            fix += "" if server.address else ". If it is broken too, give its address with --server URL"
            found.append(Finding("unproven", "agree", f"apiserver {server.name} does not read with {key_id} yet", fix))
    for group in facts.groups:
        if facts.here.keys.opens(group.protection.key_id) and not later.opens(group.protection.key_id):
            message = f"the new config replaces a backend by one that cannot decrypt {describe(group)}"
            found.append(Finding("failed", "opens", message, f"give the new backend {group.protection.key_id} too"))
    return found


def against_rewriting(facts: Facts) -> list[Finding]:
    """Stages 3 and 4: every apiserver must be seen to encrypt with this node's key."""
    fix = "run `kmsplugin migrate` on that node, with a config that has the same key"
    waiting = [Finding("unproven", "agree", each, fix) for each in not_following(facts, facts.apiservers)]
    return [*visibility.of_storage(facts), *(waiting or visibility.of_apiservers(facts))]


def not_following(facts: Facts, servers: Sequence[Apiserver]) -> list[str]:
    return encryption.not_on_active_key(replace(facts, apiservers=list(filter(_may_use_kmsplugin, servers))))


def against_dropping(facts: Facts) -> list[Finding]:
    """Stage 4. A node that is down would come back writing with the old key."""
    return against_rewriting(facts) or list(next_event.of_down_nodes(facts))


def unfinished(facts: Facts) -> list[Finding]:
    """For a node that runs its new config. The objects must have been opened."""
    late = [
        Finding("unproven", "agree", f"{each.name} has not reached stage 4", f"run `kmsplugin migrate` on {each.name}")
        for each in _others(facts)
        if each.keys is None or each.keys.migrating
    ]
    return against_dropping(facts) or late or unsound(facts)


def _others(facts: Facts) -> list[Apiserver]:
    """With no API, this node's own apiserver is known only by its Lease."""
    return [each for each in facts.apiservers if not each.local and each.name != facts.host]


def _may_use_kmsplugin(server: Apiserver) -> bool:
    return server.rules is None or any(provider.ours for provider in server.rules.all_providers)
