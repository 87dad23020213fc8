"""Backups of a real apiserver's data, restored as docs/backups.md says."""

import json
import os
import re
import shutil
import textwrap
from pathlib import Path

import pytest

from kmsplugin.tool.encryption.document import IDENTITY
from tests.harness.kube import CONFIGMAPS, SECRETS, TOKENS, content
from tests.harness.kubeadm import KubeadmNode, own_network
from tests.harness.plugin import COMMAND, cli
from tests.harness.processes import ROOT, Process, run, tool, wait_until
from tests.harness.providers import AESCBC, document
from tests.integration.cluster.test_apiserver import config_for
from tests.integration.cluster.test_node import FLAG, MOUNTS

RESOURCES = ("--resource=secrets", "--resource=configmaps", "--resource=tokens.example.com")


def blocks(heading):
    section = (ROOT / "docs/backups.md").read_text().partition(f"## {heading}\n")[2].partition("\n## ")[0]
    return [textwrap.dedent(block) for block in re.findall(r"```sh\n(.*?) *```", section, re.S)]


def shell(script, folder, env=None, within=()):
    path = os.pathsep.join(
        [*(str(Path(each).parent) for each in (COMMAND, tool("kubectl"), tool("etcdctl"))), os.defpath]
    )
    return run(*within, "bash", "-euo", "pipefail", "-c", script, cwd=folder, env={"PATH": path, **(env or {})})


def essence(api, path):
    item = api.send("GET", path)
    kept = {name: item["metadata"].get(name) for name in ("name", "namespace", "labels", "annotations", "finalizers")}
    return item | {"metadata": kept}


def test_one_command_brings_an_object_back_after_its_key_has_retired_or_been_destroyed(
    plugin, etcd, new_apiserver, folder
):
    public = cli("recovery-key", folder / "key", "--post-quantum", "--shares", "3/5").stdout.strip()
    api = new_apiserver(config_for(plugin.configure(recovery_public_key=public).start("--init"), *RESOURCES))
    api.add_namespace("shop")
    api.add_token_crd()
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "gone", "uid": "1"}
    about = {"labels": {"a": "b"}, "annotations": {"note": "é\x1b\n"}, "ownerReferences": [owner]}
    api.add_secret(
        "db-password", "shop", about, type="example.com/own", immutable=True, data={"n": "AP8=", "empty": ""}
    )
    api.add_secret("large", data={"value": "QUFB" * 300_000})
    api.send("POST", CONFIGMAPS, {"metadata": {"name": "one"}, "data": {"n": "é"}, "binaryData": {"y": "AP8="}})
    token = {"apiVersion": "example.com/v1", "kind": "Token", "metadata": {"name": "one"}, "n": [2**60 + 1, 0.1, None]}
    api.send("POST", TOKENS, token)
    api.add_secret("early", metadata={"finalizers": ["example.com/hold"]})
    early = f"{SECRETS.format('default')}/early"
    api.send("DELETE", early)
    api.send("PATCH", early, {"metadata": {"finalizers": None}})
    password = f"{SECRETS.format('shop')}/db-password"
    paths = {("secrets", "large"): SECRETS.format("default"), ("configmaps", "one"): CONFIGMAPS}
    paths = {name: f"{path}/{name[1]}" for name, path in (paths | {("tokens.example.com", "one"): TOKENS}).items()}
    before = {path: essence(api, path) for path in (password, *paths.values())}
    etcd.ctl("snapshot", "save", backup := plugin.folder / "backup.db")
    old, untouched = plugin.status().key_id, backup.read_bytes()

    plugin.run("rotate-keys", "--all", *api.kubeconfig())
    etcd.ctl("snapshot", "save", folder / "later.db")
    run("tar", "czf", folder / "later.tgz", "-C", folder, "later.db")
    retire = ("key", "retire", "1", *api.kubeconfig(), "--keep-for", folder / "later.tgz")
    assert (
        f"{backup} needs {old.partition('+')[0]}, as for " in plugin.run(*retire, "--keep-for", backup, code=1).stderr
    )
    assert "old revision" in plugin.run(*retire).stderr
    assert f"A restore needs {old}." in cli("snapshot", "keys", backup).stdout
    assert "or its archive" in plugin.run("snapshot", "verify", backup, code=1).stdout
    plugin.run("snapshot", "verify", folder / "later.db")
    run("gzip", "--keep", backup)
    assert "OK: every" in shell(blocks("What to keep")[0], plugin.folder)

    env = {"KUBECONFIG": str(api.kubeconfig()[1]), "HOME": str(folder)}
    api.send("DELETE", password)
    assert "db-password" in shell(blocks("Get objects back")[0], plugin.folder, env)
    assert essence(api, password) == before[password]
    assert "ownerReferences" not in api.send("GET", password)["metadata"]

    for each in plugin.folder.glob("keyring*"):
        each.unlink()
    shares = [f"--recovery-key={folder}/key.{number}" for number in (5, 1, 3)]
    for (resource, name), path in paths.items():
        api.send("DELETE", path)
        api.kubectl("create", "-f", "-", input=cli("snapshot", "get", backup, resource, name, *shares).stdout)
        assert essence(api, path) == before[path]
    assert "--deleted gives" in cli("snapshot", "get", backup, "secrets", "early", *shares, code=1).stderr
    api.kubectl(
        "create", "-f", "-", input=cli("snapshot", "get", backup, "secrets", "early", "--deleted", *shares).stdout
    )
    assert "deletionTimestamp" not in api.send("GET", early)["metadata"] and api.secrets()["early"] == content("early")
    assert "needs 3 shares, and only 2" in cli("snapshot", "verify", backup, *shares[:2], code=1).stderr

    for command in (("keys", backup), ("list", backup), ("verify", backup, *shares)):
        assert all("the-plain-content" not in cli("snapshot", *command, *more).stdout for more in ((), ("--json",)))
    for wrong, cause in (
        (("secrts", "large"), "did you mean secrets?"),
        (("secrets", "db-password"), "there is one in shop"),
        (("namespaces", "shop"), "--raw gives its bytes"),
    ):
        assert cause in cli("snapshot", "get", backup, *wrong, *shares, code=1).stderr
    raw = cli("snapshot", "get", backup, "namespaces", "shop", "--raw", errors="replace").stdout
    assert raw.startswith("k8s\0") and backup.read_bytes() == untouched


