"""What came of a rewrite, verified in etcd where that can be read."""

from dataclasses import dataclass

from kmsplugin.tool.actions.reencrypt.steps import RewriteState
from kmsplugin.tool.actions.rewrite import Failure, Rewritten, Tally
from kmsplugin.tool.actions.verify import Verification, verify_as_seen
from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.node_setup import NodeSetup
from kmsplugin.tool.checks.survey import Survey
from kmsplugin.tool.checks.verdicts import encryption
from kmsplugin.tool.checks.verdicts.encryption import ChosenResources
from kmsplugin.tool.finding import Finding, failures


@dataclass(frozen=True)
class Result:
    """What `reencrypt` and `rotate-keys` print."""

    ok: bool
    key_id: str | None
    dry_run: bool
    resources: list[Tally]
    failures: list[Failure]
    verification: Verification | None
    findings: list[Finding]  # With no verification, what is known against the objects being under the active key.
    left_out: list[str]  # What is encrypted too, and was not chosen.
    rotated: bool = False  # Whether this run added a key.
    stage: int | None = None  # Only for a rotation that waits for other nodes. The findings then name those.


def conclude(
    survey: Survey,
    setup: NodeSetup,
    state: RewriteState,
    chosen: ChosenResources,
    rewritten: Rewritten,
    *,
    dry_run: bool,
    names_from_etcd: bool,
) -> Result:
    facts = state.facts
    key_id, rules = facts.here.keys.writes or None, facts.here.rules
    # Where this node's file has another provider write, the job is to move objects to that, as in going back.
    leaving = rules is not None and any(not rules.writer(resource).ours for resource in state.resources)
    verification, findings = None, []
    if key_id and survey.stores and not dry_run and (names_from_etcd or not leaving):
        # The apiserver has vouched for the resources' names, so one with no objects is no typo.
        verification = verify_as_seen(survey, setup, facts, chosen, allow_empty=True)
        sound = verification.ok
    else:
        findings = failures(encryption.written(facts, chosen)) if key_id else []
        sound = leaving or dry_run or not findings
    return Result(
        ok=sound and not rewritten.failures,
        key_id=key_id,
        dry_run=dry_run,
        resources=rewritten.resources,
        failures=rewritten.failures,
        verification=verification,
        findings=findings,
        left_out=_left_out(facts, chosen),
    )


def _left_out(facts: Facts, chosen: ChosenResources) -> list[str]:
    rules = facts.here.rules
    left = ["objects in other namespaces"] if chosen.named.namespaces else []
    if rules is None:
        return [*left, "any other resource that is encrypted"]
    if chosen.encrypted:
        return left
    ours = (name for name in rules.resources if rules.writer(name).ours)
    return left + [str(name) for name in ours if not any(each.covers(name) for each in chosen.named.resources)]
