"""`rotate-keys` on three nodes that each have a keyring. `make test-rollout` runs most of these."""

import base64
import contextlib
import itertools
import json
import re
import shutil
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from kmsplugin.daemon.backends.local import keyring
from kmsplugin.daemon.backends.local.keyring import Entry
from kmsplugin.tool.kube import rotation_records
from kmsplugin.tool.kube.leases import LEASES
from tests.harness.cluster import Node
from tests.harness.kube import SECRETS, content
from tests.harness.plugin import cli
from tests.harness.processes import ROOT, wait_until
from tests.integration.cluster.test_apiserver import config_for
from tests.integration.rollout.test_enable import at_once, kill_once

long_test = pytest.mark.timeout(1500)


@pytest.fixture
def nodes(new_cluster, folder):
    public_key = cli("recovery-key", folder / "recovery.pem").stdout.strip()

    def file_for(plugin):
        plugin.reload(recovery_public_key=public_key)
        return config_for(plugin, "--resource", "secrets", "--resource", "configmaps")

    made = new_cluster(3, file_for)
    made[0].api.add_secret("one")
    made[0].api.add_configmap("one")
    return made


def step(node, *flags, code=3):
    """One run that waits for nothing. Returns all that it said."""
    done = node.run("rotate-keys", "--wait", "0s", *flags, within=node.inside, code=code)
    return done.stdout + done.stderr


def keys(node):
    (backend,) = node.plugin.json("status")["backends"]
    return {key["version"]: key["id"] for key in backend["keys"]}


def active(node):
    return int(re.search(r":v(\d+):", node.plugin.status().key_id)[1])


def records(node):
    annotations = node.api.send("GET", f"{LEASES}/kmsplugin")["metadata"].get("annotations", {})
    return {name: text for name, text in annotations.items() if name.startswith("v1.rotation.")}


def put_records(node, annotations):
    node.api.send("PATCH", f"{LEASES}/kmsplugin", {"metadata": {"annotations": annotations}})


def assert_rotated(nodes, version):
    first, held = nodes[0], [keys(node) for node in nodes]
    (new,) = {each[version] for each in held}
    assert {*map(active, nodes), *map(max, held)} == {version}
    assert not records(first) and not any(node.memory.files() for node in nodes)
    for resource in ("secrets", "configmaps"):
        assert all(new.encode() in value for value in first.api.etcd.values(f"/registry/{resource}/").values())
    assert all(node.api.secrets()["one"] == content("one") for node in nodes)


def switch_off(node):
    node.plugin.kill()
    node.api.kill()
    node.memory.clear()


def switch_on(node):
    node.plugin.start()
    node.api.start()


@contextlib.contextmanager
def traffic(nodes):
    """Writes a Secret through each apiserver in turn, and reads it through all. No request may fail."""
    done, replies, path = threading.Event(), [], SECRETS.format("default")

    def work():
        for writer in itertools.cycle(nodes):
            if done.wait(1):
                return
            body = {"metadata": {"generateName": "load-"}, "stringData": {"value": "x"}}
            replies.append(reply := writer.api.request("POST", path, body))
            name = reply.json()["metadata"].get("name")
            replies.extend(node.api.request("GET", f"{path}/{name}") for node in nodes)

    (thread := threading.Thread(target=work)).start()
    try:
        yield
    finally:
        ran_to_the_end = thread.is_alive()
        done.set()
        thread.join()
    assert ran_to_the_end and replies and [reply.text for reply in replies if not reply.ok] == []


@pytest.mark.first
def test_three_timers_end_a_due_rotation_and_etcd_never_has_the_key(nodes, etcd, folder):
    unit = (ROOT / "systemd/kmsplugin-rotate.service").read_text()
    timer = re.search("^ExecStart=\\S+ (.*)", unit, re.MULTILINE)[1].replace("${ROTATE_AFTER}", "{}")
    assert "\nSuccessExitStatus=3\n" in unit
    one, two, three = nodes
    with traffic(nodes):
        runs = [three.spawn(*timer.format("1s").split())]
        runs[0].wait_until(lambda: "cp-1 has not joined" in runs[0].tail(), "it named a node")
        (file,) = three.memory.files()
        one_time_key = json.loads(file.read_text())["secret"]
        assert file.stat().st_mode & 0o777 == 0o600
        # These two join, although the key is not due by their own setting.
        runs += [node.spawn(*timer.format("90d").split()) for node in (one, two)]
        for run in runs:
            assert run.popen.wait(300) == 0, run.log.read_text()
    assert_rotated(nodes, 2)

    etcd.ctl("snapshot", "save", folder / "snapshot.db")
    kept = [folder / "snapshot.db", *(etcd.folder / "data").rglob("*.wal"), *(run.log for run in runs)]
    everything = b"".join(path.read_bytes() for path in kept)
    assert b"mlkem768x25519:" in everything
    for secret in (json.loads(one.plugin.keyring.read_text())["keys"][1]["key"], one_time_key):
        raw = base64.b64decode(secret)
        assert not any(form in everything for form in (raw, secret.encode(), raw.hex().encode()))


