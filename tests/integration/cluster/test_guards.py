"""Ways in which a cluster can look sound from one node, and is not. Each must end in a refusal with its cure."""

import re
import shutil

import pytest

from kmsplugin.tool.encryption.document import IDENTITY
from kmsplugin.tool.kube.client import Kube
from kmsplugin.tool.kube.kubeconfig import KubeAccess
from kmsplugin.tool.kube.leases import LEASES
from tests.harness.kube import CONFIGMAPS, SECRETS, contents
from tests.harness.plugin import cli
from tests.harness.processes import wait_until
from tests.harness.providers import AESCBC, document, kms
from tests.harness.relay import Relay
from tests.integration.cluster.test_apiserver import config_for

BOTH = ("--resource", "secrets", "--resource", "configmaps")
pytestmark = pytest.mark.first


def test_a_key_does_not_retire_while_another_apiserver_may_write_under_it(new_cluster, transit, etcd):
    one, two = new_cluster(2, config_for, backend=transit.backend())
    two.plugin.reload(refresh_interval="1h")
    one.plugin.run("key", "rotate", *transit.operator())
    # This ties the config to the cluster. A Secret would not do: the other daemon would learn the new key from it.
    etcd.store("/registry/example.com/unserved/one", one.plugin.encrypt())
    # The kubeconfig reaches one apiserver, so the rewrite cannot wait for the other.
    assert "apiserver cp-2" in one.plugin.run("reencrypt", *one.api.kubeconfig(), *etcd.flags).stderr
    retire = ("key", "retire", "1", *transit.operator(), "--wait", "2s", "--force")

    for reach in (one.api.kubeconfig(), etcd.flags):
        unseen = one.plugin.run(*retire, *reach, code=1).stderr
        assert (
            "cp-2" in unseen
            and "cannot be seen, and the newer key is not yet five minutes old" in unseen
            and "--server" in unseen
        )
    seen = one.run(*retire, code=1).stderr
    assert "apiserver cp-2 still encrypts with vault:" in seen and "`kmsplugin status` on cp-2" in seen
    assert "apiserver cp-2 encrypts with vault:" in one.check(code=1)
    etcd.ctl("del", "/registry/example.com/unserved/one")
    two.api.add_secret("late")
    assert one.reads("late")

    two.plugin.reload(refresh_interval="200ms")
    assert "still in use: v1 protects 1 object in secrets (such as default/late)" in one.run(*retire, code=1).stderr
    one.run("reencrypt", "--all")
    assert one.plugin.json(*retire, *one.reach)["unseen_apiservers"] == []
    two.api.add_secret("last")
    assert one.api.secrets() == contents("late", "last")


def test_a_key_retires_only_on_the_word_of_every_etcd_of_this_cluster(new_cluster, etcd, new_etcd, folder):
    second, stranger = new_etcd(beside=etcd), new_etcd(beside=etcd)
    (node,) = new_cluster(
        1, lambda plugin: config_for(plugin, *BOTH), f"--etcd-servers-overrides=/configmaps#{second.url}"
    )
    node.api.add_secret("one")
    node.api.add_configmap("elsewhere")
    node.run("key", "rotate")
    node.run("reencrypt")
    stranger.put("/registry/namespaces/default", b"{}")
    etcd.ctl("snapshot", "save", folder / "snapshot.db")
    copy = new_etcd(folder / "snapshot.db", beside=etcd)
    before = node.plugin.keyring.read_bytes()

    def refusal(*servers, flags=(), **options):
        urls = ",".join(getattr(server, "url", server) for server in servers)
        return node.plugin.run("key", "retire", "1", *etcd.flags[2:], "--etcd", urls, *flags, code=1, **options).stderr

    for servers, off_node in (((etcd, second), True), ((etcd,), False)):
        used = refusal(*servers, off_node=off_node)
        assert "in configmaps (such as default/elsewhere" in used and "reencrypt --resource configmaps" in used
    assert "holds no configmaps, so the cluster has another etcd" in refusal(etcd, off_node=True)
    assert f"{folder}/down" in refusal(etcd, second, f"unix://{folder}/down", off_node=True)
    assert "this node's apiserver stores in another" in refusal(stranger)
    assert "nothing under any key of this config" in refusal(stranger, off_node=True)
    evidence = node.plugin.json("check", *node.reach, code=1)
    assert len({each["cluster_id"] for each in evidence["etcd"]}) == 2

    node.run("reencrypt", "--all")
    assert "no live apiserver keeps its Lease" in refusal(second, off_node=True)
    assert "is not this cluster's" in refusal(copy, second, flags=node.reach, off_node=True)
    assert "is not this cluster's" in node.run("reencrypt", *copy.flags, code=1).stderr
    # A restored backup can still be verified on its own.
    assert "stores in another" in node.plugin.run("verify", *copy.flags).stdout
    assert node.plugin.keyring.read_bytes() == before
    node.check()
    node.run("key", "retire", "1")


