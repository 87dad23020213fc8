"""The choices of a rotation on several nodes, driven through random orders and faults against a plain model."""

import itertools
import random
from dataclasses import dataclass, field

import pytest
from msgspec.structs import replace

from kmsplugin.tool.actions.engine import Do, Done, Wait
from kmsplugin.tool.actions.reencrypt.steps import Rewrite, RewriteState
from kmsplugin.tool.actions.rotate import exchange_steps as steps
from kmsplugin.tool.actions.rotate.exchange_steps import ExchangeState, version_of
from kmsplugin.tool.actions.rotate.steps import RotationState, Trial, choose
from kmsplugin.tool.checks.facts import Apiserver, DaemonKeys, Facts, ThisNode
from kmsplugin.tool.checks.verdicts.encryption import ALL_ENCRYPTED
from kmsplugin.tool.keys.rotation_files import Membership
from kmsplugin.tool.kube.digest import digest
from tests.unit.tool.test_steps import KEY, OURS, rules_at


@dataclass
class Node:
    name: str
    keys: set = field(default_factory=lambda: {KEY})
    active: str = KEY
    shown: str = KEY
    up: bool = True
    started: float = 10
    membership: Membership | None = None
    public_key: str | None = None


class Model:
    def __init__(self, dice):
        self.dice, self.numbers, self.now = dice, itertools.count(1), 1000
        self.nodes = [Node(f"cp-{number}") for number in (1, 2, 3)]
        self.lease, self.snapshots, self.made = {}, [{}], [KEY]

    def state(self, node, *, due, rewritten):
        def seen(each):
            digests = {OURS.name: digest(each.shown)}
            return Apiserver(
                each.name, "address", (1, 34), each is node, rules_at(4), key_digests=digests, started=each.started
            )

        here = ThisNode("file", rules_at(4), keys=DaemonKeys(node.active, frozenset(node.keys)))
        down = [each.name for each in self.nodes if not each.up]
        facts = Facts(here, [seen(each) for each in self.nodes if each.up], down=down)
        exchange = ExchangeState(
            facts,
            facts.local,
            "cluster",
            self.now,
            frozenset(node.keys),
            node.active,
            list(self.lease.values()),
            node.membership,
            node.public_key,
        )
        rewrite = RewriteState(facts, [], rewritten_under=rewritten, for_rotation=True)
        return RotationState(rewrite, ALL_ENCRYPTED, due, trial=Trial(), several_keyrings=True, exchange=exchange)

    def run(self, node, *, due=False, most_steps=50):
        """Returns the step that it ended with, or None if it was killed."""
        rewritten = None
        for _ in range(most_steps):
            step = choose(self.state(node, due=due, rewritten=rewritten))
            if not isinstance(step, Do):
                return step
            due = due and isinstance(step.action, steps.Leave)
            if step.action == Rewrite():
                rewritten = node.active
            else:
                self.apply(node, step.action)
        return None

    def apply(self, node, action):
        match action:
            case steps.Publish(record, recipients):
                if not node.membership or node.membership.over or node.membership.begun != record.begun:
                    node.membership, node.public_key = Membership(record.old, record.begun), None
                node.public_key = None if record.new else node.public_key or f"public-{next(self.numbers)}"
                copies = {digest(each.public_key): record.new.encode() for each in recipients}
                self.lease[node.name] = replace(record, public_key=node.public_key, copies=copies)
            case steps.MakeKey(version):
                held = set().union(*(each.keys for each in self.nodes))
                assert version not in map(version_of, held), "two keys have one version"
                self.made.append(made := f"local:v{version}:{next(self.numbers):016x}")
                node.keys.add(made)
                node.membership, node.public_key = replace(node.membership, made=made), None
            case steps.ImportKey(kek_id, copy):
                assert copy == kek_id.encode()
                node.keys.add(kek_id)
                node.public_key = None
            case steps.Activate(kek_id):
                assert all(kek_id in each.keys for each in self.nodes), "a node lacks the key"
                assert version_of(kek_id) > version_of(node.active)
                node.active = kek_id
            case steps.Leave() | steps.End():
                self.lease = {} if action == steps.End() else self.lease
                node.membership, node.public_key = node.membership and replace(node.membership, over=True), None

    def poll(self, node):
        node.shown = node.active

    def reboot(self, node):
        node.up, node.public_key, node.started, node.shown = not node.up, None, node.started + 100, node.active

    def play(self, faults):
        for _ in range(60):
            node, self.now = self.dice.choice(self.nodes), self.now + self.dice.choice([1, 1, 1, 50_000])
            match self.dice.choice(["run", "run", "run", "poll", *faults]):
                case "run" if node.up:
                    self.run(
                        node, due="begin" in faults and self.dice.random() < 0.3, most_steps=self.dice.randint(1, 5)
                    )
                case "poll":
                    self.poll(node)
                case "reboot":
                    self.reboot(node)
                case "give up":
                    self.apply(node, steps.End())
                case "restore":
                    self.lease = dict(self.dice.choice(self.snapshots))
                case "replay":
                    self.lease |= list(self.dice.choice(self.snapshots).items())[:1]
            self.snapshots.append(dict(self.lease))

    def finish(self):
        for node in self.nodes:
            node.up = True
        named = set()
        for attempt in range(10):
            # Timers come first. A node that has seen a rotation end joins no record of it, so it needs the advice.
            endings = [self.run(node, due=attempt == 4 and node.name in named) for node in self.nodes]
            named = {name for each in endings if isinstance(each, Wait) for name in each.findings[0].about}
            assert None not in endings, "a run never ends"
            for node in self.nodes:
                self.poll(node)
        assert endings == [Done()] * 3 and len({node.active for node in self.nodes}) == 1, endings
        assert not any(node.public_key for node in self.nodes)


def test_one_rotation_makes_one_key_in_any_order_and_through_reboots():
    for dice in map(random.Random, range(60)):
        model = Model(dice)
        assert isinstance(model.run(dice.choice(model.nodes), due=True), Wait)
        model.play(["reboot"])
        model.finish()
        assert len(model.made) == 2 and model.nodes[0].active == model.made[1] and not model.lease


@pytest.mark.parametrize(
    "faults", [["reboot", "give up"], ["restore", "reboot"], ["replay", "give up", "restore"]], ids=str
)
def test_no_fault_lets_a_node_encrypt_with_a_key_that_another_lacks_or_keeps_the_rotation_from_ending(faults):
    activated = 0
    for dice in map(random.Random, range(40)):
        model = Model(dice)
        model.play(["begin", *["run"] * 12, "poll", *faults])
        activated += model.nodes[0].active != KEY
        model.finish()
    assert activated > 5


def test_a_node_whose_apiserver_has_the_new_key_gets_no_copy_whatever_its_record_says():
    model = Model(random.Random(0))
    one, two, three = model.nodes
    model.run(two, due=True)
    offer = model.lease["cp-2"]
    for node in (three, one, two, three, two):
        model.run(node)
    model.poll(two)
    model.lease["cp-2"] = replace(offer, public_key="of someone who has the old key")
    model.run(one)
    assert digest("of someone who has the old key") not in model.lease["cp-1"].copies