@pytest.mark.slow
def test_old_plaintext_shows_until_it_is_compacted_and_defragmented(daemon, etcd, new_apiserver, folder):
    etcd.plant_secrets([f"plain-{number}" for number in range(30)])
    api = new_apiserver(document(("secrets", AESCBC, IDENTITY)))
    api.add_secret("cbc")
    secret = json.loads(etcd.values("/registry/secrets/")["/registry/secrets/default/plain-7"])["data"][
        "value"
    ].encode()

    def look(name):
        if not (folder / name).exists():
            etcd.ctl("snapshot", "save", folder / name)
        (file,) = json.loads(cli("snapshot", "keys", folder / name, "--json").stdout)["files"]
        plain = next((row for row in file["plaintext"] if row["resource"] == "secrets"), {})
        old_cbc = sum(row["old_revisions"] for row in file["keys"] if row["provider"].startswith("aescbc"))
        return (
            plain.get("old_revisions", 0),
            old_cbc,
            bool(plain.get("leftovers")),
            secret in (folder / name).read_bytes(),
        )

    etcd.ctl("snapshot", "save", folder / "before.db")
    verify = ("snapshot", "verify", folder / "before.db")
    assert "with --encryption-config" in cli(*verify, code=1).stdout
    cli(*verify, "--encryption-config", api.encryption_config)

    api.start(config_for(daemon, "--from", api.encryption_config))
    daemon.run("reencrypt", *api.kubeconfig())
    plain, cbc, _, in_the_bytes = look("rewritten.db")
    assert (plain, cbc, in_the_bytes) == (30, 1, True)
    assert "Old plaintext stays" in cli("snapshot", "keys", folder / "rewritten.db").stdout
    api.kill()
    etcd.compact()
    assert look("compacted.db") == (0, 0, True, True)
    daemon.run(
        "scrub", *etcd.flags, "--encryption-config", api.encryption_config, "--data-dir", etcd.folder / "data", code=3
    )
    assert look("clean.db") == (0, 0, False, False)


@pytest.fixture
def machines(new_folder):
    made = []

    def add():
        made.append(node := KubeadmNode(new_folder("node"), len(made) + 1, made[0] if made else None, own_etcd=True))
        node.render(FLAG, MOUNTS)
        return node

    with own_network():
        yield add
        for node in made:
            node.kill()


@pytest.mark.slow
def test_a_whole_cluster_comes_back_on_a_new_machine_with_a_key_that_has_retired(machines):
    old = machines()
    old.plugin.start("--init", command=(*old.inside, COMMAND))
    (old.etc / "enc/encryption.yaml").write_text(old.run("encryption-config").stdout)
    for pod in ("etcd", "kube-apiserver"):
        old.start_pod(pod)
    old.kubectl(
        "create", "clusterrolebinding", "admins", "--clusterrole=cluster-admin", "--group=kubeadm:cluster-admins"
    )
    old.kubectl("create", "secret", "generic", "one", "--from-literal=value=kept")
    run(tool("etcdctl"), "snapshot", "save", old.plugin.folder / "backup.db", env=old.etcdctl_env)
    run("gzip", old.plugin.folder / "backup.db")
    old.run("rotate-keys")
    old.run("key", "retire", "1")
    old.kill()

    new = machines()
    shutil.copy(old.etc / "enc/encryption.yaml", new.etc / "enc")
    keys, restore, finish = blocks("Restore a cluster on new machines")
    options = {"within": new.inside, "env": {"KUBECONFIG": "", "HOME": str(new.folder), "ETCDCTL_API": "3"}}
    shell("systemctl() { :; }\n" + keys + restore, old.plugin.folder, **options)
    # It runs on the defaults, with no config file.
    new.plugin.process = Process([*new.inside, COMMAND, "serve"], new.folder / "daemon.log")
    new.start_pod("etcd")
    new.start_pod("kube-apiserver", wait=False)
    wait_until(new.alive)
    advice = shell(f"{finish.strip()} || [ $? = 3 ]", old.plugin.folder, **options)
    assert "cp-1 is down" in advice
    new.follow(advice, "kubectl delete node")
    assert shell(f"{finish}kmsplugin check", old.plugin.folder, **options).endswith("OK: all is proven.\n")
    assert len(json.loads(shell("kmsplugin status --json", new.folder, **options))["backends"]) == 1
    assert not list((new.folder / "etc/kmsplugin").iterdir())
    assert new.kubectl("get", "secret", "one", "-o", "go-template={{.data.value | base64decode}}") == "kept"
