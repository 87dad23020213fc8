"""The model of test_verdicts.py, with the slips and events that come between one check and the next.

The property: after any pass, and any one restart, upgrade or return of a node, every apiserver reads every object.
"""

import copy
import itertools
import os
import random
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import pytest

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.core.report import BackendReport, KeyReport, RestartReport
from kmsplugin.tool.checks import verdicts
from kmsplugin.tool.checks.identify import down_nodes
from kmsplugin.tool.checks.verdicts import agreement, next_event
from kmsplugin.tool.finding import Finding, all_proven
from kmsplugin.tool.kube.leases import Lease
from kmsplugin.tool.node.flags import difference
from kmsplugin.tool.node.settings import ApiserverSettings, Mount
from tests.unit.tool.test_verdicts import OURS, RESOURCES, Model, version

BACKENDS = [("local",), ("vault",), ("local", "vault"), ("vault", "local")]
SOCKET = SocketAddress("/run/kmsplugin/kms.sock")
MOUNTS = tuple(Mount(Path(each), Path(each)) for each in ("/etc/enc", "/run/kmsplugin"))
MANIFEST = ApiserverSettings("manifest", {"encryption-provider-config": "/etc/enc/file"}, MOUNTS)
# What kubeadm-config may have instead. With each, the next apiserver reads nothing that is encrypted.
BAD_MANIFESTS = [
    replace(MANIFEST, flags={}),
    replace(MANIFEST, mounts=MOUNTS[:1]),
    replace(MANIFEST, flags={"encryption-provider-config": "/etc/enc/old"}),
]


class Events(Model):
    """`disk` has what was edited on a node and not loaded: its "config", its "file", or an expired "login"."""

    def populate(self):
        self.disk, self.down, self.keyrings, self.next_manifest = defaultdict(dict), set(), defaultdict(list), MANIFEST
        super().populate()
        for node in self.nodes:
            node.file = {"secrets": (OURS,)}
        return self

    def survey(self, here, file=None, backends=None):
        disk = self.disk[here.name]
        facts = super().survey(here, disk.get("file") if file is None else file, backends)
        config = disk.get("config", here.backends)
        tried = tuple(
            BackendReport(name, at == 0, "failed", "denied")
            if name == "vault" and "login" in disk
            else BackendReport(name, at == 0, "ok", keys=tuple(KeyReport(key, 1) for key in self.keys(here, [name])))
            for at, name in enumerate(config)
        )
        restart = RestartReport(
            "config", "", ("backend",) * (config != here.backends), self.writing_key(here, config), tried
        )
        problem = difference(MANIFEST, self.next_manifest, SOCKET)
        return replace(
            facts,
            apiservers=[server for server in facts.apiservers if server.name not in self.down],
            down=sorted(self.down),
            restart=None if backends else restart,
            upgrade=[Finding("failed", "seen", problem)] if problem else [],
        )

    # Slips, which no command guards.

    def edit_config(self, node):
        self.disk[node.name]["config"] = self.random.choice(BACKENDS)

    def edit_file(self, node):
        self.disk[node.name]["file"] = self.some_file(node.file)

    def expire_login(self, node):
        self.disk[node.name]["login"] = True

    def forget_flag(self, _):
        self.next_manifest = self.random.choice(BAD_MANIFESTS)

    def go_down(self, node):
        if len(self.down) + 1 < len(self.nodes):
            self.down.add(node.name)

    def tidy(self, _):
        self.disk.clear()
        self.next_manifest = MANIFEST
        for node in self.nodes:
            if node.name in self.down:
                node.run += 100
                self.poll(node)
        self.down.clear()

    def restore_keyring(self, node):
        """It may take a key away at once, so the operator undoes it unless the cluster can still agree."""
        now = set(node.keyring), node.active, node.adopted
        self.keyrings[node.name].append(copy.deepcopy(now))
        node.keyring, node.active, _ = copy.deepcopy(self.random.choice(self.keyrings[node.name]))
        self.poll(node)
        findings = verdicts.check(self.survey(node))
        for key in node.keyring if node.backends[0] == "local" else ():
            about = [each for each in findings if each.topic == "encrypted" and each.message.endswith(key)]
            if about and version(key) > version(node.active) and "under" in about[0].message:
                self.allowed["advice"] += 1
                assert f"key activate {version(key)}" in about[0].fix
        if not all_proven(each for each in findings if each.topic != "encrypted"):
            node.keyring, node.active, node.adopted = now
        self.record(node, self.daemon(node))

    # Commands.

    def rotate_at_once(self, node):
        """`key rotate` and the timer, with a local keyring."""
        if node.backends[0] == "local" and self.permits("rotate", self.survey(node).nodes <= 1):
            self.rotate(node)
            node.active = max(node.keyring, key=version)

    def activate(self, node):
        newest, facts = max(node.keyring, key=lambda key: (version(key), key)), self.survey(node)
        if node.backends[0] == "local" and version(newest) > version(node.active):
            self.record(node, self.daemon(node))
            if self.permits("activate", not [*agreement.lacking(facts, newest), *next_event.of_down_nodes(facts)]):
                node.active = newest

    def check(self, node):
        if node.name in self.down:
            return
        passed = all_proven(verdicts.check(self.survey(node)))
        self.record(node, self.daemon(node))
        self.allowed["check", passed] += 1
        if passed or not self.guarded:
            for event in (self.restart_daemon, self.restart_apiserver, self.upgrade):
                self.assert_survives(event, node)

    # The next event. A node that is down counts in `stranded` all along, so its return needs no step here.

    def restart_daemon(self, node):
        node.backends = self.disk[node.name].get("config", node.backends)
        if "login" in self.disk[node.name]:
            assert node.backends[0] != "vault", "it cannot encrypt"
            node.backends = ("local",)
        self.poll(node)

    def restart_apiserver(self, node):
        node.file = self.disk[node.name].get("file", node.file)

    def upgrade(self, node):
        node.file = node.file if self.next_manifest == MANIFEST else {}

    def assert_survives(self, event, node):
        before, objects = dict(vars(node)), dict(self.objects)
        event(node)
        for writer, resource in itertools.product(self.nodes, RESOURCES):
            self.write(writer, (resource, writer.name))
        assert not self.stranded(), event.__name__
        vars(node).update(before)
        self.objects = objects

    def play(self, steps):
        weights = {
            "check_everywhere": 6,
            "tidy": 5,
            "write": 3,
            "reencrypt": 3,
            "pause": 2,
            "copy_keys": 2,
            "retire": 2,
        }
        weights |= dict.fromkeys(
            ("change_file", "change_config", "rotate", "rotate_at_once", "activate", "restore_keyring"), 2
        )
        weights |= dict.fromkeys(("edit_config", "edit_file", "expire_login", "forget_flag", "go_down"), 1)
        history = []
        for step in self.random.choices(list(weights), list(weights.values()), k=steps):
            node = self.random.choice([each for each in self.nodes if each.name not in self.down])
            history.append((step, node.name))
            getattr(self, step)(node)
            assert not self.stranded(), history


