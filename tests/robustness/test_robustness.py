"""Seeded rounds of random steps, and the five things that must stay true. docs/tested.md describes the method.

A failure prints its seed, and above it every step. KMSPLUGIN_TEST_SEED=N takes the same steps again, although the
processes will not interleave in just the same way.
"""

import collections
import contextlib
import os
import random
import time

import pytest

from kmsplugin.tool.rpc import stored_pb2
from tests.harness import decoder
from tests.harness.kube import Etcd
from tests.harness.vault import Vault
from tests.integration.rollout.conftest import cluster  # noqa: F401
from tests.robustness import advice
from tests.robustness.client import MARK, value_of
from tests.robustness.steps import FAULT, OPERATOR, SLIP
from tests.robustness.world import World

pytestmark = [pytest.mark.robustness, pytest.mark.timeout(7200)]
SEED = int(os.environ.get("KMSPLUGIN_TEST_SEED", 1))
ROUNDS = int(os.environ.get("KMSPLUGIN_TEST_ROUNDS", 5))
STEPS_IN_A_ROUND = 50
_MOST_COMMANDS = 5
_OURS = b"k8s:enc:kms:v2:kmsplugin:"


class Broken(AssertionError):
    """One of the five has turned out false."""


def require(number, condition, detail=""):
    if not condition:
        raise Broken(f"rule {number} is broken: {detail}")


class Run:
    """Every other round is calm: it has an operator's steps, and no slip or fault."""

    def __init__(self, world, seed, offset=0):
        self.world, self.client, self.seed = world, world.client, seed
        self.dice, self.counts = random.Random(seed + offset), collections.Counter()

    def play(self, rounds, length, only=None):
        try:
            for number in range(rounds):
                calm = number % 2 == 0
                kinds = OPERATOR if calm else OPERATOR | SLIP | FAULT
                self.world.note(f"Round {number + 1}, {'calm' if calm else 'with slips and faults'}")
                self._take_steps({name: kinds[name] for name in only or kinds}, length, calm=calm)
                self._judge(calm=calm)
        except AssertionError as error:
            error.add_note(f"Replay it with KMSPLUGIN_TEST_SEED={self.seed}. The steps are printed below.")
            raise
        succeeded = collections.Counter(words[0] for words, code in self.world.exits if code == 0)
        print(f"{dict(self.counts)}; {self.client.requests} requests; commands that exited with 0: {dict(succeeded)}")

    def _take_steps(self, kinds, length, *, calm):
        world, weights = self.world, [weight for _, weight in kinds.values()]
        self.client.failures.clear()
        world.back_up()
        with self.client.running():
            for name in self.dice.choices(list(kinds), weights, k=length):
                node, number, pause = self.dice.choice(world.nodes), self.dice.randrange(60), self.dice.random()
                world.await_commands(6, leaving=_MOST_COMMANDS)
                self.counts["steps"] += 1
                world.note(f"{self.counts['steps']}. {name} on {node.name} ({number})")
                kinds[name][0](world, node, number)
                time.sleep(pause)
                require(2, not (calm and self.client.failures), self.client.failures[:3])
            world.await_commands(120 if calm else 10)
            world.interrupt_commands()
        require(2, not (calm and self.client.failures), self.client.failures[:3])

    def _judge(self, *, calm):
        world = self.world
        world.vault.unseal()
        for node in world.nodes:
            world.bring_back(node)
        world.await_apiservers()
        self._judge_backups()
        # The first restart comes before any advice, which could repair what the steps have broken.
        passed = self._check_passes(tries=1)
        missing = self._restart(passed=passed, calm=calm)
        if calm and not passed and self._check_passes(tries=3):
            missing = self._restart(passed=True, calm=calm)
        self._repair(missing)
        world.back_up()
        self._judge_backups()
        self._open_with_the_recovery_key(world.backups[-1])

    def _restart(self, *, passed, calm):
        self.world.note(f"check {'passes' if passed else 'does not pass'}; restarting everything")
        self.world.restart_everything()
        missing = self._unreadable()
        self.counts["restarts after check passed"] += passed
        require(3, not (passed and missing), missing)
        require(2, not (calm and missing), f"after a restart, {missing}")
        return missing

    def _check_passes(self, tries):
        """Between two tries, the operator follows its advice."""
        for left in reversed(range(tries)):
            # The first run on each node leaves the record that the others need.
            found = [(node, advice.first_finding(node, "check")) for node in self.world.nodes]
            found = [(node, advice.first_finding(node, "check")) for node, finding in found if finding]
            if not (failing := [(node, finding) for node, finding in found if finding]):
                return True
            if left:
                advice.follow(self.world, failing[0][0], *failing[0][1])
            else:
                self.world.note(f"  check on {failing[0][0].name}: {failing[0][1][0][:300]}")
        return False

    def _unreadable(self, patience=25):
        """By node, why it does not give every Secret, those that each node has just written included."""
        deadline, unwritten = time.monotonic() + patience, list(self.world.nodes)
        while True:
            unwritten = [node for node in unwritten if not self.client.write(node)]
            missing = {node: f"{node.name} takes no write" for node in unwritten}
            missing |= {node: why for node in self.world.nodes if (why := self.client.missing_on(node))}
            if not missing or time.monotonic() > deadline:
                return missing
            time.sleep(1)

    def _repair(self, missing):
        for _ in range(10):
            if not missing:
                break
            for node in missing:
                if finding := advice.first_finding(node, "doctor"):
                    self.counts["pieces of advice followed"] += 1
                    advice.follow(self.world, node, *finding)
                self.world.bring_back(node)
            missing = self._unreadable()
        require(1, not missing, list(missing.values()))
        # A keyring that no config needs now is not missed, and is put back so that the next round has no fault.
        for node in self.world.nodes:
            if not node.plugin.keyring.exists():
                backup = advice.newest_keyring(self.world)
                node.run("key", "import", backup, "--keyring", node.plugin.keyring)

    def _judge_backups(self):
        for backup in self.world.backups:
            require(4, not (backup.encrypted and MARK.encode() in backup.path.read_bytes()), backup.path)
        self.counts["snapshots after enable"] = sum(backup.encrypted for backup in self.world.backups)

    def _open_with_the_recovery_key(self, backup):
        etcd = Etcd(self.world.new_file("etcd"), backup.path)
        try:
            stored = etcd.values("/registry/secrets/default/")
        finally:
            etcd.process.kill()
        pem = self.world.recovery_key.read_text()
        for name in backup.acknowledged:
            value = stored.get(key := f"/registry/secrets/default/{name}", b"")
            if value.startswith(_OURS):
                record, value = stored_pb2.EncryptedObject.FromString(value.removeprefix(_OURS)), b""
                with contextlib.suppress(Exception):
                    dek = decoder.recover_dek(pem, record.key_id, record.wrapped_dek, record.annotations)
                    value = decoder.open_object(dek, record.data, key.encode())
            require(5, value_of(name).encode() in value, key)


