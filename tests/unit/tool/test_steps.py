"""Which step `enable` and `disable` take next, for each state that the nodes can be in."""

from dataclasses import replace

import pytest

from kmsplugin.tool.actions.engine import Do, Done, Refuse, Scan, Wait
from kmsplugin.tool.actions.providers.steps import ProviderState, ReplaceFile, StageFile, choose
from kmsplugin.tool.checks.facts import Apiserver, DaemonKeys, Facts, Storage, ThisNode
from kmsplugin.tool.checks.verdicts.rollout import Goal
from kmsplugin.tool.encryption.rules import Rules
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.etcd.opening import Protection
from kmsplugin.tool.etcd.resources import SECRETS
from kmsplugin.tool.etcd.values import IDENTITY, Provider
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.kube.digest import digest
from kmsplugin.tool.node.flags import FlagChanges

KEY = f"local:v1:{0:016x}"
KEYS = DaemonKeys(KEY, frozenset({KEY}))
OURS, OLD = Provider("kms:v2:kmsplugin"), Provider("aescbc:v1:old", "fingerprint")
STAGES = {0: (OLD,), 1: (OLD, OURS), 2: (OURS, OLD), 4: (OURS,)}
FLAGS = FlagChanges({"encryption-provider-config-automatic-reload": "true"})


def rules_at(stage):
    return Rules({"secrets": STAGES[stage]})


def apiserver(number, stage, keys=KEYS, **more):
    digests = {OURS.name: digest(keys.writes)} if stage else {}
    fields = {"key_digests": digests, "keys": keys, "ready": True} | more
    return Apiserver(f"cp-{number}", "address", (1, 34), number == 1, rules_at(stage), **fields)


def state(*stages, stored=(OLD,), on_disk=None, others=None, down=(), back=False, **more):
    """The first stage is that of this node's apiserver. With `back`, the same files are taken the other way."""
    servers = [
        apiserver(number, stage, **(others or {} if number > 1 else {})) for number, stage in enumerate(stages, 1)
    ]
    here = ThisNode("file", rules_at(stages[0] if on_disk is None else on_disk), keys=KEYS)
    facts = Facts(here, servers, storage=Storage(named_by_node=True), down=down)
    groups = [
        ObjectGroup(SECRETS, Protection(each.name, "opens", key_id=KEY * each.ours), 1, ["one"]) for each in stored
    ]
    way = (2, 1, 0) if back else (1, 2, 4)
    files = [StageFile([], replace(here, rules=rules_at(stage))) for stage in way]
    return ProviderState(facts, Goal(rules_at(way[-1]), not back), files, scanned=replace(facts, groups=groups), **more)


def described(step):
    match step:
        case Wait(findings) | Refuse(findings):
            return f"{type(step).__name__.lower()}: {findings[0]}"
        case Do(action):
            return getattr(action, "name", type(action).__name__)
    return "done" if step == Done() else "scan"


def next_step(*stages, **options):
    step = choose(state(*stages, **options))
    if isinstance(step, Do) and isinstance(step.action, ReplaceFile):
        return next(f"file {stage}" for stage in STAGES if rules_at(stage) == step.action.file.here.rules)
    return described(step)


@pytest.mark.parametrize(
    ("stages", "options", "expected"),
    [
        ((0,), {}, "file 2"),
        ((0, 0), {}, "file 1"),
        ((0, 1), {}, "file 2"),
        ((1, 0), {}, "wait: apiserver cp-2 has not reached stage 1; run `kmsplugin enable` on cp-2"),
        ((1, 1), {}, "file 2"),
        ((1, 1), {"down": ["cp-3"]}, "wait: the apiserver of cp-3 is down"),
        (
            (1, 1),
            {"others": {"keys": DaemonKeys("local:v1:" + "1" * 16)}},
            "wait: this node (with these files) encrypts with",
        ),
        ((1, 1), {"on_disk": 2}, "AwaitFile"),
        ((2, 1), {}, "wait: apiserver cp-2 has not reached stage 2"),
        ((2, 2), {}, "RewriteObjects"),
        ((2, 2), {"stored": [OURS, IDENTITY]}, "wait: 1 object in secrets (such as one): stored in plaintext"),
        ((2, 2), {"stored": [OURS]}, "file 4"),
        ((4, 2), {"stored": [OURS]}, "wait: apiserver cp-2 has not reached stage 4"),
        ((4, 4), {"stored": [OURS]}, "done"),
        ((0, 0), {"flags_to_add": FLAGS}, "Restart"),
        ((0, 0), {"flags_to_add": FLAGS, "others": {"ready": False}}, "wait: apiserver cp-2 is not ready"),
        ((4, 4), {"back": True, "stored": [OURS]}, "file 2"),
        ((2, 2), {"back": True, "stored": [OURS]}, "file 1"),
        ((1, 1), {"back": True, "stored": [OURS]}, "RewriteObjects"),
        ((1, 1), {"back": True}, "file 0"),
        ((0, 0), {"back": True, "flags_to_remove": FLAGS}, "Restart"),
        ((0, 0), {"back": True}, "done"),
        ((1, 0), {"restart_pending": True}, "AwaitRestart"),
        ((1, 1), {"on_disk": 2, "needs_restart": Finding("unproven", "seen", "restart k3s")}, "refuse: restart k3s"),
        ((1, 0), {"kubeadm_outdated": True}, "RecordFlags"),
        ((0, 1), {"back": True, "kubeadm_outdated": True}, "wait: apiserver cp-2 has not reached stage 4"),
        ((0, 0), {"back": True, "kubeadm_outdated": True}, "RecordFlags"),
        ((4, 2), {"stored": [OURS], "must_defragment": True}, "wait: apiserver cp-2 has not reached stage 4"),
        ((4, 4), {"stored": [OURS], "must_defragment": True}, "Defragment"),
    ],
)
def test_a_node_takes_the_furthest_step_that_is_safe(stages, options, expected):
    assert next_step(*stages, **options).startswith(expected)


def test_etcd_is_not_scanned_while_something_else_blocks_the_step():
    assert isinstance(choose(replace(state(1, 0), scanned=None)), Wait)


@pytest.mark.parametrize("stages", [(0,), (1, 1), (2, 2), (4, 4)])
def test_no_file_is_written_and_nothing_is_called_done_before_a_scan(stages):
    assert choose(replace(state(*stages), scanned=None)) == Scan()