@pytest.mark.parametrize("first", [0, 1000])
def test_a_pass_survives_the_next_event(first):
    allowed = Counter()
    for seed in range(first, first + 150 * int(os.environ.get("KMSPLUGIN_TEST_SCALE", 1))):
        Events(random.Random(seed), allowed=allowed).populate().play(80)
    steps = ("check", "config", "rotate", "activate", "retire")
    assert all(allowed[step, verdict] > 10 for step in steps for verdict in (True, False)), allowed


@pytest.mark.parametrize("blind_to", [{"restart": None}, {"upgrade": ()}, {"down": ()}], ids=str)
def test_the_model_finds_a_loss_if_the_rules_cannot_see_one_kind_of_event(blind_to):
    class Blind(Events):
        def survey(self, *arguments):
            return replace(super().survey(*arguments), **blind_to)

    with pytest.raises(AssertionError):
        for seed in range(150):
            Blind(random.Random(seed)).populate().play(80)


def test_a_node_is_down_if_it_has_a_lease_or_a_node_and_no_live_apiserver():
    one, two = (Lease(host, host, 1) for host in ("cp-1.example.com", "cp-2.example.com"))
    assert down_nodes([one], [one, two], [], "cp-1") == ["cp-2.example.com"]
    assert down_nodes([one], [one], ["cp-1", "cp-2"], "cp-1") == ["cp-2"]
    # A new apiserver that has no Node yet does not hide one that is gone.
    assert down_nodes([one, two], [one, two], ["cp-1", "cp-3"], "cp-1") == ["cp-3"]
    assert down_nodes([one, two], [one, two], ["i-0a", "i-0b"], "cp-1") == []
    assert down_nodes([one], [one], ["i-0a", "i-0b"], "cp-1") == ["i-0a", "i-0b"]