@pytest.mark.rollout
@long_test
def test_in_any_order_and_begun_twice_at_once_it_makes_one_key_on_sealed_and_plain_nodes(nodes, new_swtpm):
    one, two, three = nodes
    for node in (one, two):
        node.plugin.env = new_swtpm().env
        node.plugin.restart().run("key", "seal")
    before = one.plugin.keyring.read_bytes()
    assert "Dry run" in step(one, "--dry-run", code=0) and not list(one.plugin.folder.glob("*.rotation.json"))
    assert "not on a tmpfs" in on_disk(three) and one.plugin.keyring.read_bytes() == before

    for run in [node.spawn("rotate-keys", "--wait", "5s") for node in (two, three)]:
        assert run.popen.wait(100) == 3 and "on cp-1" in run.log.read_text()
    waiting = json.loads(two.run("rotate-keys", "--json", within=two.inside, code=3).stdout)
    assert (waiting["stage"], [each["about"] for each in waiting["findings"]]) == (1, [["cp-1"]])
    assert "cp-2 does not hold" in step(one)
    assert "finish it with `kmsplugin rotate-keys`" in two.run("key", "rotate", "--stage", code=1).stderr
    assert "cp-2 does not hold" in step(three) and [active(node) for node in nodes] == [1, 1, 1]
    assert "cp-1 does not encrypt" in step(two)
    step(one)
    three.run("rotate-keys", within=three.inside)
    # Their last runs ended with 3, so the operator runs them again.
    assert all("makes no further key" in step(node, code=0) for node in (one, two))
    assert_rotated(nodes, 2)
    new_key = json.loads(three.plugin.keyring.read_text())["keys"][1]["key"].encode()
    for node in (one, two):
        assert b"sealed" in node.plugin.keyring.read_bytes()
        assert not [path for path in node.plugin.folder.iterdir() if path.is_file() and new_key in path.read_bytes()]
    assert "Stage 1" in step(one)


def on_disk(node):
    """What a run says where the folder for its one-time key is on a disk."""
    (disk := node.plugin.folder / "disk").mkdir()
    within = [*node.inside, "sh", "-c", f'mount --bind {disk} /run/kmsplugin-rotation && exec "$@"', "sh"]
    return node.run("rotate-keys", within=within, code=1).stderr


@pytest.mark.rollout
@long_test
@pytest.mark.parametrize("stages", [(1, 2, 3), (4, 5)], ids=str)
def test_a_node_that_reboots_at_any_stage_is_waited_for_and_no_request_fails_on_the_others(nodes, stages):
    for version, stage in enumerate(stages, 2):
        victim = nodes[0] if stage == 2 else nodes[1]
        others = [node for node in nodes if node is not victim]
        with traffic(others):
            if stage == 5:
                # Whichever node comes first does that stage, so only this one may still be running.
                for node in (*nodes, nodes[0], others[1], victim, nodes[0], others[1]):
                    step(node)
            runs = [node.spawn("rotate-keys", "--wait", "10m") for node in others if stage != 5]
            kill_once(victim.spawn("rotate-keys", "--wait", "10m"), f"Stage {stage}:")
            switch_off(victim)
            if stage < 3:
                runs[0].wait_until(lambda: victim.api.host in runs[0].tail(), "it named the node")  # noqa: B023
                assert [active(node) for node in others] == [version - 1] * 2
            switch_on(victim)
            at_once(nodes if stage == 5 else [victim], "rotate-keys")
            for run in runs:
                assert run.popen.wait(300) == 0, run.log.read_text()
        assert_rotated(nodes, version)


