"""The whole way there and back, under load. `make test-rollout` runs these."""

import json
import shutil

import pytest

from tests.harness.plugin import cli
from tests.harness.processes import unshare, wait_until
from tests.integration.rollout.conftest import old_file
from tests.integration.rollout.test_enable import OURS, at_once, kill_once, needs

pytestmark = [pytest.mark.rollout, pytest.mark.timeout(2400)]


def join(cluster, oldest):
    """As docs/kubeadm.md has it. Until the node has joined, it has no manifest and sees no apiserver's process."""
    node = cluster.prepare(oldest)
    node.manifest.unlink()
    cluster.start_daemon(node)
    kubeconfig = shutil.copy(node.first.etc / "admin.conf", node.folder)
    within = [*unshare("--pid", "--fork", "--mount-proc"), *node.inside]
    done = cli("enable", "--kubeconfig", kubeconfig, "--config", node.plugin.config, within=within, code=3)
    assert "kubeadm join" in done.stdout, done.stdout
    node.manifest.write_text(node.manifest_from_cluster())
    node.start_pod("kube-apiserver")
    node.watch_manifest()
    return node


@pytest.mark.parametrize("oldest", [False, True], ids=["1.34", "1.29"])
def test_three_apiservers_leave_aescbc_take_a_fourth_and_go_back(cluster, oldest):
    one, _, three = nodes = [cluster.add(old_file(), oldest) for _ in range(3)]
    one.kubectl("create", "secret", "generic", "one", "--from-literal=value=the-content")
    one.kubectl("create", "configmap", "one", "--from-literal=value=the-content")

    # All at once, and never two apiservers down together. They stop where the traffic is to begin.
    started = [node.spawn("enable", "--wait", "10m") for node in nodes]

    def all_have_their_flag():
        ready = [node.ready() for node in nodes]
        assert sum(map(bool, ready)) >= 2 or sum(bool(node.ready()) for node in nodes) >= 2
        return all(ready) and all(node.restarts == 1 for node in nodes) and all(node.ready() for node in nodes)

    wait_until(all_have_their_flag, seconds=600, pause=1)
    with cluster.traffic():
        # Whichever node came last has no stage 1, since the others read already.
        early = next(at for at, process in enumerate(started) if "Stage 1" in process.log.read_text())
        kill_once(started.pop(early), "Stage 1")
        kill_once(nodes[early].spawn("enable", "--wait", "10m"), "Stage 2")
        print(*at_once([nodes[early]], "enable"))
        for process in started:
            assert process.popen.wait(600) == 0, process.log.read_text()
            # An apiserver forbids everything while it starts, which is no reason to blame the kubeconfig.
            assert "could not be asked" not in process.log.read_text()
    assert all(cluster.stored(resource).startswith(OURS) for resource in ("secrets", "configmaps"))
    for node in nodes:
        assert node.restarts == 1 and node.manifest.read_text() == node.manifest_from_cluster()
        assert "aescbc" not in (node.etc / "enc/encryption.yaml").read_text()
        assert (node.etc / "enc/encryption.yaml.before-kmsplugin").read_text() == old_file()

    four = join(cluster, oldest)
    with cluster.traffic():
        assert "Stage" not in at_once([four], "enable")[0] and four.restarts == 0
        evidence = json.loads(three.run("check", "--json").stdout)
        print(f"check: all is proven, with {len(evidence['apiservers'])} apiservers")

    # The new node never had aescbc, and must not take the cluster through plaintext.
    going = [node.spawn("disable", "--wait", "10m") for node in nodes]
    for process in going:
        process.wait_until(
            lambda process=process: (
                "run `kmsplugin disable`" in process.log.read_text() or "has not reached" in process.log.read_text()
            ),
            "it waited",
            seconds=300,
        )
    assert "name it with --to" in needs(four, "disable", "--wait", "0s")[1]
    at_once([four], "disable", "--to", one.etc / "enc/encryption.yaml.before-kmsplugin")
    for process in going:
        assert process.popen.wait(600) == 0, process.log.read_text()
    assert cluster.stored().startswith(b"k8s:enc:aescbc:v1:old:")
    assert "identity (plaintext)" not in "".join(process.log.read_text() for process in going)
    for node in cluster.nodes:
        assert "/run/kmsplugin" not in node.manifest.read_text() + node.manifest_from_cluster()
        node.plugin.kill()
        assert "dGhlLWNvbnRlbnQ=" in node.kubectl("get", "secret", "one", "-o", "json")
    print("disable: back under aescbc on all 4")


def test_another_plugin_stays_readable_until_its_data_has_moved(cluster, new_plugin):
    other = new_plugin().start("--init")
    provider = {"kms": {"apiVersion": "v2", "name": "other", "endpoint": f"unix://{other.socket}"}}
    document = json.loads(old_file())
    document["resources"][0]["providers"] = [provider]
    node = cluster.prepare()
    (node.etc / "enc/encryption.yaml").write_text(json.dumps(document))
    flags = {"encryption-provider-config": "/etc/kubernetes/enc/encryption.yaml"}
    node.render(flags, ["/etc/kubernetes/enc", str(other.folder)])
    node.start_pod("etcd")
    node.start_pod("kube-apiserver")
    node.watch_manifest()
    node.upload_config()
    cluster.start_daemon(node)
    node.kubectl("create", "secret", "generic", "one", "--from-literal=value=the-content")
    at_once([node], "enable")
    assert cluster.stored().startswith(OURS)
    other.kill()
    node.run("check")
    assert "the plugin of kms:v2:other" in needs(node, "disable", "--wait", "0s")[1]
    at_once([node], "disable", "--plaintext")
    assert b"the-content" in cluster.stored() and "encryption-provider" not in node.manifest.read_text()
