"""Which finding is the root cause, and what it advises. Every message here is empty, so only the codes can tell."""

from dataclasses import replace

import pytest

from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.config.schema import AppRoleAuth, LocalConfig, VaultConfig
from kmsplugin.tool.checks.backend_fixes import fix_for
from kmsplugin.tool.checks.facts import DaemonKeys
from kmsplugin.tool.checks.verdicts import advice, causes, objects
from kmsplugin.tool.etcd.inventory import ObjectGroup
from kmsplugin.tool.etcd.opening import Protection
from kmsplugin.tool.etcd.resources import SECRETS
from kmsplugin.tool.finding import Finding
from tests.unit.tool.test_migrate_steps import facts_at
from tests.unit.tool.test_steps import KEY, OURS


def local(version, fingerprint=0):
    return f"local:v{version}:{fingerprint:016x}"


def group(key_id, outcome="no key", count=1, **more):
    return ObjectGroup(SECRETS, Protection(OURS.name, outcome, key_id=key_id, **more), count, [f"default/{key_id}"])


def facts_with(*groups, keys=None, **here):
    facts = facts_at(0)
    keys = keys or DaemonKeys(local(2), frozenset({local(2)}), keyring="/k/keyring.json")
    return replace(facts, groups=groups, here=replace(facts.here, keys=keys, **here))


def finding(topic, **more):
    return Finding("failed", topic, str(more), **more)


def test_a_failing_daemon_explains_all_but_plaintext():
    facts = facts_with(group(KEY, "unavailable"), keys=DaemonKeys(problem="-", code=Code.KEYRING_MISSING))
    others = [finding("encrypted", code=Code.PLAINTEXT), finding("opens"), finding("seen", code=Code.APISERVERS_UNSEEN)]
    first, *rest = causes.explained(facts, others)
    assert "kmsplugin key import" in first.fix and "do not restart" in first.caution
    assert {each.code: each.follows for each in rest} == {
        Code.NONE: True,
        Code.APISERVERS_UNSEEN: True,
        Code.PLAINTEXT: False,
    }


def test_a_missing_key_explains_what_is_about_it_and_nothing_else():
    others = [finding("agree", about=(local(3),)), finding("agree", about=(local(2),))]
    first, *rest = causes.explained(facts_with(group(local(3))), others)
    assert local(3) in first.about and [each.follows for each in rest] == [True, False]


def test_a_lost_mount_comes_before_the_objects():
    facts = facts_with(group(local(3)), mount_problems=[finding("seen", code=Code.NOT_MOUNTED)])
    assert "`kmsplugin enable`" in causes.explained(facts, list(objects.open_here(facts)))[0].fix


@pytest.mark.parametrize(("code", "advised"), [(Code.OBJECT_ALTERED, "etcdctl del"), (Code.NONE, "keyring")])
def test_an_altered_object_is_told_from_a_replaced_key(code, advised):
    assert advised in causes.explained(facts_with(group(local(2), "damaged", 2, code=code)), [])[0].fix


@pytest.mark.parametrize(
    ("stored", "advised"),
    [
        (group(local(1)), "migrate --keyring /k/keyring.archive.json"),
        (group(local(3)), "older than the cluster's"),
        (group(local(2, 7)), "is not this cluster's keyring"),
        (group(f"vault:k:v1:{0:016x}"), "put its backend back"),
        (group(f"vault:k:v1:{0:016x}", code=Code.KEY_RETIRED, fix="run `undo`"), "run `undo`, and then"),
        (group(local(3), sealed_to="0123abcd"), "migrate --recovery-key"),
    ],
)
def test_the_advice_for_a_missing_key_fits_where_it_went(stored, advised):
    assert advised in advice.how_to_get_key(facts_with(stored), stored.protection)


def test_a_backend_with_no_key_is_not_told_to_make_one_over_stored_objects():
    stored = group(f"vault:k:v1:{0:016x}")
    assert "restore that key" in advice.if_key_is_gone(facts_with(), Code.NO_SUCH_KEY, stored.protection)
    assert advice.if_key_is_gone(facts_with(), Code.VAULT_SEALED, stored.protection) is None


def test_a_backends_fix_goes_by_the_code_and_its_own_settings(folder):
    vault = VaultConfig(key="k", auth=AppRoleAuth(role_id="r", secret_id_file=folder / "id"))
    assert f"secret-id > {folder}/id" in fix_for(vault, Code.SECRET_ID_UNUSABLE)
    assert "unseal" in fix_for(vault, Code.VAULT_SEALED) and not fix_for(LocalConfig(), Code.VAULT_SEALED)
    assert Code("from_a_later_release") is Code.NONE
