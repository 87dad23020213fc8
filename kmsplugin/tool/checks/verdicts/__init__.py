"""The verdicts on a cluster. They are pure: facts go in, and findings come out.

Each module answers one question by yielding every problem that it finds. This one says which questions each command
asks.
"""

from collections.abc import Iterable

from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.verdicts import agreement, encryption, next_event, node, objects, visibility
from kmsplugin.tool.finding import Finding, failures, merged
from kmsplugin.tool.wording import counted


def check(facts: Facts) -> list[Finding]:
    """Judges the cluster as it is."""
    chosen = encryption.ALL_ENCRYPTED
    return [
        *_seen(facts, facts.upgrade, next_event.of_down_nodes(facts)),
        *_answer(
            "opens",
            objects.summary(facts),
            objects.open_here(facts),
            objects.open_elsewhere(facts),
            next_event.of_restart(facts),
        ),
        *_answer("agree", "every apiserver can read what each of the others writes", agreement.today(facts)),
        *_answer(
            "encrypted",
            f"everything that should be encrypted is under {facts.here.keys.writes}, and every apiserver uses that key",
            encryption.written(facts, chosen),
            encryption.stored(facts, chosen),
            encryption.misspelt(facts),
        ),
    ]


def check_change(facts: Facts) -> list[Finding]:
    """Judges a change to this node's files. Problems between other nodes do not count: the change may fix them."""
    return [
        *_seen(facts, () if agreement.only_decrypts_more(facts) else next_event.of_down_nodes(facts)),
        *_answer("opens", objects.summary(facts), objects.open_here(facts), next_event.of_restart(facts)),
        *_answer("agree", "this node and the others could read what each writes", agreement.after_change(facts)),
    ]


def verify(facts: Facts, chosen: encryption.ChosenResources) -> list[Finding]:
    """Returns what is wrong with the chosen objects, and what could not be seen."""
    return merged(
        unseen(facts),
        objects.open_here(facts),
        objects.open_elsewhere(facts),
        next_event.problems(facts),
        failures(encryption.written(facts, chosen)),
        encryption.stored(facts, chosen),
    )


def unseen(facts: Facts) -> list[Finding]:
    """Returns what keeps us from knowing etcd, this node and the apiservers."""
    return merged(visibility.of_storage(facts), node.problems(facts.here), visibility.of_apiservers(facts))


def _seen(facts: Facts, *more: Iterable[Finding]) -> list[Finding]:
    etcds, apiservers = counted(len(facts.storage.clusters), "etcd"), counted(len(facts.apiservers), "live apiserver")
    return _answer("seen", f"saw the whole cluster: {etcds} and {apiservers}", unseen(facts), *more)


def _answer(topic: str, proof: str, *problems: Iterable[Finding]) -> list[Finding]:
    return merged(*problems) or [Finding("proven", topic, proof)]
