"""The pure judge, against a plain model of who can read what."""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import pytest

from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.core.report import BackendReport, CacheReport, KeyReport, Report
from kmsplugin.tool.checks import verdicts
from kmsplugin.tool.checks.facts import Apiserver, DaemonKeys, Facts, Storage, ThisNode
from kmsplugin.tool.checks.identify import is_about, record_of, recorded_keys, recorded_rules
from kmsplugin.tool.checks.verdicts import next_event, retirement
from kmsplugin.tool.encryption.rules import Rules
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.etcd.opening import Protection
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.etcd.values import IDENTITY, Provider
from kmsplugin.tool.finding import all_proven
from kmsplugin.tool.kube import records
from kmsplugin.tool.kube.apiservers import Observation
from kmsplugin.tool.kube.digest import digest
from kmsplugin.tool.kube.leases import Lease, LeaseWatch

OURS, RENAMED = Provider("kms:v2:kmsplugin"), Provider("kms:v2:renamed")
PROVIDERS = [IDENTITY, OURS, RENAMED, Provider("aescbc:v1:key1", "one"), Provider("aescbc:v1:key1", "another")]
RESOURCES = ["secrets", "configmaps", "tokens.example.com"]
NAMES = ["secrets", "configmaps", "*.", "*.*"]


def version(key):
    return int(key.split(":")[-2][1:])


def readers(file, resource):
    names = [resource, *(["*."] if "." not in resource else []), "*.*"]
    return next((file[name] for name in names if name in file), (IDENTITY,))


@dataclass
class Node:
    """A daemon with some backends, and an apiserver that has loaded a file and follows the daemon's key late."""

    name: str
    old: bool
    file: dict
    backends: tuple
    keyring: set
    active: str
    adopted: str = ""
    run: int = 0