def test_an_altered_object_fails_every_proof_and_a_renamed_provider_is_not_dropped_early(
    plugin, new_cluster, etcd, folder
):
    public = cli("recovery-key", folder / "recovery.pem").stdout.strip()
    (node,) = new_cluster(1, lambda plugin: plugin.reload(recovery_public_key=public) and config_for(plugin))
    node.api.add_secrets(["sound", "altered"])
    node.check()
    nested = dict.fromkeys(("v1.node.kmsplugin.internal/a", "v1.turn.kmsplugin.internal/b"), '{"a":' + "[" * 100_000)
    node.api.send("PATCH", f"{LEASES}/kmsplugin", {"metadata": {"annotations": nested}})
    notes = node.run("check").stderr
    assert all(f"Ignoring the annotation {name} " in notes for name in nested)
    key = "/registry/secrets/default/altered"
    value = etcd.values(key)[key]
    etcd.put(key, value[:100] + bytes([value[100] ^ 1]) + value[101:])
    assert not node.reads("altered")
    for command in (("check", *node.reach), ("verify",), ("verify", "--recovery-key", folder / "recovery.pem")):
        text = node.plugin.run(*command, code=1).stdout
        assert (
            "default/altered) cannot be decrypted: its DEK opens, but its body was altered" in text
            and "from a backup" in text
        )
    etcd.put(key, value)

    node.take("--name", "renamed")
    node.api.add_secret("new")
    for options in ({}, {"off_node": True}):
        assert "under the provider kms:v2:kmsplugin" in node.plugin.run("verify", *etcd.flags, code=1, **options).stdout
    last_step = node.draft("--name", "renamed", "--drop-old")
    stranded = node.check(*last_step, code=1)
    assert "has no kms:v2:kmsplugin for secrets; keep that provider" in stranded
    (row,) = node.plugin.json("reencrypt", *node.reach, *etcd.flags)["verification"]["resources"]
    assert row["providers"] == {"kms:v2:renamed": 3}
    node.take("--name", "renamed", "--drop-old")
    assert node.api.secrets() == contents("sound", "altered", "new")


def test_a_file_that_leaves_out_a_resource_is_refused_and_found_if_it_is_used_anyway(new_cluster):
    (node,) = new_cluster(1, lambda _: document(("secrets configmaps", AESCBC)))
    node.api.add_secret("one")
    node.api.add_configmap("one")
    node.take()
    node.run("reencrypt")
    assert "stores configmaps with aescbc:v1:key1, not kmsplugin" in node.check(code=1)
    node.check(*node.draft("--drop-old", "--no-identity"))
    other_key = node.draft()
    other_key[1].write_text(other_key[1].read_text().replace("secret: c2", "secret: d2"))
    assert "the file has another key for aescbc:v1:key1" in node.check(*other_key, code=1)

    from_scratch = node.draft("--no-identity", existing=False)
    refusal = node.check(*from_scratch, code=1)
    assert "in configmaps (such as default/one" in refusal and "reencrypt --resource configmaps" in refusal
    node.api.start(from_scratch[1].read_text(), ready=False)
    assert not node.api.request("GET", f"{CONFIGMAPS}/one").ok
    assert "has no aescbc:v1:key1 for configmaps; run " in node.check(code=1)
    assert "configmaps default/one: cannot be decrypted" in node.run("verify", "--all", code=1).stdout


def test_aescbc_is_not_dropped_while_two_of_three_apiservers_write_it(new_cluster, etcd):
    files = []

    def file_for(plugin):
        ours, first = kms("kmsplugin", plugin.socket), not files
        files.append(document(("secrets", *((ours, AESCBC) if first else (AESCBC, ours)))))
        return files[-1]

    one, two, three = new_cluster(3, file_for)
    one.api.add_secret("sound")
    two.api.add_secret("brief")
    two.api.send("DELETE", f"{SECRETS.format('default')}/brief")
    assert "could not be asked how they encrypt" in one.plugin.run("verify", *etcd.flags).stdout
    assert "apiserver cp-2 stores objects with aescbc:v1, which" in one.run("verify", code=1).stdout

    last_step = one.draft("--drop-old")
    refusal = one.check(*last_step, code=1)
    assert "failed: apiserver cp-2 encrypts with aescbc:v1, and this node" in refusal and "until none does" in refusal
    assert (
        "unproven: apiserver cp-3 has loaded a different EncryptionConfiguration from this node's; "
        "run `kmsplugin check` on cp-3" in refusal
    )
    three.check(code=1)
    assert "failed: apiserver cp-3 stores secrets with aescbc:v1:key1" in one.check(*last_step, code=1)


