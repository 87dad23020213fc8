"""Each of the three moves, with one command on each of three nodes. `make test-rollout` runs these."""

import json
import shutil

import pytest

from tests.harness.hsm import SoftHsm
from tests.harness.plugin import COMMAND, cli
from tests.harness.processes import run, tool, wait_until
from tests.harness.vault import TransitKey
from tests.integration.rollout.test_enable import at_once, needs
from tests.integration.rollout.test_playbooks import Ansible

pytestmark = [pytest.mark.rollout, pytest.mark.timeout(1500)]


def three_nodes(cluster, *backends, **settings):
    nodes = [cluster.add_encrypted(*backends, **settings) for _ in range(3)]
    nodes[0].kubectl("create", "secret", "generic", "one", "--from-literal=value=the-content")
    return nodes


def assert_done(cluster, key):
    assert key.encode() in cluster.stored()
    for node in cluster.nodes:
        status = json.loads(node.run("status", "--json").stdout)
        assert len(status["backends"]) == 1 and not status["warnings"]
        node.plugin.restart(command=(*node.inside, COMMAND))
        node.start_pod("kube-apiserver")
        assert "dGhlLWNvbnRlbnQ=" in node.kubectl("get", "secret", "one", "-o", "json")
    wait_until(lambda: all(node.run("check", code=None).returncode == 0 for node in cluster.nodes), seconds=120)


def test_from_vault_to_an_hsm_and_by_the_playbook_to_a_keyring(cluster, own_vault, new_folder):
    hsm = SoftHsm(new_folder("hsm"))
    hsm.make_aes("kek")
    one, *_ = nodes = three_nodes(cluster, TransitKey(own_vault).backend())
    for node in nodes:
        node.plugin.draft(hsm.backend())
    to = ("migrate", "--to", "/run/kmsplugin/next.toml")
    with cluster.traffic():
        # One node alone gets as far as is safe.
        stage, waiting = needs(one, *to, "--wait", "0s")
        assert stage == 1 and "cp-2 does not read with pkcs11:kek:v1:" in waiting
        print(*at_once(nodes, *to, wait="2m"))
    own_vault.process.kill()
    assert_done(cluster, "pkcs11:kek:v1:")

    (config := new_folder("config").with_suffix(".toml")).write_text(
        'socket = "/run/kmsplugin/kms.sock"\n[[backend]]\ntype = "local"\n'
    )
    ansible = Ansible(new_folder("ansible"), nodes)
    with cluster.traffic():
        ansible.play("migrate.yaml", "-e", f"kmsplugin_config={config}")
    assert_done(cluster, "local:v1:")
    assert ansible.play("migrate.yaml", "-e", f"kmsplugin_config={config}").count("changed=0") == 3


def test_from_a_lost_kek_with_every_apiserver_unready(cluster, own_vault, folder):
    public = cli("recovery-key", folder / "key", "--shares", "2/3").stdout.strip()
    lost, new = TransitKey(own_vault), TransitKey(own_vault)
    nodes = three_nodes(cluster, lost.backend(), recovery_public_key=public)
    lost.delete()
    for node in nodes:
        node.plugin.draft(new.backend())
        node.start_pod("kube-apiserver", wait=False)
    wait_until(lambda: all(node.alive() for node in nodes))
    assert not any(node.ready() for node in nodes)
    shares = ("--recovery-key", folder / "key.1", "--recovery-key", folder / "key.2")
    print(*at_once(nodes, "migrate", "--to", "/run/kmsplugin/next.toml", *shares, wait="2m"))
    assert_done(cluster, f"vault:{new.name}:v1:")


def test_a_restored_backup_that_needs_a_retired_key(cluster, folder):
    one, *_ = nodes = three_nodes(cluster)
    run(tool("etcdctl"), "snapshot", "save", folder / "backup.db", env=one.etcdctl_env)
    for node in nodes:
        node.processes["kube-apiserver"].kill()
    one.processes["etcd"].kill()
    # As after a rotation and a retirement on every node.
    one.run("key", "rotate", "--force")
    ring = json.loads(one.plugin.keyring.read_text())
    (folder / "archive.json").write_text(json.dumps(ring | {"keys": ring["keys"][:1], "active": 1}))
    for node in nodes:
        node.plugin.keyring.write_text(json.dumps(ring | {"keys": ring["keys"][1:]}))
        node.plugin.restart(command=(*node.inside, COMMAND))

    shutil.rmtree(one.lib / "etcd")
    run(
        tool("etcdctl"),
        "snapshot",
        "restore",
        folder / "backup.db",
        "--data-dir",
        one.lib / "etcd",
        env=one.etcdctl_env,
    )
    one.start_pod("etcd")
    for node in nodes:
        node.start_pod("kube-apiserver", wait=False)
    wait_until(lambda: all(node.alive() for node in nodes))
    print(*at_once(nodes, "migrate", "--keyring", folder / "archive.json", wait="2m"))
    assert_done(cluster, "local:v2:")