@dataclass
class Model:
    random: random.Random
    guarded: bool = True
    nodes: list = field(default_factory=list)
    vault: list = field(default_factory=lambda: [f"vault:k:v1:{0:016x}"])
    objects: dict = field(default_factory=dict)
    records: dict = field(default_factory=dict)
    now: float = 0
    allowed: Counter = field(default_factory=Counter)

    def populate(self):
        file, backends = self.some_file({}), self.random.choice([("local",), ("vault",), ("local", "vault")])
        first = f"local:v1:{0:016x}"
        for number in range(self.random.randint(1, 3)):
            self.nodes.append(
                Node(f"cp-{number}", self.random.random() < 0.4, file, backends, {first}, first, run=10 + 10 * number)
            )
            self.poll(self.nodes[-1])
        return self

    # The truth.

    def keys(self, node, backends=None):
        return {key for name in backends or node.backends for key in (self.vault if name == "vault" else node.keyring)}

    def writing_key(self, node, backends=None):
        return self.vault[-1] if (backends or node.backends)[0] == "vault" else node.active

    def stranded(self):
        return [
            (node.name, resource, provider, key)
            for node in self.nodes
            for (resource, _), (provider, key) in self.objects.items()
            if provider not in readers(node.file, resource) or (key and key not in self.keys(node))
        ]

    # What a survey on one node would find.

    def daemon(self, node, backends=None):
        reports = tuple(
            BackendReport(
                name,
                at == 0,
                "ok",
                keys=tuple(KeyReport(key, version(key)) for key in self.keys(node, [name])),
                shared=name == "vault",
            )
            for at, name in enumerate(backends or node.backends)
        )
        return DaemonKeys.of(
            Report("ok", "ok", self.writing_key(node, backends), False, reports, CacheReport(0, 0, 0, 0))
        )

    def observation(self, node):
        digests = {each.name: digest(node.adopted) for group in node.file.values() for each in group if each.ours}
        return Observation(
            "", (1, 34), self.now, node.run, node.name, None, 0, True, frozenset(), digests, {}, "", True, frozenset()
        )

    def survey(self, here, file=None, backends=None):
        this, servers = (
            ThisNode("file", Rules(here.file if file is None else file), keys=self.daemon(here, backends)),
            [],
        )
        for node in self.nodes:
            observation, record = self.observation(node), self.records.get(node.name)
            record = record if record and is_about(record, observation) else None
            shown = node is here or (not node.old and node.file in (here.file, file))
            loaded = Rules(node.file) if shown else record and recorded_rules(record)
            keys = self.daemon(here) if node is here else record and recorded_keys(record, observation)
            seen = Apiserver(
                node.name, "address", (1, 34), node is here, loaded, key_digests=observation.key_digests, keys=keys
            )
            servers.append(seen if node is here or self.random.random() < 0.95 else Apiserver(node.name))
        groups = []
        for (resource, name), (provider, key) in self.objects.items():
            offered = this.rules.readers(Resource.parse(resource))
            opens = key in self.keys(here, backends) if key else provider == IDENTITY or provider in offered
            outcome = "opens" if opens else "no key"
            groups.append(
                ObjectGroup(Resource.parse(resource), Protection(provider.name, outcome, "", key), 1, [str(name)])
            )
        return Facts(this, servers, storage=Storage(named_by_node=True), groups=groups)

    def record(self, node, keys):
        record = record_of(node.name, self.observation(node), Rules(node.file), keys)
        (self.records[node.name],) = records.decode(records.encode(record)).nodes

    def permits(self, step, ok):
        self.allowed[step, bool(ok)] += 1
        return ok or not self.guarded

    def may_change(self, step, node, file=None, backends=None):
        facts = self.survey(node, file, backends)
        ok, keys = all_proven(verdicts.check_change(facts)), self.daemon(node)
        self.record(node, keys.on_the_way_to(facts.here.keys) if ok else keys)
        return self.permits(step, ok)

    # What happens by itself.

    def poll(self, node):
        node.adopted = self.writing_key(node)

    def write(self, node, slot=None):
        slot = slot or (self.random.choice(RESOURCES), self.random.randrange(3))
        provider = readers(node.file, slot[0])[0]
        self.objects[slot] = provider, node.adopted if provider.ours else ""

    def pause(self, _):
        self.now += self.random.choice([100, 1000])
        for node in self.nodes:
            self.poll(node)

    # What operators do.

    def some_file(self, file):
        if self.nodes and self.random.random() < 0.4:
            return self.random.choice(self.nodes).file
        name = self.random.choice(NAMES)
        providers = list(file.get(name, ()) or self.random.choice([[IDENTITY], [OURS], [OURS, IDENTITY]]))
        provider = self.random.choice(PROVIDERS)
        providers = [each for each in providers if each != provider]
        providers = self.random.choice([[*providers, provider], [provider, *providers], providers])
        return {key: tuple(value) for key, value in (file | {name: providers}).items() if value}

    def check(self, node):
        ok = all_proven(verdicts.check(self.survey(node)))
        self.record(node, self.daemon(node))
        self.allowed["check", ok] += 1
        if ok:
            encrypted = [
                r for r in RESOURCES if r == "secrets" or any(set(readers(n.file, r)) != {IDENTITY} for n in self.nodes)
            ]
            for each in self.nodes:
                assert all(readers(each.file, r)[0].ours and each.adopted == self.writing_key(node) for r in encrypted)
            assert all(key == self.writing_key(node) for (r, _), (_, key) in self.objects.items() if r in encrypted)

    def check_everywhere(self, _):
        for node in self.nodes:
            self.check(node)

    def change_file(self, node):
        if self.may_change("file", node, file=(file := self.some_file(node.file))):
            node.file, node.run = file, node.run + 100
            self.poll(node)

    def change_config(self, node):
        backends = self.random.choice([("local",), ("vault",), ("local", "vault"), ("vault", "local")])
        if self.may_change("config", node, backends=backends):
            node.backends = backends

    def reencrypt(self, node):
        for slot in list(self.objects):
            self.write(node, slot)

    def rotate(self, node):
        if node.backends[0] == "vault":
            self.vault.append(f"vault:k:v{version(self.vault[-1]) + 1}:{0:016x}")
        else:
            node.keyring.add(f"local:v{max(map(version, node.keyring)) + 1}:{self.random.getrandbits(64):016x}")

    def copy_keys(self, node):
        for other in self.random.sample(self.nodes, self.random.randint(1, len(self.nodes))):
            other.keyring |= node.keyring

    def activate(self, node):
        newest = max(node.keyring, key=lambda key: (version(key), key))
        if node.backends[0] == "local" and version(newest) > version(node.active):
            # The docs ask for more, that all of `check` passes.
            findings = [each for each in verdicts.check(self.survey(node)) if each.topic != "encrypted"]
            self.record(node, self.daemon(node))
            if self.permits("activate", all_proven(findings)):
                node.active = newest

    def retire(self, node):
        backend = self.random.choice(node.backends)
        old = (
            self.vault[:-1]
            if backend == "vault"
            else sorted(k for k in node.keyring if version(k) < version(node.active))
        )
        if not old:
            return
        facts, key = self.survey(node), old[0]
        uses = retirement.uses(facts, lambda protection: Kek(key, 1) if protection.key_id == key else None)
        if self.permits(
            "retire",
            not [
                *retirement.writers(facts, {key}, 0),
                *uses,
                *retirement.storage(facts),
                *next_event.of_down_nodes(facts),
            ],
        ):
            (self.vault if backend == "vault" else node.keyring).remove(key)
            self.record(node, self.daemon(node))

    def play(self, steps):
        weights = {"write": 4, "change_file": 4, "change_config": 3, "check_everywhere": 3, "reencrypt": 2, "retire": 2}
        weights |= dict.fromkeys(("poll", "pause", "check", "rotate", "copy_keys", "activate"), 1)
        history = []
        for step in self.random.choices(list(weights), list(weights.values()), k=steps):
            node = self.random.choice(self.nodes)
            history.append((step, node.name))
            getattr(self, step)(node)
            if stranded := self.stranded():
                return stranded, history
        return None


