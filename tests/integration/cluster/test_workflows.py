"""Turning encryption on and off, and rotating, with our commands alone."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.kube import SECRETS, TOKENS, contents
from tests.harness.plugin import COMMAND
from tests.harness.processes import ROOT, Process, wait_until
from tests.harness.providers import AESCBC, document
from tests.harness.relay import Relay
from tests.integration.cluster.test_apiserver import BOTH, config_for


def counts(verification):
    fields = ("active", "old", "other_provider", "plaintext")
    return {row["resource"]: tuple(row[field] for field in fields) for row in verification["resources"]}


def without_versions(api):
    items = [item for path in (SECRETS.format("default"), TOKENS) for item in api.send("GET", path)["items"]]
    return [item | {"metadata": item["metadata"] | {"resourceVersion": None}} for item in items]


@pytest.mark.slow
def test_a_cluster_moves_from_aescbc_and_plaintext_to_us_and_off_again(daemon, etcd, new_apiserver):
    api = new_apiserver(document(("secrets", AESCBC)))
    api.add_token_crd()
    api.add_token("custom")
    api.add_secret("ordinary", metadata={"labels": {"a": "b"}})
    api.add_secret("immutable", immutable=True)
    api.add_secret("going", metadata={"finalizers": ["example.com/hold"]})
    api.send("DELETE", f"{SECRETS.format('default')}/going")
    before = without_versions(api)

    failed = daemon.run("verify", *etcd.flags, *BOTH, code=1).stdout
    assert "default/custom: plaintext" in failed and "default/going: under another provider, aescbc:v1" in failed
    assert "the-plain-content" not in failed
    refused = daemon.run("rotate-keys", *api.kubeconfig(), code=1).stderr
    assert "nothing was changed" in refused and "does not use this plugin" in refused
    assert "no working KMS v2 provider" in daemon.run("reencrypt", *api.kubeconfig(), "--wait", "1s", code=1).stderr

    existing = ("--from", api.encryption_config)
    api.start(config_for(daemon, *existing, "--read-only", "--crd-selector", "encrypt=yes", *api.kubeconfig()))
    assert "would decrypt" in daemon.run("reencrypt", *api.kubeconfig(), *BOTH, *etcd.flags, code=1).stderr
    unmoved = daemon.json("verify", *etcd.flags, *BOTH, code=1)
    assert counts(unmoved) == {"secrets": (0, 0, 3, 0), "tokens.example.com": (0, 0, 0, 1)}

    api.start(config_for(daemon, *existing))
    daemon.run("doctor", "--encryption-config", api.encryption_config)
    dry = daemon.json("reencrypt", *api.kubeconfig(), *BOTH, "--dry-run")
    assert [row["pending"] for row in dry["resources"]] == [3, 1]
    daemon.run("verify", *etcd.flags, code=1)
    for outcome in ("rewritten", "unchanged"):
        assert [row[outcome] for row in daemon.json("reencrypt", *api.kubeconfig(), *BOTH)["resources"]] == [3, 1]
    assert counts(daemon.json("verify", *etcd.flags, *BOTH)) == {
        "secrets": (3, 0, 0, 0),
        "tokens.example.com": (1, 0, 0, 0),
    }
    assert without_versions(api) == before

    api.start(config_for(daemon, *existing, "--off"))
    assert "would decrypt" in daemon.run("reencrypt", *api.kubeconfig(), *BOTH, code=1).stderr
    # As docs/by-hand.md has it.
    for resource in ("secrets", "tokens.example.com"):
        api.kubectl("replace", "-f", "-", input=api.kubectl("get", resource, "-A", "-o", "json"))
    plain = counts(daemon.json("verify", *etcd.flags, *BOTH, code=1))
    assert plain == {"secrets": (0, 0, 0, 3), "tokens.example.com": (0, 0, 0, 1)}


@pytest.mark.slow
def test_rotate_keys_on_vault_with_two_apiservers_loses_no_write_and_frees_the_old_key(
    new_plugin, transit, etcd, new_apiserver
):
    node, other = (new_plugin().configure(transit.backend()).start() for _ in range(2))
    one, two = new_apiserver(config_for(node), host="node-a"), new_apiserver(config_for(other), host="node-b")
    one.kubectl("apply", "-f", ROOT / "deploy/rbac-cluster.yaml")
    one.kubectl("create", "clusterrolebinding", "operator", "--clusterrole=kmsplugin-operator", "--user=operator")
    one.kubectl("apply", "-f", ROOT / "deploy/rbac-check.yaml")
    names = [f"secret-{number}" for number in range(40)]
    one.add_secrets(names)
    rights = (*transit.operator(), *etcd.flags)
    rotate = ("rotate-keys", *one.kubeconfig("operator"), *rights)

    assert "the active key" in node.run("key", "retire", "1", *rights, code=1).stderr
    wait_until(
        lambda: "node-b is running, but its address is not known" in node.run(*rotate, "--dry-run", code=None).stderr
    )
    assert ":v1:" in node.status().key_id

    # The second node does not hear of the new key, so its apiserver lags.
    other.reload(refresh_interval="1h")
    lagging = node.run(*rotate, "--server", two.url, "--wait", "2s", code=1).stderr
    assert "apiserver node-b does not use the active key yet" in lagging and "`kmsplugin reencrypt`" in lagging
    in_use = node.run("key", "retire", "1", *rights, code=1).stderr
    assert "v1 protects 40 objects in secrets (such as default/secret-0," in in_use
    other.reload(refresh_interval="200ms")

    written, stop = {}, threading.Event()

    def write():
        for number in range(100_000):
            name = names[number % 10]
            two.send("PATCH", f"{SECRETS.format('default')}/{name}", {"metadata": {"labels": {f"w{number}": "x"}}})
            written.setdefault(name, set()).add(f"w{number}")
            if stop.wait(0.05):
                return

    balancer = Relay(one.port, two.port)
    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        try:
            through_balancer = one.kubeconfig("operator", server=f"https://127.0.0.1:{balancer.port}")
            result = node.json("rotate-keys", *through_balancer, *rights)
        finally:
            stop.set()
            balancer.refuse()
    writer.result()
    assert ":v3:" in result["key_id"] and counts(result["verification"]) == {"secrets": (40, 0, 0, 0)}
    items = one.send("GET", SECRETS.format("default"))["items"]
    assert {i["metadata"]["name"]: set(i["metadata"]["labels"]) for i in items if "labels" in i["metadata"]} == written

    retired = node.run("key", "retire", "2", *rights, *one.kubeconfig("auditor"), "--server", two.url)
    assert "min_decryption_version to 3" in retired.stdout and "backups" in retired.stderr
    assert transit.vault.read(transit.path)["min_decryption_version"] == 3
    other.restart()
    assert two.start().secrets() == contents(*names)


@pytest.mark.slow
def test_a_local_keyring_rotates_everything_on_one_apiserver_and_not_alone_on_several(
    daemon, new_plugin, etcd, new_apiserver
):
    everything = ("--resource", "*.*")
    api = new_apiserver(config_for(daemon, *everything), host="node-a")
    api.add_token_crd()
    api.add_token("custom")
    api.add_secret("one")
    options = (*api.kubeconfig(), *everything, *etcd.flags)
    rotation = Process([COMMAND, "rotate-keys", "--config", daemon.config, *options], daemon.folder / "rotate.log")
    rotation.wait_until(lambda: "[3/5]" in rotation.tail(), "it waited for the apiserver")
    rotation.signal(signal.SIGINT)
    assert rotation.popen.wait(30) == 1 and "`kmsplugin reencrypt`, with the same options, finishes" in rotation.tail()
    moved = counts(daemon.json("reencrypt", *options)["verification"])
    assert {"services", "clusterroles.rbac.authorization.k8s.io", "tokens.example.com"} <= moved.keys()
    assert daemon.json("key", "retire", "1", *etcd.flags, *api.kubeconfig())["key_ids"][0].startswith("local:v1:")

    other = new_plugin()
    shutil.copy(daemon.keyring, other.keyring)
    second = new_apiserver(config_for(other.start(), *everything), host="node-b")
    before = daemon.keyring.read_bytes()
    refused = daemon.run("key", "rotate", *api.kubeconfig(), "--server", second.url, code=1).stderr
    assert "`kmsplugin rotate-keys` on each" in refused and daemon.keyring.read_bytes() == before


@pytest.mark.slow
def test_a_second_rotation_does_not_leave_the_first_waiting_and_a_dry_run_needs_no_list(daemon, etcd, new_apiserver):
    api = new_apiserver(config_for(daemon))
    api.add_secret("one")
    api.kubectl("apply", "-f", ROOT / "deploy/rbac-check.yaml")
    api.kubectl("create", "clusterrole", "patcher", "--verb=patch", "--resource=secrets")
    api.kubectl("create", "clusterrolebinding", "patcher", "--clusterrole=patcher", "--user=auditor")
    options = (*api.kubeconfig("auditor"), *etcd.flags)
    assert daemon.json("rotate-keys", *options, "--dry-run")["resources"][0]["pending"] == 1

    first = Process([COMMAND, "rotate-keys", "--config", daemon.config, *options], daemon.folder / "first.log")
    first.wait_until(lambda: "[3/5]" in first.tail(), "it waited for the apiserver")
    newest = daemon.json("rotate-keys", *options)["key_id"]
    assert first.popen.wait(60) == 0 and ":v3:" in newest
