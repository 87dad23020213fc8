"""Clusters that work this minute, and would lose data at the next event. Each fix that is printed is then run."""

import json

import msgspec
import pytest

from kmsplugin.tool.kube import apiservers, records
from kmsplugin.tool.kube.leases import LEASES
from tests.harness.cluster import follow
from tests.harness.kube import SECRETS, contents
from tests.harness.plugin import COMMAND
from tests.harness.processes import Process, wait_until
from tests.integration.cluster.test_apiserver import config_for

BOTH = ("--resource", "secrets", "--resource", "configmaps")
METRICS = [
    value
    for name, value in vars(apiservers).items()
    if name != "_DISABLED" and isinstance(value, str) and value in apiservers._METRICS
]


def test_a_local_key_does_not_change_while_another_node_lacks_it_or_is_down(new_cluster, new_plugin, etcd):
    one, two = new_cluster(2, config_for)
    one.api.add_secret("one")
    before = one.plugin.keyring.read_bytes()
    for reach in (one.reach, ()):
        assert "`kmsplugin rotate-keys` on each" in one.plugin.run("key", "rotate", *reach, code=1).stderr
    assert one.plugin.keyring.read_bytes() == before
    one.plugin.run("key", "rotate", "--stage")
    assert "cp-2 is not known to have local:v2" in one.run("key", "activate", code=1).stderr
    two.check(code=None)
    assert "cp-2 lacked local:v2" in one.run("key", "activate", code=1).stderr

    # As while this node's apiserver restarts, with a kubeconfig that is no longer accepted.
    before, expired = one.plugin.keyring.read_bytes(), {"KUBECONFIG": str(one.api.kubeconfig("expired")[1])}
    for command in ("rotate", "activate"):
        assert "cannot see that cluster" in one.plugin.run("key", command, env=expired, off_node=True, code=1).stderr
    assert "cannot see that cluster" in one.plugin.run("key", "activate", code=1).stderr
    assert one.plugin.keyring.read_bytes() == before

    # A node that was rebuilt, and has only a kubeconfig so far.
    rebuilt = new_plugin()
    refusal = rebuilt.run("key", "init", *one.api.kubeconfig(), code=1).stderr
    rebuilt_follows = {"config": rebuilt.config, "fill": {"BACKUP": one.plugin.keyring}}
    assert "this cluster has a key already" in refusal and "Added local:v1" in follow(
        refusal, "key import", **rebuilt_follows
    )

    two.api.kill()
    one.api.send(
        "POST", "/api/v1/nodes", {"metadata": {"name": "cp-2", "labels": {"node-role.kubernetes.io/control-plane": ""}}}
    )
    one.api.send(
        "POST", "/api/v1/nodes", {"metadata": {"name": "cp-1", "labels": {"node-role.kubernetes.io/control-plane": ""}}}
    )
    (lease,) = one.api.send("GET", f"{LEASES}?labelSelector=kubernetes.io/hostname=cp-2")["items"]
    one.api.send(
        "PATCH", f"{LEASES}/{lease['metadata']['name']}", {"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}}
    )
    timer = ("rotate-keys", "--all", "--if-older-than", "0s", *one.api.kubeconfig())
    assert "no recovery key" in one.plugin.run(*timer, code=1).stderr
    assert "the apiserver of cp-2 is down" in one.run("rotate-keys", "--wait", "0s", within=one.inside, code=3).stdout
    assert "the apiserver of cp-2 is down" in one.run("key", "activate", code=1).stderr
    # An hour later, its Lease is gone too.
    one.api.send("DELETE", f"{LEASES}/{lease['metadata']['name']}")
    one.run("key", "activate", "--force")
    one.plugin.run("reencrypt", *one.api.kubeconfig())
    assert "the apiserver of cp-2 is down" in one.run("key", "retire", "1", code=1).stderr
    found = one.check(code=1)
    assert found.startswith("unproven: the apiserver of cp-2 is down") and "\n" not in found
    one.follow(found, "kubectl delete node")
    one.check()
    assert "cannot see that cluster" in one.plugin.run("key", "retire", "1", code=1).stderr
    one.run("key", "retire", "1")
    # On a machine with no sign of a cluster, nothing is in the way.
    one.plugin.run("key", "rotate", off_node=True)


def test_a_record_from_before_an_apiserver_had_its_lease_hides_no_later_one(new_cluster):
    one, two = new_cluster(2, config_for)
    two.check(code=None)
    (record,) = records.decode(one.api.send("GET", f"{LEASES}/kmsplugin")["metadata"]["annotations"]).nodes
    # Annotations come in the order of their names, so one of these is read before the true record.
    for number in range(20):
        stale = msgspec.structs.replace(record, host=f"https://192.0.2.{number}:6443", time=record.time - 60)
        one.api.send("PATCH", f"{LEASES}/kmsplugin", {"metadata": {"annotations": records.encode(stale)}})
    one.plugin.run("key", "rotate", "--stage")
    two.plugin.run("key", "import", one.plugin.keyring)
    two.check(code=None)
    one.run("key", "activate")


@pytest.mark.parametrize(
    "off",
    [
        pytest.param(each, marks=() if each == "apiserver_storage_objects" else pytest.mark.rollout)
        for each in (*METRICS, "apiserver_storage_objects,apiserver_resource_objects")
    ],
)
def test_with_a_metric_turned_off_no_key_in_use_retires_and_no_check_passes(new_cluster, etcd, new_etcd, off):
    second = new_etcd(beside=etcd)
    second.plant_secrets(["planted"])
    flags = f"--etcd-servers-overrides=/secrets#{second.url}", f"--disabled-metrics={off}"
    (node,) = new_cluster(1, lambda plugin: config_for(plugin, *BOTH), *flags)
    node.api.add_secret("one")
    node.run("key", "rotate")
    retire = ("key", "retire", "1", "--wait", "0s", *etcd.flags)
    node.run(*retire, code=1)
    # An apiserver counts its objects as it starts, and writes under the new key from then on.
    node.api.start()
    node.api.kubectl("annotate", "configmaps", "--all", "--all-namespaces", "rewritten=yes")
    for reach in (node.reach, ()):
        assert "another etcd" in node.plugin.run(*retire, *reach, off_node=True, code=1).stderr
    check = ("check", *etcd.flags, "--encryption-config", node.api.encryption_config)
    assert "another etcd" in node.run(*check, off_node=True, code=1).stdout


def test_one_clusters_key_does_not_retire_on_the_word_of_another(new_cluster, new_plugin, etcd):
    (staging,) = new_cluster(1, config_for)
    staging.api.add_secret("one")
    production = new_plugin().start("--init")
    production.run("key", "rotate", "--force")
    shell = etcd.env | {"KUBECONFIG": str(staging.reach[1])}
    # The second is on one of staging's own nodes, where the usual socket is that of staging's daemon.
    for flags, off_node in (((), True), (("--socket", staging.plugin.socket), False)):
        refusal = production.run("key", "retire", "1", "--wait", "0s", *flags, env=shell, off_node=off_node, code=1)
        assert "it may be another cluster" in refusal.stderr
    assert len(production.json("key", "list")["backends"][0]["keys"]) == 2


@pytest.mark.slow
def test_a_rotation_names_what_it_left_and_a_restored_node_is_not_told_to_go_back(new_cluster, plugin):
    plugin.run("key", "init")
    (plugin.folder / "keyring.recovery.pem").unlink()
    (node,) = new_cluster(1, lambda plugin: config_for(plugin, *BOTH), backend=plugin.local)
    node.api.add_secret("one")
    done = node.run("rotate-keys", "--resource", "secrets").stdout
    assert "possibly still under an old key: configmaps." in done
    node.follow(done, "reencrypt --all")
    node.check()

    keyring = json.loads(plugin.keyring.read_text())
    plugin.keyring.write_text(json.dumps(keyring | {"active": 1}))
    found = node.check(code=1)
    assert "an old key" not in found and "reencrypt" not in found
    assert "key activate 2" in node.run("rotate-keys", "--all", "--if-older-than", "90d", code=1).stderr
    node.follow(found, "key activate 2")
    wait_until(lambda: not node.check(code=None), pause=3)


@pytest.mark.slow
def test_what_the_api_cannot_write_gets_a_way_out(new_cluster, etcd):
    resources = (f"--resource={name}" for name in ("secrets", "tokens.example.com", "configmap", "later.example.org"))
    (node,) = new_cluster(1, lambda plugin: config_for(plugin, *resources))
    found = node.run("check", code=1).stdout
    assert "matches nothing, so configmaps is not encrypted" in found and "names later.example.org" in found
    node.api.start(config_for(node.plugin, "--resource=secrets", "--resource=tokens.example.com"))
    node.api.add_token_crd()
    node.api.add_token("unserved")
    node.api.add_namespace("gone")
    node.api.add_secret("orphan", "gone")
    etcd.ctl("del", "/registry/namespaces/gone")
    patch = '[{"op": "replace", "path": "/spec/versions/0/served", "value": false}]'
    node.api.kubectl("patch", "crd", "tokens.example.com", "--type=json", "-p", patch)
    rotation = node.run("rotate-keys", "--all", code=1).stdout
    for advice in (rotation, node.check(code=1), node.run("key", "retire", "1", code=1).stderr):
        assert "kubectl create namespace gone" in advice and "does not serve tokens.example.com" in advice
    for command in ("kubectl create namespace", "etcdctl del", "reencrypt --resource secrets"):
        node.follow(advice, command)
    node.run("key", "retire", "1")
    assert node.api.secrets("gone") == contents("orphan")


@pytest.mark.slow
def test_a_rewrite_does_not_fill_etcd(daemon, new_etcd, new_apiserver):
    etcd = new_etcd(flags=[f"--quota-backend-bytes={32 << 20}"])
    api = new_apiserver(config_for(daemon), "--etcd-compaction-interval=0", etcd=etcd)

    def fill(names):
        for name in names:
            api.send(
                "POST", SECRETS.format("default"), {"metadata": {"name": f"s{name}"}, "data": {"v": "QUFB" * 66_000}}
            )

    def dry_run(code=0):
        return daemon.run("rotate-keys", *api.kubeconfig(), "--dry-run", code=code).stderr

    fill(range(10))
    assert "leaves room for the rewrite" in dry_run()
    fill(range(10, 92))
    assert "would pause for compactions" in dry_run()
    rotation = Process(
        [COMMAND, "rotate-keys", "--config", daemon.config, *api.kubeconfig()], daemon.folder / "rotate.log"
    )
    rotation.wait_until(lambda: "no room for more" in rotation.tail(), "it paused")
    api.add_configmap("the-cluster-can-still-write")
    assert "leaves no room" in dry_run(code=1)
    wait_until(lambda: etcd.compact() or rotation.popen.poll() is not None, pause=1)
    assert rotation.popen.returncode == 0 and not etcd.ctl("alarm", "list").strip()
