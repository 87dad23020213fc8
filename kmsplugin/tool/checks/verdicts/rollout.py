"""How far has each apiserver come in `enable` or `disable`, and may this node take the next step?"""

from dataclasses import dataclass

from kmsplugin.tool.checks.facts import Facts
from kmsplugin.tool.checks.verdicts import agreement, check, encryption, next_event, node, objects, unseen, visibility
from kmsplugin.tool.checks.verdicts.agreement import resources_in
from kmsplugin.tool.encryption.rules import Rules
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.etcd.values import IDENTITY
from kmsplugin.tool.finding import Finding, failures

UNTOUCHED, READS, WRITES, DONE = 0, 1, 2, 4  # Stage 3 rewrites objects, and changes no file.


@dataclass(frozen=True)
class Goal:
    """Where every apiserver is to end up."""

    rules: Rules
    enabling: bool

    @property
    def command(self) -> str:
        return "kmsplugin enable" if self.enabling else "kmsplugin disable"

    def stage_of(self, rules: Rules | None) -> int:
        if rules is None:
            return UNTOUCHED
        stage = DONE
        for resource in resources_in(self.rules, rules):
            target, readers = self.rules.writer(resource), rules.readers(resource)
            if not (target.ours if self.enabling else any(each.ours for each in readers)):
                continue
            if target.name not in [each.name for each in readers]:
                return UNTOUCHED
            if readers[0].name != target.name:
                stage = READS
            elif not self.enabling or any(each.name != target.name for each in readers):
                stage = min(stage, WRITES)
        return stage


def behind(facts: Facts, goal: Goal, stage: int) -> list[Finding]:
    """The other apiservers that are not known to have reached a stage."""
    if facts.api_problem:
        return list(visibility.of_apiservers(facts))
    late = [each for each in facts.apiservers if not each.local and goal.stage_of(each.rules) < stage]
    names = ", ".join(each.name for each in late)
    message = f"apiserver {names} has not reached stage {stage}"
    return [Finding("unproven", "agree", message, f"run `{goal.command}` on {names}")] if late else []


def against_file(facts: Facts, *, restarts: bool) -> list[Finding]:
    """What speaks against this node's apiserver taking its proposed file now."""
    here, local = facts.here.rules, facts.local
    others = [each for each in facts.apiservers if not each.local]
    found = [
        *visibility.of_storage(facts),
        *node.problems(facts.here),
        *_unreadable(facts),
        *next_event.of_restart(facts),
    ]
    between = [*visibility.of_apiservers(facts), *agreement.after_change(facts)]
    if agreement.only_decrypts_more(facts):
        # That can hurt no other apiserver, so it need not be known what they run.
        found += failures(between)
    else:
        found += between + ([] if any(each.rules == here for each in others) else list(next_event.of_down_nodes(facts)))
    for server in others if restarts and local else ():
        if not server.ready:
            message = f"apiserver {server.name} is not ready, and this step restarts another"
            found.append(Finding("unproven", "seen", message, "bring it back first"))
    return list(dict.fromkeys(found))


def against_joining(facts: Facts) -> list[Finding]:
    """For a node that is no member yet, and so cannot read etcd. Its file must be one that the cluster runs."""
    found = [*node.problems(facts.here), *visibility.of_apiservers(facts), *agreement.after_change(facts)]
    if not found and all(each.rules != facts.here.rules for each in facts.apiservers):
        message = "the apiservers have providers whose keys only their own file holds"
        found.append(Finding("failed", "agree", message, "finish `kmsplugin enable` on them first"))
    return list(dict.fromkeys(found))


def against_plaintext(facts: Facts, goal: Goal) -> list[Finding]:
    """A node that lacks the earlier file must not take the cluster through plaintext while the others go back to it."""
    own = facts.here.rules or goal.rules
    leaving = [each for each in resources_in(own) if own.writer(each).ours and goal.rules.writer(each) == IDENTITY]
    for server in facts.apiservers:
        theirs = (provider for each in leaving for provider in (server.rules or own).readers(each))
        if not server.local and (kept := next((each for each in theirs if each != IDENTITY and not each.ours), None)):
            message = (
                f"apiserver {server.name} would go back to {kept.name}, and this node has no file with that provider"
            )
            return [
                Finding(
                    "failed",
                    "agree",
                    message,
                    "copy that node's encryption.yaml.before-kmsplugin here and name it with --to, or pass --plaintext",
                )
            ]
    return []


def left_to_rewrite(facts: Facts, goal: Goal) -> list[ObjectGroup]:
    if not goal.enabling:
        return [group for group in facts.groups if group.protection.ours]
    chosen = encryption.ALL_ENCRYPTED
    return [each for each in facts.groups if chosen.covers(facts, each.resource) and encryption.staleness(facts, each)]


def against_rewrite(facts: Facts, goal: Goal) -> list[Finding]:
    written = encryption.written(facts, encryption.ALL_ENCRYPTED) if goal.enabling else ()
    return list(dict.fromkeys([*unsound(facts), *written]))


def unfinished(facts: Facts, goal: Goal) -> list[Finding]:
    """For a node that has taken its last step. The objects must have been scanned."""
    if goal.enabling:
        return [each for each in check(facts) if each.status != "proven"]
    return [*unsound(facts), *facts.upgrade, *next_event.of_down_nodes(facts)]


def unsound(facts: Facts) -> list[Finding]:
    return [
        *unseen(facts),
        *_unreadable(facts),
        *next_event.of_restart(facts),
        *objects.open_elsewhere(facts),
        *agreement.today(facts),
    ]


def _unreadable(facts: Facts) -> list[Finding]:
    """Objects under a KMS v1 plugin cannot be tried. They stay as readable as they are while the file has it."""
    return failures(objects.open_here(facts))
