"""Which step `reencrypt` and `rotate-keys` take next, where all nodes have one backend."""

from dataclasses import replace

import pytest

from kmsplugin.daemon.core.backend import Kek
from kmsplugin.tool.actions.reencrypt import steps as reencrypt
from kmsplugin.tool.actions.reencrypt.steps import RewriteState
from kmsplugin.tool.actions.rotate import steps as rotate
from kmsplugin.tool.actions.rotate.steps import RotationState, Trial
from kmsplugin.tool.checks.facts import Apiserver, DaemonKeys, Facts, ThisNode
from kmsplugin.tool.checks.verdicts.encryption import ALL_ENCRYPTED
from kmsplugin.tool.encryption.rules import Rules
from kmsplugin.tool.etcd.resources import SECRETS
from kmsplugin.tool.etcd.values import IDENTITY
from tests.unit.tool.test_migrate_steps import FAULT, stored_under
from tests.unit.tool.test_steps import KEY, OURS, apiserver, described, rules_at

V2 = f"local:v2:{2:016x}"
ON_V1, ON_V2 = (DaemonKeys(each, frozenset({KEY, V2})) for each in (KEY, V2))
UNSEEN = Apiserver("cp-2")


def rewrite_state(keys=ON_V1, other=None, rules=None, **more):
    servers = [apiserver(1, 4, keys), other or apiserver(2, 4, keys)]
    return RewriteState(Facts(ThisNode("file", rules or rules_at(4), keys=keys), servers), [SECRETS], **more)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "Rewrite"),
        ({"rewritten_under": KEY}, "done"),
        ({"keys": ON_V2, "rewritten_under": KEY}, "Rewrite"),
        ({"keys": ON_V2, "other": apiserver(2, 4, ON_V1)}, "wait: apiserver cp-2 does not use the active key yet"),
        ({"other": UNSEEN}, "Rewrite"),
        ({"other": UNSEEN, "for_rotation": True}, "wait: apiserver cp-2 has not answered"),
        ({"rules": Rules({"secrets": (IDENTITY, OURS)})}, "refuse: nothing was rewritten"),
        ({"daemon_problem": FAULT, "rewritten_under": KEY}, "refuse: a fault"),
    ],
)
def test_reencrypt_rewrites_once_under_the_key_that_every_apiserver_has(options, expected):
    assert described(reencrypt.choose(rewrite_state(**options))).startswith(expected)


STAGED = replace(ON_V1, upcoming=frozenset({V2}))


@pytest.mark.parametrize(
    ("rewrite", "options", "expected"),
    [
        ({}, {"trial": None}, "scan"),
        ({}, {}, "AddKey"),
        ({}, {"trial": Trial([FAULT])}, "refuse: nothing was changed: a fault"),
        ({"other": UNSEEN}, {}, "refuse: nothing was changed: apiserver cp-2 is running, but"),
        ({"other": apiserver(2, 1)}, {}, "refuse: nothing was changed: apiserver cp-2 stores secrets with aescbc"),
        ({}, {"timer": True, "own_keyring": True}, "refuse: this keyring has no recovery key"),
        ({}, {"added": Kek(V2, 2)}, "wait: the daemon has not switched"),
        ({"keys": ON_V2}, {"added": Kek(V2, 2)}, "Rewrite"),
        ({"keys": ON_V2, "rewritten_under": V2}, {"added": Kek(V2, 2)}, "done"),
        ({}, {"due": False, "timer": True}, "Rewrite"),
        ({"rewritten_under": KEY}, {"due": False, "timer": True}, "done"),
        (
            {"rewritten_under": KEY},
            {"due": False, "timer": True, "trial": Trial([FAULT])},
            "refuse: the rotation would fail when it is due",
        ),
        ({"keys": STAGED}, {"due": False, "trial": Trial(groups=stored_under(V2))}, "refuse: a rewrite would move"),
    ],
)
def test_rotate_keys_adds_one_key_and_only_if_the_rest_can_follow(rewrite, options, expected):
    fields = {"due": True, "trial": Trial()} | options
    now = RotationState(rewrite_state(for_rotation=True, **rewrite), ALL_ENCRYPTED, **fields)
    assert described(rotate.choose(now)).startswith(expected)
