"""Which step `migrate` takes next, and the verdicts that it asks."""

from dataclasses import replace

import pytest

from kmsplugin.tool.actions.engine import Scan
from kmsplugin.tool.actions.migrate.steps import MigrationState, choose
from kmsplugin.tool.checks.facts import DaemonKeys, Facts, Storage, ThisNode
from kmsplugin.tool.checks.verdicts import migration
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.etcd.opening import Protection
from kmsplugin.tool.etcd.resources import SECRETS
from kmsplugin.tool.etcd.values import IDENTITY
from kmsplugin.tool.finding import Finding
from tests.unit.tool.test_steps import KEY, OURS, apiserver, described, rules_at

NEW = f"vault:k:v1:{1:016x}"
BOTH = frozenset({KEY, NEW})
KEYS = {
    0: DaemonKeys(KEY, frozenset({KEY})),
    1: DaemonKeys(KEY, BOTH, migrating=True),
    2: DaemonKeys(NEW, BOTH, migrating=True),
    4: DaemonKeys(NEW, frozenset({NEW})),
}
FAULT = Finding("failed", "seen", "a fault")


def stored_under(*key_ids):
    return [ObjectGroup(SECRETS, Protection(OURS.name, "opens", key_id=each), 1, ["default/one"]) for each in key_ids]


def facts_at(*stages, stored=KEY, providers=4, **more):
    servers = [apiserver(number, providers, KEYS[stage]) for number, stage in enumerate(stages, 1)]
    here = ThisNode("file", rules_at(providers), keys=KEYS[stages[0]])
    return Facts(here, servers, storage=Storage(named_by_node=True), groups=stored_under(stored), host="cp-1", **more)


def state(*stages, stored=KEY, providers=4, down=(), **more):
    facts, stage = facts_at(*stages, stored=stored, providers=providers, down=down), stages[0]
    fields = {"decrypts": stage >= 1, "encrypts": stage >= 2, "finished": stage == 4, "scanned": facts}
    return MigrationState(facts, NEW, **{"later_keys": DaemonKeys(holds=BOTH)} | fields | more)


@pytest.mark.parametrize(
    ("stages", "options", "expected"),
    [
        ((0, 0), {"reloaded": False}, "RELOAD"),
        ((0, 0), {"reloaded": False, "edited": FAULT}, "refuse: a fault"),
        ((0, 0), {"against_goal": [FAULT]}, "refuse: a fault"),
        ((0, 0), {"unsaved_recovery_key": FAULT}, "refuse: a fault"),
        ((0, 0), {"unsaved_recovery_key": FAULT, "keys_offered": True}, "DECRYPT"),
        ((0, 0), {"providers": 1}, "refuse: file stores secrets with aescbc"),
        ((0, 0), {"later_keys": KEYS[4]}, "refuse: the new config replaces a backend by one that lacks"),
        ((0,), {"daemon_runs": False}, "refuse: the daemon is not running"),
        ((0,), {"daemon_runs": False, "keyring_gone": True}, "ENCRYPT"),
        ((0, 0), {}, "DECRYPT"),
        ((2, 2), {"keys_to_lend": True}, "DECRYPT"),
        ((1, 0), {}, "wait: apiserver cp-2 does not read with"),
        ((1, 1), {"down": ["cp-3"]}, "wait: the apiserver of cp-3 is down"),
        ((1, 1), {}, "ENCRYPT"),
        ((2, 1), {}, "wait: apiserver cp-2 does not use the active key yet"),
        ((2, 2), {}, "RewriteObjects"),
        ((2, 1), {"stored": NEW}, "wait: apiserver cp-2 does not use the active key yet"),
        ((2, 2), {"stored": NEW, "down": ["cp-3"]}, "wait: the apiserver of cp-3 is down"),
        ((2, 2), {"stored": NEW}, "FINISH"),
        ((4, 2), {"stored": NEW}, "wait: cp-2 has not reached stage 4"),
        ((4, 4), {"stored": NEW, "scanned": None}, "scan"),
        ((4, 4), {"stored": NEW}, "done"),
    ],
)
def test_a_node_takes_the_next_stage_only_when_it_is_safe(stages, options, expected):
    assert described(choose(state(*stages, **options))).startswith(expected)


def test_it_waits_for_its_own_apiserver_before_it_rewrites():
    now = state(2, 2)
    lagging = replace(now.facts, apiservers=[apiserver(1, 4, KEYS[1]), now.facts.apiservers[1]])
    assert described(choose(replace(now, facts=lagging))) == "AWAIT_APISERVER"


def test_only_the_proof_at_the_end_needs_a_scan():
    assert all(choose(state(stage, stage, scanned=None)) != Scan() for stage in (0, 1, 2))


def test_plaintext_that_kmsplugin_should_encrypt_is_stale():
    plain = ObjectGroup(SECRETS, Protection(IDENTITY.name, "opens"), 1, ["default/plain"])
    facts = replace(facts_at(4), groups=[plain, *stored_under(KEY, NEW)])
    assert migration.stale(facts, NEW) == [plain, *stored_under(KEY)]


def test_a_key_that_only_another_node_writes_with_is_not_dropped():
    (finding,) = migration.against_replacing(facts_at(2, 1, stored=NEW), KEYS[4])
    assert f"lacks {KEY}, although a node encrypts with it" in finding.message


def test_the_recovery_key_is_not_dropped_unnoticed():
    facts = facts_at(0, stored=f"{KEY}+r0123abcd")
    assert 'recovery_public_key = "PUBLIC"' in migration.against_losing_recovery(facts, NEW, "PUBLIC")[0].fix
    assert not migration.against_losing_recovery(facts, f"{NEW}+r0123abcd", "PUBLIC")


def test_a_broken_node_does_not_wait_for_others_that_are_broken_too():
    facts = facts_at(1, 0, down=["cp-3"])
    broken = replace(facts, here=replace(facts.here, keys=DaemonKeys(problem="no such key")))
    assert len(migration.against_writing(broken, NEW, [])) == 1
    assert not migration.against_writing(broken, NEW, ["cp-2"])