@pytest.fixture
def new_world(cluster, new_folder):  # noqa: F811
    vault = Vault(new_folder("vault"))
    (folder := new_folder("world")).mkdir()
    yield lambda first: World(cluster, vault, folder, first)
    vault.process.kill()


@pytest.mark.parametrize(("first", "offset"), [("local", 0), ("vault", 1000)])
def test_no_steps_lose_a_secret(new_world, first, offset):
    Run(new_world(first), SEED, offset).play(ROUNDS, STEPS_IN_A_ROUND)


# For each guard: the function that is made to do nothing, the backend, the steps to draw from, and the rule that must
# then be found broken. Few kinds of step keep these runs short.
GUARDS = {
    "a key that other nodes lack": ("actions.key_guards", "refuse_if_others_lack", "local", ["key_rotate", "check"], 2),
    "a key that is in use": ("checks.verdicts.retirement", "uses", "vault", ["key_rotate", "key_retire"], 2),
    "old plaintext": ("actions.scrub.members", "defragment", "local", ["enable", "back_up"], 4),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_it_fails_without_the_guard_against(new_world, guard, folder, monkeypatch):
    module, function, first, only, rule = GUARDS[guard]
    world = new_world(first)
    (folder / "sitecustomize.py").write_text(
        f"import kmsplugin.tool.{module} as module\nmodule.{function} = lambda *_, **__: []\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder))
    with pytest.raises(Broken, match=f"rule {rule} "):
        Run(world, SEED).play(1, 12, only)
