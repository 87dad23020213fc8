"""Chooses this node's next step: the furthest that the judge allows."""

from dataclasses import dataclass, replace

from kmsplugin.cluster.facts import Facts
from kmsplugin.cluster.judge import rollout as judge
from kmsplugin.cluster.judge.findings import Finding
from kmsplugin.cluster.judge.rollout import DONE, WRITES
from kmsplugin.cluster.node.settings import ENCRYPTION_FLAG, Settings
from kmsplugin.cluster.node.wiring import Wiring, unwiring_for, wiring_for
from kmsplugin.cluster.rollout.view import Draft, View
from kmsplugin.cluster.setup import Setup
from kmsplugin.core.errors import KmsError
from kmsplugin.store.resources import Resource
from kmsplugin.store.values import IDENTITY


class Blocked(KmsError):
    """Something else must happen first. The findings name it."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(str(findings[0]))
        self.findings = findings


class NeedsOperator(Blocked):
    """No waiting will help."""


@dataclass(frozen=True)
class Swap:
    """Replace the file, which the apiserver loads by itself."""

    draft: Draft


@dataclass(frozen=True)
class Restart:
    """Change the apiserver's flags and mounts. If that gives it another file, `draft` is written first."""

    wiring: Wiring
    draft: Draft | None = None


@dataclass(frozen=True)
class Rewrite:
    resources: list[Resource]


@dataclass(frozen=True)
class AwaitFile:
    """The apiserver has yet to load the file that is there."""


Step = Swap | Restart | Rewrite | AwaitFile


def next_step(view: View, settings: Settings) -> Step | None:
    """None once the whole cluster is done. Raises Blocked."""
    facts, goal, plan = view.facts, view.goal, view.current.plan
    leaving = not goal.enabling and view.stage == DONE
    wiring = Wiring() if leaving else wiring_for(settings, view.file, view.request.daemon)
    if wiring:
        if view.current.file and ENCRYPTION_FLAG not in wiring.flags:
            # The file stays as it is until the apiserver has its mounts, so that it can restart at any moment.
            _require(_against(view, view.current, restarts=True))
            return Restart(wiring)
        return Restart(wiring, _furthest(view, restarts=True))
    if plan.file and plan.rules is not None and not facts.api_problem and not loaded(view):
        return AwaitFile()
    all_write = view.stage >= WRITES and not facts.api_problem and not judge.behind(facts, goal, WRITES)
    if all_write and (left := judge.left_to_rewrite(view.scanned, goal)):
        _require(judge.against_rewrite(view.scanned, goal))
        return Rewrite(list(dict.fromkeys(batch.resource for batch in left)))
    if view.stage < DONE:
        return Swap(_furthest(view, restarts=False))
    if leaving and (wiring := unwiring(view, settings)) and settings.maker == "kubeadm":
        _require(_against(view, view.current, restarts=True))
        return Restart(wiring)
    _require(judge.behind(facts, goal, DONE) or judge.unfinished(view.scanned, goal))
    return None


def loaded(view: View) -> bool:
    return view.local is not None and view.local.rules == view.current.plan.rules


def unwiring(view: View, settings: Settings) -> Wiring:
    providers = view.current.plan.rules.all_providers if view.current.plan.rules else []
    endpoints = [each.endpoint for each in providers if each.endpoint]
    return unwiring_for(settings, endpoints, encrypts=any(each != IDENTITY for each in providers))


def for_joining(view: View) -> Draft:
    objections = [judge.against_joining(replace(view.facts, plan=draft.setup.plan)) for draft in view.drafts]
    _require(min(objections, key=len))
    return view.drafts[objections.index([])]


def _furthest(view: View, *, restarts: bool) -> Draft:
    goal, request = view.goal, view.request
    if not goal.enabling and not request.plaintext and not request.back_to:
        _require(judge.against_plaintext(view.facts, goal))
    # A node that is at the end already may still have to move its file.
    least = min(view.stage + 1, DONE)
    stage, objections = DONE, list[Finding]()
    for draft in reversed(view.drafts):
        if (reached := goal.stage_of(draft.setup.plan.rules)) >= least:
            stage, objections = reached, _against(view, draft.setup, restarts=restarts)
            if not objections:
                return draft
    if view.no_first_stage and view.stage < judge.READS and len(view.facts.apiservers) > 1:
        raise view.no_first_stage
    # Where other nodes are behind, that is the cause of whatever the judge found between them and this one.
    behind = judge.behind(view.facts, goal, {WRITES: judge.READS, DONE: WRITES}.get(stage, 0))
    raise Blocked(behind + [each for each in objections if not behind or _about_this_node(each)])


def _about_this_node(finding: Finding) -> bool:
    return finding.status == "failed" and finding.question != "agree"


def _against(view: View, setup: Setup, *, restarts: bool) -> list[Finding]:
    plan = replace(setup.plan, mount_problems=()) if restarts else setup.plan

    def ask(facts: Facts) -> list[Finding]:
        return judge.against_file(replace(facts, plan=plan), restarts=restarts)

    # The scan is the slow part, so it is left out while anything else speaks against the step.
    return ask(view.facts) or ask(view.scanned)


def _require(objections: list[Finding]) -> None:
    if objections:
        raise Blocked(objections)
