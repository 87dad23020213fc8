"""On a control-plane node, the commands find the cluster by themselves."""

import json
import shutil

import pytest

from tests.harness.kubeadm import KubeadmNode, own_network
from tests.harness.plugin import COMMAND
from tests.harness.processes import ROOT, wait_until

FILE = "/etc/kubernetes/enc/encryption.yaml"
FLAG, MOUNTS = {"encryption-provider-config": FILE}, ("/etc/kubernetes/enc", "/run/kmsplugin")


@pytest.fixture
def new_node(new_folder):
    nodes = []

    def add():
        nodes.append(node := KubeadmNode(new_folder("node"), len(nodes) + 1, nodes[0] if nodes else None))
        if nodes[1:]:
            shutil.copy(nodes[0].plugin.keyring, node.plugin.keyring)
        node.plugin.start("--init", command=(*node.inside, COMMAND))
        (node.etc / "enc/encryption.yaml").write_text(node.run("encryption-config", "--resource", "*.").stdout)
        return node

    with own_network():
        yield add
        for node in nodes:
            node.kill()


@pytest.mark.slow
def test_on_kubeadm_nodes_no_command_needs_a_flag(new_node):
    one, two = new_node(), new_node()
    one.start_pod("etcd")
    for node in (one, two):
        node.render(FLAG, MOUNTS)
        node.start_pod("kube-apiserver")
    one.kubectl(
        "create", "clusterrolebinding", "admins", "--clusterrole=cluster-admin", "--group=kubeadm:cluster-admins"
    )
    one.kubectl("create", "secret", "generic", "one")
    wait_until(lambda: two.address in one.kubectl("get", "endpointslice", "kubernetes"))

    done = one.run("check", "--json")
    for found in ("etcd at https://127.0.0.1:2379 in /etc/kubernetes/manifests/", FILE, "/etc/kubernetes/admin.conf"):
        assert found in done.stderr
    evidence = json.loads(done.stdout)
    servers = [(each["name"], each["address"], each["this_node"]) for each in evidence["apiservers"]]
    assert servers == [("cp-1", "https://192.0.2.1:6443", True), ("cp-2", "https://192.0.2.2:6443", False)]
    assert evidence["host"] == "cp-1" and evidence["etcd"][0]["revision"] > 1 and evidence["etcd"][0]["cluster_id"]
    assert evidence["key_ids"] == {one.plugin.status().key_id: sum(row["objects"] for row in evidence["resources"])}
    assert {each["status"] for each in evidence["findings"]} == {"proven"} and evidence["time"] and evidence["version"]
    uid = one.kubectl("get", "namespace", "kube-system", "-o", "jsonpath={.metadata.uid}")
    assert evidence["cluster"] == {"uid": uid, "name": one.kubectl("config", "get-clusters").split()[1]}
    key = evidence["key"]
    assert (key["backend"], key["algorithms"]["backend"]) == ("local", "AES-256-GCM") and 0 <= key["age_seconds"] < 900
    assert key["recovery_covers_all"] == ("+r" in evidence["key_id"])
    assert "0 failures, 0 warnings" in two.run("doctor").stdout

    # A rotation on several nodes, as the docs give it.
    one.run("key", "rotate", "--stage")
    shutil.copy(one.plugin.keyring, two.plugin.keyring)
    assert "run `kmsplugin check` on both nodes" in one.run("check", code=1).stdout
    two.run("check")
    one.run("check")
    for node in (one, two):
        node.run("key", "activate")
    assert {"secrets", "configmaps"} <= {
        row["resource"]
        for row in json.loads(two.run("reencrypt", "--all", "--json").stdout)["verification"]["resources"]
    }
    assert "was not seen" not in one.run("key", "retire", "1").stderr
    assert "unproven" not in one.run("verify", "--all").stdout

    # The least rights that we ship are enough, and let their holder read no Secret.
    one.kubectl("delete", "lease", "-n", "kube-system", "kmsplugin")
    one.kubectl("apply", "-f", ROOT / "deploy/rbac-check.yaml")
    one.kubectl("create", "serviceaccount", "auditor")
    for binding in ("clusterrolebinding", "rolebinding -n default", "rolebinding -n kube-system"):
        one.kubectl("set", "subject", *binding.split(), "kmsplugin-check", "--serviceaccount=default:auditor")
    kubeconfig = json.loads(one.kubectl("config", "view", "--raw", "-o", "json"))
    kubeconfig["users"][0]["user"] = {"token": one.kubectl("create", "token", "auditor").strip()}
    (one.folder / "auditor").write_text(json.dumps(kubeconfig))
    assert "Could not record" not in one.run("check", "--kubeconfig", one.folder / "auditor").stderr
    assert "right to list secrets" in one.run("reencrypt", "--kubeconfig", one.folder / "auditor", code=1).stderr


@pytest.mark.slow
def test_doctor_checks_the_manifests_flag_and_mounts(new_node):
    node = new_node()
    # No pod runs here, which is the first thing that it says.
    assert node.run("doctor", code=1).stdout.startswith("failure   etcd: cannot read etcd")
    assert "has no --encryption-provider-config" in node.run("doctor", code=1).stdout
    node.run("doctor", "--encryption-config", FILE, code=1)
    for volumes, problem in (
        (MOUNTS[1:], f"does not mount {FILE}"),
        (MOUNTS[:1], "does not mount /run/kmsplugin, so the apiserver cannot reach the socket"),
        ((MOUNTS[0], "/run/kmsplugin/kms.sock"), "mounts the socket itself"),
    ):
        node.render(FLAG, volumes)
        assert problem in node.run("doctor", code=1).stdout
    node.render(FLAG, MOUNTS)
    assert "has the flag, and sees its files" in node.run("doctor", code=1).stdout
    assert (
        "not kube-apiserver's manifest"
        in node.run("doctor", "--apiserver-manifest", node.etc / "manifests/etcd.yaml", code=1).stdout
    )
