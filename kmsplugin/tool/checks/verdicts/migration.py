"""May this node take the next stage of `migrate`?"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.checks.facts import Apiserver, DaemonKeys, Facts
from kmsplugin.tool.checks.verdicts import agreement, encryption, next_event, visibility
from kmsplugin.tool.checks.verdicts.node import described
from kmsplugin.tool.checks.verdicts.objects import describe
from kmsplugin.tool.checks.verdicts.rollout import unsound
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.finding import Finding

_SAME_KEY = "run `kmsplugin migrate` on that node, with a config that has the same key"


def stale(facts: Facts, key_id: str) -> list[ObjectGroup]:
    """What is under another key of ours, and what kmsplugin should encrypt and does not yet."""

    def is_stale(group: ObjectGroup) -> bool:
        if group.protection.ours:
            return group.protection.key_id != key_id
        rules = facts.here.rules
        return rules is not None and group.resource not in layout.INTERNAL and rules.writer(group.resource).ours

    return list(filter(is_stale, facts.groups))


def against_other_writers(facts: Facts) -> list[Finding]:
    """A rewrite would take objects away from kmsplugin wherever it only decrypts."""
    files = [
        (facts.here.file, facts.here.rules),
        *((f"apiserver {each.name}", each.rules) for each in facts.apiservers),
    ]
    for name, rules in files:
        for resource in rules.resources if rules else ():
            if rules and any(each.ours for each in rules.readers(resource)) and not rules.writer(resource).ours:
                message = f"{name} stores {resource} {described(rules.writer(resource))}, and so would a rewrite"
                return [Finding("failed", "encrypted", message, "run `kmsplugin enable` on every control-plane node")]
    return []


def against_losing_recovery(facts: Facts, key_id: str, public_key: str) -> list[Finding]:
    """`public_key` is today's recovery key, if the daemon knows it."""
    later = keyid.parse(key_id)
    in_use = map(keyid.parse, (facts.here.keys.writes, *(group.protection.key_id for group in facts.groups)))
    covering = next((each.recovery for each in in_use if each and each.recovery), None)
    if covering is None or later is None or later.recovery or facts.here.keys.writes == key_id:
        return []
    message = f"the new config has no recovery key, so the recovery key {covering} would no longer open any object"
    line = f'recovery_public_key = "{public_key or "PUBLIC_KEY"}"'
    return [
        Finding("failed", "opens", message, f"put `{line}` at the top of the new config, or pass --no-recovery-key")
    ]


def against_replacing(facts: Facts, later: DaemonKeys) -> list[Finding]:
    """A backend that takes the place of one with the same keys may lack some. `later` is what this node would hold."""
    needed = dict.fromkeys(_written_with(facts), "a node encrypts with it")
    needed |= {group.protection.key_id: f"it protects {describe(group)}" for group in facts.groups}
    return [
        Finding(
            "failed",
            "opens",
            f"the new config replaces a backend by one that lacks {key_id}, although {why}",
            "give the new backend that key too; for a keyring, run "
            "`kmsplugin key export | kmsplugin key import --retired --config NEW_CONFIG`",
        )
        for key_id, why in needed.items()
        if facts.here.keys.opens(key_id) and not later.opens(key_id)
    ]


def _written_with(facts: Facts) -> list[str]:
    """The key ids that any apiserver or daemon encrypts with, as far as this node can tell."""
    shown = (facts.key_ids.get(each, "") for server in facts.apiservers for each in server.key_digests.values())
    recorded = (server.keys.writes for server in facts.apiservers if server.keys)
    return list(filter(None, (facts.here.keys.writes, *shown, *recorded)))


def against_writing(facts: Facts, key_id: str, migrating: Collection[str]) -> list[Finding]:
    """Stage 2.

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
    return found


def against_rewriting(facts: Facts) -> list[Finding]:
    """Stages 3 and 4: every apiserver must be seen to encrypt with this node's key."""
    waiting = [Finding("unproven", "agree", each, _SAME_KEY) for each in not_following(facts, facts.apiservers)]
    return [*visibility.of_storage(facts), *(waiting or visibility.of_apiservers(facts))]


def not_following(facts: Facts, servers: Sequence[Apiserver]) -> list[str]:
    return encryption.not_on_active_key(replace(facts, apiservers=list(filter(_may_use_kmsplugin, servers))))


def against_dropping(facts: Facts) -> list[Finding]:
    """Stage 4. A node that is down would come back writing with the old key."""
    # A daemon is up to a minute ahead of its apiserver.
    ahead = [
        Finding("unproven", "agree", f"the daemon on {each.name} encrypts with {each.keys.writes}", _SAME_KEY)
        for each in _others(facts)
        if each.keys and each.keys.writes not in ("", facts.here.keys.writes)
    ]
    return against_rewriting(facts) or ahead or list(next_event.of_down_nodes(facts))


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