@pytest.mark.rollout
@long_test
def test_a_node_is_added_midway_and_the_one_that_made_the_key_is_removed(nodes, new_plugin, new_apiserver):
    one, two, three = nodes
    for node in (two, three, one, two):
        step(node)
    plugin = new_plugin().configure(recovery_public_key=one.plugin.settings["recovery_public_key"])
    shutil.copy(three.plugin.keyring, plugin.keyring)
    file = config_for(plugin.start(), "--resource", "secrets", "--resource", "configmaps")
    nodes.append(four := Node(plugin, new_apiserver(file, host="cp-4"), nodes))
    assert "cp-4 does not hold" in step(three) and active(three) == 1

    switch_off(one)
    advice = wait_until(lambda: "is down" in (said := step(two)) and said, seconds=120, pause=5)
    two.follow(advice, "kubectl delete node")
    nodes.remove(one)
    at_once([two, three, four], "rotate-keys")
    assert_rotated(nodes, 2)


@pytest.mark.rollout
@long_test
@pytest.mark.parametrize("restart", [True, False], ids=["with the apiservers", "under running apiservers"])
def test_a_restore_of_etcd_to_the_middle_gives_no_two_keys_one_version(nodes, etcd, folder, restart):
    one, two, three = nodes
    for node in (two, three):
        step(node)
    etcd.ctl("snapshot", "save", folder / "middle.db")
    step(one)
    step(two)
    made = keys(two)[2]
    etcd.restore(folder / "middle.db")
    for node in nodes if restart else ():
        node.api.start()
    wait_until(lambda: all(node.api.ready() for node in nodes))
    step(three)
    assert max(keys(three)) == 1
    at_once(nodes, "rotate-keys")
    assert_rotated(nodes, 2)
    assert keys(three)[2] == made


@pytest.mark.rollout
@long_test
def test_it_can_be_given_up_and_no_record_that_is_not_of_this_rotation_counts(nodes):
    one, two, three = nodes
    for node in (two, three, one):
        step(node)
    abandoned, waiting = records(one), two.spawn("rotate-keys", "--wait", "5m")
    waiting.wait_until(lambda: "cp-3 does not hold" in waiting.tail(), "it waited")
    # A key that cp-3 staged now would have the version of the one that the others hold.
    refusal = three.run("key", "rotate", "--stage", code=1).stderr
    assert "`kmsplugin rotate-keys --give-up`" in step(one)
    assert "Gave the rotation up" in three.follow(refusal, "--give-up", within=three.inside)
    assert waiting.popen.wait(60) == 1 and "was given up" in waiting.tail()
    assert [(active(node), max(keys(node))) for node in nodes] == [(1, 2), (1, 2), (1, 1)] and not records(one)

    step(two)
    step(three)
    genuine, name = records(one), rotation_records.name_for("cp-3")
    ring = keyring.decode(one.plugin.keyring.read_bytes(), Path())
    record, stranger = rotation_records.decode(name, genuine[name], ring.by_id), Entry.generate(1)
    forgeries = {
        "it was altered": genuine[name].replace("cp-3", "cp-9"),
        "it is from an earlier rotation": abandoned[name],
        "it is from another cluster": rotation_records.encode(replace(record, cluster="other"), ring.entries[0]),
        "it is from another keyring": rotation_records.encode(replace(record, old=stranger.kek.id), stranger),
        "it was moved from another node": genuine[rotation_records.name_for("cp-2")],
    }
    for why, forgery in forgeries.items():
        put_records(one, {name: forgery})
        said = step(one)
        assert re.search(f"Refusing the rotation record of cp-3 .*: {why}", said) and "cp-3 has not joined" in said
        assert max(keys(one)) == 2 and "Sealing" not in said

    # The key of the rotation that was given up has been lying about, so it is not used.
    put_records(one, genuine)
    step(one)
    offers = records(one)
    at_once(nodes, "rotate-keys")
    assert_rotated(nodes, 3)
    put_records(one, offers)
    said = step(one, "--if-older-than", "90d", code=0)
    assert "it is from an earlier rotation" in said and "Sealing" not in said and "Stage" not in said


@pytest.mark.rollout
def test_a_node_that_has_come_back_with_its_old_keyring_gets_the_key_and_no_new_one_is_made(nodes):
    late = nodes[0]
    older = late.plugin.keyring.read_bytes()
    at_once(nodes, "rotate-keys")
    switch_off(late)
    late.plugin.keyring.write_bytes(older)
    late.plugin.start()
    late.api.start(ready=False)
    at_once(nodes, "rotate-keys")
    wait_until(lambda: late.api.request("GET", SECRETS.format("default")).ok)
    assert_rotated(nodes, 2)
