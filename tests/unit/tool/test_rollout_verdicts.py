"""The gate of `enable` and `disable`, which asks less than `check` where a file only reads more."""

import random
from collections import Counter
from dataclasses import replace

from kmsplugin.tool.checks.facts import Apiserver, Facts, ThisNode
from kmsplugin.tool.checks.verdicts import rollout
from kmsplugin.tool.encryption.rules import Rules
from tests.unit.tool.test_verdicts import OURS, Model


class Rollouts(Model):
    def change_file(self, node):
        file = self.some_file(node.file)
        objections = rollout.against_file(self.survey(node, file), restarts=False)
        self.record(node, self.daemon(node))
        if self.permits("file", not objections):
            node.file, node.run = file, node.run + 100
            self.poll(node)


def test_no_file_that_it_allows_strands_an_object():
    allowed = Counter()
    for seed in range(200):
        model = Rollouts(random.Random(seed), allowed=allowed).populate()
        assert model.play(80) is None, (seed, model)
    assert allowed["file", True] > 200 < allowed["file", False]


def test_an_api_that_cannot_be_asked_is_the_cause_and_not_the_other_nodes():
    goal, facts = rollout.Goal(Rules({"secrets": (OURS,)}), True), Facts(ThisNode(), [Apiserver("cp-1")])
    assert "run `kmsplugin enable` on cp-1" in rollout.behind(facts, goal, 1)[0].fix
    (finding,) = rollout.behind(replace(facts, api_problem="it is forbidden"), goal, 1)
    assert "it is forbidden" in finding.message