@pytest.mark.parametrize("seeds", [range(200), range(200, 400)], ids=str)
def test_no_step_that_the_judge_allows_strands_an_object(seeds):
    allowed = Counter()
    for seed in seeds:
        model = Model(random.Random(seed), allowed=allowed).populate()
        assert model.play(80) is None, (seed, model)
    # A judge that refused everything would pass too.
    steps = ("check", "file", "config", "activate", "retire")
    assert all(allowed[step, verdict] > 20 for step in steps for verdict in (True, False)), allowed


def test_without_the_judge_the_same_steps_do_strand_objects():
    assert sum(Model(random.Random(seed), guarded=False).populate().play(80) is not None for seed in range(40)) > 30


def test_an_apiserver_that_cannot_be_seen_holds_a_key_back_for_five_minutes():
    old, new = f"local:v1:{0:016x}", f"local:v2:{0:016x}"
    facts = Facts(ThisNode(keys=DaemonKeys(new, frozenset({old, new}))), [Apiserver("cp-2")])
    assert "cp-2 cannot be seen" in str(*retirement.writers(facts, {old}, 299))
    assert not list(retirement.writers(facts, {old}, 300)) and retirement.unseen_apiservers(facts) == ["cp-2"]

    seen = Apiserver("cp-2", "address", (1, 29), key_digests={OURS.name: digest(new)})
    assert not list(retirement.writers(replace(facts, apiservers=[seen]), {old}, 0))
    for server in (
        replace(seen, key_digests={OURS.name: digest(new), RENAMED.name: digest(f"{old}+h")}),
        replace(seen, key_digests={OURS.name: digest(f"{old}+r01234567")}),
        replace(seen, kms_problem="its Encrypt failed"),
    ):
        assert list(retirement.writers(replace(facts, apiservers=[server]), {old}, 3600))


def test_an_apiserver_whose_clock_is_behind_is_not_taken_for_dead():
    now = [0.0]

    def read():
        renewals = {"behind": now[0] // 10 * 10, "dead": 0}
        return [Lease(name, name, 1, "", datetime.fromtimestamp(at, UTC), 600) for name, at in renewals.items()]

    watch = LeaseWatch(lambda: now[0], lambda seconds: now.append(now.pop() + seconds))
    assert watch.live(read, wait_for_leases=False) == []
    assert [lease.host for lease in watch.live(read, wait_for_leases=True)] == ["behind"] and now[0] < 15