def test_on_1_29_each_step_of_a_rollout_is_allowed_in_its_turn_and_the_result_is_proven(new_cluster):
    one, two = new_cluster(2, lambda _: document(("secrets", AESCBC)), oldest=True)
    one.api.add_secret("early")
    unproven = one.check(*one.draft("--read-only"), code=1)
    assert "failed" not in unproven and "is 1.29, which does not show which file" in unproven
    assert "run `kmsplugin check` on" in unproven
    assert "stores secrets with kms:v2:kmsplugin, and apiserver cp-1 has no such" in re.sub(
        r"https://\S+", "cp-1", two.check(*two.draft(), code=1)
    )
    one.take("--read-only")
    # A record ends with the run of its apiserver.
    assert "apiserver cp-1 is 1.29" in two.check(*two.draft(), code=1)
    one.check(code=1)
    two.take()
    two.check(code=1)
    one.take()
    one.run("reencrypt", "--all")
    assert one.check() == two.check() == ""
    assert two.api.secrets() == contents("early")


def test_a_backend_leaves_the_config_only_once_nothing_is_under_it(new_cluster, transit):
    (node,) = new_cluster(1, lambda plugin: config_for(plugin, *BOTH))
    node.api.add_secret("one")
    node.api.add_configmap("one")
    plugin, both, vault_only = node.plugin, (transit.backend(), node.plugin.local), (transit.backend(),)
    assert "encrypts with local:v1:" in node.check(*node.draft_config(*vault_only), code=1)
    node.check(*node.draft_config(*both))
    plugin.reload(*both)
    node.run("reencrypt")

    refusal = node.check(*node.draft_config(*vault_only), code=1)
    assert "in configmaps (such as default/one" in refusal and "keep or put back its backend" in refusal
    assert "v1 protects" in node.run("key", "retire", "1", "--backend", "2", code=1).stderr
    plugin.reload(*vault_only)
    assert "no configured backend has key id 'local:v1:" in node.check(code=1)
    plugin.reload(*both)

    node.run("reencrypt", "--all")
    before = plugin.keyring.read_bytes()
    for version in (("1",), ()):
        assert "can now be removed from the config" in node.run("key", "retire", *version, "--backend", "2").stdout
    assert plugin.keyring.read_bytes() == before
    assert "name a version" in node.run("key", "retire", code=2).stderr
    node.check(*node.draft_config(*vault_only))
    broken = node.draft_config(transit.backend(key="absent"), *vault_only)
    assert "has failed" in node.check(*broken, code=1)


def test_a_staged_key_that_one_node_lacks_shows_before_and_after_it_writes(new_cluster):
    one, two = new_cluster(2, config_for)
    staged = one.plugin.json("key", "rotate", "--stage")["key"]["id"]
    two.check(code=None)
    assert f"about to encrypt with {staged}, and apiserver cp-2 lacked it" in one.check(code=1)
    assert f"about to encrypt with {staged}, and apiserver cp-2 lacks it; give that node the key" in two.check(code=1)
    refusal = two.plugin.run("key", "activate", code=1)
    assert "nothing is staged" in refusal.stderr and "kmsplugin key import" in refusal.stderr and not refusal.stdout

    one.plugin.run("key", "activate", "--force")
    one.wait_for_key()
    one.api.add_secret("new")
    assert not two.reads("new")
    status = two.plugin.json("status")
    assert status["missing_key_ids"] == [staged] and staged in status["warnings"][0]
    assert "older than the cluster's, so run `kmsplugin key import" in two.plugin.run("doctor", code=1).stdout
    assert f"no configured backend has key id '{staged}'" in two.check(code=1)

    shutil.copy(one.plugin.keyring, two.plugin.keyring)
    two.plugin.run("doctor")
    assert not two.plugin.json("status")["missing_key_ids"]
    wait_until(lambda: two.reads("new"))


def test_a_rotation_where_kmsplugin_only_reads_is_not_done(new_cluster, etcd):
    (node,) = new_cluster(1, lambda plugin: config_for(plugin, "--read-only"))
    node.api.add_secret("plain")
    before = node.plugin.keyring.read_bytes()
    refusal = node.run("rotate-keys", code=1).stderr
    assert "nothing was changed" in refusal and "stores secrets in plaintext; run `kmsplugin enable`" in refusal
    assert node.plugin.keyring.read_bytes() == before
    assert "nothing was rewritten" in node.run("reencrypt", code=1).stderr

    # With neither the node's files nor etcd, only the apiserver's own counts can tell.
    blind = node.run("rotate-keys", code=1, off_node=True).stdout
    assert "wrote only 0 of 1 object " in blind and "Done" not in blind
    assert b"the-plain-content" in etcd.values("/registry/secrets/default/plain")["/registry/secrets/default/plain"]


