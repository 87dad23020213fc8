"""Chooses the next step of `reencrypt`. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from kmsplugin.tool.actions.engine import Do, Done, Refuse, Step, Wait
from kmsplugin.tool.actions.rollout import REWRITING
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.verdicts import encryption, visibility
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.finding import Finding, failures
from kmsplugin.tool.kube.lock import Turn

# Several may run at once, as for different resources. A tenant has no right to the lock, and changes no key.
_REENCRYPTING = Turn("re-encrypting objects", shared=True, optional=True)


@dataclass(frozen=True)
class RewriteState:
    """All that the choice depends on."""

    facts: Facts
    resources: Sequence[Resource]
    daemon_problem: Finding | None = None
    # The key id that was active when this run last rewrote the objects. Empty if it runs with no daemon to ask.
    rewritten_under: str | None = None
    for_rotation: bool = False  # Whether every apiserver must be seen, and nothing else may run meanwhile.


@dataclass(frozen=True)
class Rewrite:
    """Have the apiserver write the chosen objects again."""


def choose(now: RewriteState) -> Step[Rewrite]:
    """If another rotation adds a key meanwhile, this follows that key."""
    facts = now.facts
    if refusals := against_rewriting(now):
        return Refuse(refusals)
    if now.rewritten_under == facts.here.keys.writes:
        return Done()
    if facts.here.keys.writes and (obstacles := _obstacles(now)):
        fix = "run `kmsplugin status` on that node"
        return Wait([Finding("unproven", "agree", "; ".join(obstacles), fix)], for_others=False)
    return Do(Rewrite(), REWRITING if now.for_rotation else _REENCRYPTING)


def against_rewriting(now: RewriteState) -> list[Finding]:
    decrypting = encryption.would_decrypt(now.facts, now.resources)
    return [
        *failures(visibility.of_etcds(now.facts)),
        *(replace(each, message=f"nothing was rewritten: {each.message}") for each in decrypting),
        *filter(None, [now.daemon_problem]),
    ]


def _obstacles(now: RewriteState) -> list[str]:
    facts = now.facts
    behind = encryption.not_on_active_key(facts)
    if not now.for_rotation:
        return behind
    if facts.api_problem:
        return [*behind, facts.api_problem]
    return [*behind, *(f"apiserver {each.name} has not answered" for each in facts.apiservers if each.address is None)]
