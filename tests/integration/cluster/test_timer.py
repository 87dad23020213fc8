"""`rotate-keys --if-older-than` and `check --metrics-file`, as the timers run them on every node."""

import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kmsplugin.tool import main
from kmsplugin.tool.actions.rotate.change import Rotation
from kmsplugin.tool.kube import lock
from kmsplugin.tool.kube.client import Kube
from kmsplugin.tool.kube.kubeconfig import KubeAccess
from kmsplugin.tool.kube.leases import LEASES
from kmsplugin.tool.kube.lock import ClusterLock, LockHeld, Turn
from tests.harness.plugin import COMMAND
from tests.harness.processes import ROOT, Process, run, tool, unshare, wait_until
from tests.integration.cluster.test_apiserver import config_for


def backdate(transit, days):
    """Vault restores a key with whatever times its backup has."""
    vault, then = transit.vault, int(time.time()) - days * 86400
    vault.write(f"{transit.path}/config", exportable=True, allow_plaintext_backup=True)
    backup = json.loads(base64.b64decode(vault.read(f"{transit.mount}/backup/{transit.name}")["backup"]))
    backup["policy"] |= {"exportable": False, "allow_plaintext_backup": False}
    backup["policy"]["keys"]["1"] |= {"creation_time": then, "time": datetime.fromtimestamp(then, UTC).isoformat()}
    text = base64.b64encode(json.dumps(backup).encode()).decode()
    vault.write(f"{transit.mount}/restore/{transit.name}", backup=text, force=True)


@pytest.mark.slow
def test_two_nodes_rotate_once_under_their_own_login_and_follow_vaults_own_rotation(transit, new_cluster, etcd):
    backdate(transit, 91)
    login = {"method": "token", "token_file": transit.operator()[1]}
    one, two = nodes = new_cluster(2, config_for, backend=transit.backend(operator_auth=login))
    one.api.add_secret("one")
    one.api.kubectl("apply", "-f", ROOT / "deploy/rbac-cluster.yaml")
    one.api.kubectl("create", "clusterrolebinding", "timer", "--clusterrole=kmsplugin-operator", "--user=operator")

    def timer(node, age="90d"):
        named = [*unshare("--uts"), "sh", "-c", f'hostname cp-{nodes.index(node) + 1} && exec "$@"', "sh"]
        reach = (*node.api.kubeconfig("operator"), "--server", one.api.url, "--server", two.api.url, *etcd.flags)
        result = node.plugin.json("rotate-keys", "--if-older-than", age, *reach, within=named)
        assert result["verification"]["resources"][0]["active"] == 1
        return result["rotated"], result["resources"][0]["rewritten"]

    def newest():
        return transit.vault.read(transit.path)["latest_version"]

    assert timer(one, "92d") == (False, 0) and newest() == 1

    # Due for both at the start, and no longer for the one that has to wait for its turn.
    with ThreadPoolExecutor() as pool:
        rotated, rewritten = zip(*pool.map(timer, nodes), strict=True)
    # Either may be the first to get the turn for the rewrite.
    assert sorted(rotated) == [False, True] and sum(rewritten) == 1 and newest() == 2

    transit.rotate()
    assert timer(two) == (False, 1) and newest() == 3
    assert b":v3:" in etcd.values("/registry/secrets/")["/registry/secrets/default/one"]


def test_one_of_many_gets_the_turn_and_a_failed_ones_claim_lapses(daemon, new_apiserver, monkeypatch):
    kube = Kube(KubeAccess(new_apiserver(config_for(daemon)).kubeconfig()[1]))

    def enter(number):
        try:
            (turn := ClusterLock(kube, f"cp-{number}").hold(Turn("restarting", lasting=True))).__enter__()
        except LockHeld:
            return None
        return turn

    with ThreadPoolExecutor(6) as pool:
        (held,) = filter(None, pool.map(enter, range(6)))
    held.__exit__(None, None, None)

    with (
        ClusterLock(kube, "a").hold(Turn("loading", shared=True)),
        ClusterLock(kube, "b").hold(Turn("loading", shared=True)),
        pytest.raises(LockHeld, match="is loading"),
    ):
        ClusterLock(kube, "c").hold(Turn("unloading", shared=True)).__enter__()

    monkeypatch.setattr(lock, "_LIFE", 6)
    with pytest.raises(ZeroDivisionError), ClusterLock(kube, "a").hold(Turn("restarting", lasting=True)):
        raise ZeroDivisionError
    assert not enter(1)
    wait_until(lambda: not ClusterLock(kube, "b").other_holders(), pause=0.5)


def test_three_runs_at_once_on_one_host_make_one_key(new_cluster, transit, vault):
    backdate(transit, 1)
    (node,) = new_cluster(1, config_for, backend=transit.backend())
    node.api.add_secret("one")
    timer = ("rotate-keys", "--all", "--if-older-than", "30s", *transit.operator(), *node.reach)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: node.plugin.json(*timer), range(3)))
    assert sorted(result["rotated"] for result in results) == [False, False, True]
    assert vault.read(transit.path)["latest_version"] == 2