@pytest.mark.slow
def test_an_apiserver_that_cannot_reach_the_socket_gives_its_own_reason(new_cluster):
    (node,) = new_cluster(1, config_for)
    node.api.add_secret("one")
    node.api.start(node.api.encryption_config.read_text().replace("kms.sock", "other.sock"), ready=False)
    for command in (("rotate-keys",), ("reencrypt", "--wait", "0s")):
        refusal = node.run(*command, code=1).stderr
        assert "other.sock: connect: no such file or directory" in refusal and "does not use this plugin" not in refusal
    found = node.check(code=1)
    assert "apiserver cp-1 cannot use its KMS provider" in found and "correct the provider's endpoint" in found
    assert not node.api.request("GET", SECRETS.format("default")).ok


def test_every_built_in_provider_and_another_plugin_open_as_the_apiserver_opens_them(new_cluster, new_plugin):
    other = new_plugin().start("--init")
    theirs = {"kms": {"apiVersion": "v2", "name": "other", "endpoint": f"unix://{other.socket}"}}
    named = {"keys": [{**AESCBC["aescbc"]["keys"][0], "name": "with:colon"}]}
    rules = [("secrets", {"secretbox": named}), ("configmaps", {"aesgcm": named}), ("*.example.com", theirs)]
    (node,) = new_cluster(1, lambda _: document(*rules, ("*.*", AESCBC, IDENTITY)))
    node.api.add_token_crd()
    for add in (node.api.add_secret, node.api.add_configmap, node.api.add_token):
        add("one")
    same = ("--encryption-config", node.api.encryption_config, "--next-encryption-config", node.api.encryption_config)
    rows = {row["resource"]: row for row in node.plugin.json("check", *same, *node.reach)["resources"]}
    assert rows["secrets"]["providers"] == {"secretbox:v1:with:colon": 1}
    assert rows["tokens.example.com"]["providers"] == {"kms:v2:other": 1}
    assert "aescbc:v1:key1" in rows["leases.coordination.k8s.io"]["providers"]
    wrong = node.api.folder / "wrong.yaml"
    wrong.write_text(node.api.encryption_config.read_text().replace("secret: c2", "secret: d2"))
    refusal = node.check(same[2], wrong, code=1)
    assert all(f"another key for {kind}:v1:" in refusal for kind in ("secretbox", "aesgcm", "aescbc"))
    other.stop()
    found = node.check(*same, code=1)
    assert "in tokens.example.com (such as default/one) cannot be decrypted" in found
    assert "fix the backend or plugin" in found and "give this node the key" not in found


@pytest.mark.slow
def test_a_cut_connection_is_tried_again_and_silence_is_not_blamed_on_rights_or_certificates(new_cluster, etcd):
    (node,) = new_cluster(1, config_for)
    node.api.add_secret("one")
    balancer = Relay(node.api.port)
    access = node.api.kubeconfig(server=f"https://127.0.0.1:{balancer.port}")
    balancer.cuts = 2
    assert Kube(KubeAccess(access[1])).get("/version")["major"] == "1" and not balancer.cuts
    balancer.cuts = 1000
    found = node.plugin.run("check", *access, *etcd.flags, code=1).stdout
    balancer.refuse()
    assert "wait for the apiserver" in found and "rbac" not in found and "certificate" not in found


@pytest.mark.parametrize("oldest", [False, True], ids=["1.34", "1.29"])
def test_a_file_that_the_apiserver_has_not_loaded_proves_nothing(new_cluster, oldest):
    (node,) = new_cluster(1, lambda plugin: config_for(plugin, "--read-only"), oldest=oldest)
    node.api.encryption_config.write_text(node.draft()[1].read_text())
    found = node.check(code=1)
    assert "unproven: " in found and "restart it, or wait for its automatic reload" in found
    node.api.start()
    assert node.check() == ""


def test_with_no_kubeconfig_a_key_retires_after_five_minutes_and_the_apiserver_is_named(new_cluster, etcd):
    (node,) = new_cluster(1, lambda plugin: config_for(plugin, "--resource", "*.*"))
    node.run("rotate-keys", "--all")
    done = node.plugin.run("key", "retire", "1", "--force")
    assert node.plugin.json("status")["key_active_seconds"] > 300 and "apiserver cp-1 was not seen" in done.stderr


@pytest.mark.slow
def test_on_1_29_a_file_counts_once_its_automatic_reload_has_happened(new_cluster):
    reload = "--encryption-provider-config-automatic-reload=true"
    (node,) = new_cluster(1, lambda plugin: config_for(plugin, "--read-only"), reload, oldest=True)
    node.check(code=1)
    node.api.encryption_config.write_text(node.draft()[1].read_text())
    wait_until(lambda: node.check(code=None) == "", seconds=200, pause=2)
    node.api.add_secret("one")
    assert node.check() == ""
