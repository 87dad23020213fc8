"""The one judge of a cluster. It is pure: facts go in, and findings come out.

Each module answers one question, by yielding whatever speaks against it. This one says which questions each
command asks.
"""

from collections.abc import Iterable

from kmsplugin.cluster.facts import Facts
from kmsplugin.cluster.judge import agreement, encryption, objects, sight
from kmsplugin.cluster.judge.findings import Finding, Question, failures


def check(facts: Facts) -> list[Finding]:
    """All three questions, about the cluster as it is."""
    wanted = encryption.ALL_ENCRYPTED
    return [
        *_sight(facts),
        *_answer("opens", objects.summary(facts), objects.open_here(facts), objects.open_elsewhere(facts)),
        *_answer("agree", "every apiserver can read what each of the others writes", agreement.today(facts)),
        *_answer(
            "encrypted",
            f"all that should be encrypted is under {facts.plan.keys.writes}, and every apiserver writes it so",
            encryption.written(facts, wanted),
            encryption.stored(facts, wanted),
        ),
    ]


def check_change(facts: Facts) -> list[Finding]:
    """Whether this node may take the plan now. Faults between other nodes do not count: it may be their cure."""
    return [
        *_sight(facts),
        *_answer("opens", objects.summary(facts), objects.open_here(facts)),
        *_answer("agree", "this node and every other would read what each writes", agreement.after_change(facts)),
    ]


def verify(facts: Facts, wanted: encryption.Wanted) -> list[Finding]:
    """What speaks against the chosen objects, and what was not seen."""
    questions = (
        sight.of_storage(facts),
        sight.of_plan(facts),
        sight.of_apiservers(facts),
        objects.open_here(facts),
        objects.open_elsewhere(facts),
        failures(encryption.written(facts, wanted)),
        encryption.stored(facts, wanted),
    )
    return list(dict.fromkeys(finding for findings in questions for finding in findings))


def _sight(facts: Facts) -> list[Finding]:
    seen = f"saw {len(facts.storage.clusters)} etcd(s), and all {len(facts.apiservers)} live apiserver(s)"
    return _answer("seen", seen, sight.of_storage(facts), sight.of_plan(facts), sight.of_apiservers(facts))


def _answer(question: Question, proof: str, *objections: Iterable[Finding]) -> list[Finding]:
    found = list(dict.fromkeys(finding for findings in objections for finding in findings))
    return found or [Finding("proven", question, proof)]