def test_a_run_goes_on_with_a_key_that_is_added_between_its_survey_and_its_trial(
    new_cluster, transit, vault, etcd, monkeypatch, capfd
):
    (node,) = new_cluster(1, config_for, backend=transit.backend())
    node.api.add_secret("one")
    scan = Rotation.scan

    def scan_after_another_run(rotation, state):
        if vault.read(transit.path)["latest_version"] == 1:
            transit.rotate()
        return scan(rotation, state)

    monkeypatch.setattr(Rotation, "scan", scan_after_another_run)
    words = ("rotate-keys", "--config", node.plugin.config, *transit.operator(), *node.reach)
    code, said = main.run([str(word) for word in words]), capfd.readouterr().err
    assert code == 0 and "has been added since this command began" in said, said
    assert vault.read(transit.path)["latest_version"] == 2
    assert b":v2:" in etcd.values("/registry/secrets/")["/registry/secrets/default/one"]


def test_every_change_of_a_key_waits_for_the_lock_and_a_holder_that_loses_it_stops(new_cluster, etcd, folder):
    (node,) = new_cluster(1, config_for)
    node.run("key", "rotate", "--stage")
    before, kube = node.plugin.keyring.read_bytes(), Kube(KubeAccess(node.api.kubeconfig()[1]))

    def start(*words):
        return Process([COMMAND, *words, "--config", node.plugin.config, *node.reach], folder / "-".join(words))

    with ClusterLock(kube).hold(Turn("restoring")):
        for words in (("rotate-keys",), ("reencrypt",), ("key", "rotate"), ("key", "activate"), ("key", "init")):
            process = start(*words)
            process.wait_until(lambda process=process: "is restoring" in process.tail(), "it waited")
            process.kill()
    assert node.plugin.keyring.read_bytes() == before

    etcd.plant_secrets([f"s{number}" for number in range(200)])
    slow = start("reencrypt", "--qps", "5")
    slow.wait_until(ClusterLock(kube).other_holders, "it took the lock")
    node.api.send("PATCH", f"{LEASES}/kmsplugin", {"metadata": {"annotations": None}})
    assert slow.popen.wait(60) == 1 and "has lost the cluster's lock" in slow.tail()
    assert any(value.startswith(b"{") for value in etcd.values("/registry/secrets/").values())


@pytest.mark.slow
def test_a_run_that_is_not_due_proves_that_it_could_rotate(plugin, new_cluster, transit, vault, softhsm):
    (node,) = new_cluster(1, config_for, backend=transit.backend())
    timer, dry_run = ("rotate-keys", "--if-older-than", "90d"), ("rotate-keys", "--dry-run")
    for command in (timer, (*timer, "--dry-run"), dry_run):
        assert f"may not update {transit.path}/rotate" in node.run(*command, code=1).stderr
        node.run(*command, *transit.operator())
    assert vault.read(transit.path)["latest_version"] == 1
    vault.write(f"{transit.path}/config", auto_rotate_period="720h")
    node.run(*timer)

    node.plugin.configure(node.plugin.local).run("key", "init", "--no-recovery-key")
    node.plugin.reload(node.plugin.local, transit.backend())
    node.run(*dry_run)
    folder = node.plugin.folder
    read_only = [*unshare("--mount"), "sh", "-c", f'mount --bind -o ro {folder} {folder} && exec "$@"', "sh"]
    assert "Read-only file system" in node.run(*dry_run, within=read_only, code=1).stderr

    softhsm.make_aes("kek")
    node.plugin.reload(softhsm.backend(), node.plugin.local, transit.backend())
    node.run(*dry_run)


@pytest.mark.slow
def test_check_leaves_its_verdict_for_node_exporter_even_when_it_cannot_run(new_cluster, etcd, folder):
    (node,) = new_cluster(1, config_for)
    node.api.add_secret("one")
    file = folder / "kmsplugin.prom"

    def written(code):
        node.run("check", "--metrics-file", file, code=code)
        run(tool("promtool"), "check", "metrics", input=file.read_text())
        assert file.stat().st_mode & 0o777 == 0o644
        samples = (each for family in text_string_to_metric_families(file.read_text()) for each in family.samples)
        return {each.labels.get("state", each.name.removeprefix("kmsplugin_check_")): each.value for each in samples}

    found = written(0)
    assert (found["ok"], found["active"], found["plaintext"]) == (1, 1, 0) and abs(
        found["timestamp_seconds"] - time.time()
    ) < 60
    etcd.plant_secrets(["plain"])
    node.run("key", "rotate")
    etcd.store("/registry/secrets/default/lost", node.plugin.encrypt(), key_id="local:v9:0000000000000000")
    found = written(1)
    assert [found[name] for name in ("ok", "plaintext", "old", "unopenable")] == [0, 1, 2, 1]
    etcd.process.kill()
    assert written(1).keys() == {"ok", "timestamp_seconds"}
