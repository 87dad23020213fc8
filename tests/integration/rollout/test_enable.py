"""`enable` and `disable` on nodes that kubeadm has set up. An apiserver takes a minute to load each file."""

import functools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.harness.plugin import COMMAND, cli
from tests.harness.processes import run, tool, wait_until
from tests.harness.providers import AESCBC, document, kms
from tests.harness.vault import TransitKey
from tests.integration.rollout.conftest import FILE, OLD_KEY, old_file

OURS = b"k8s:enc:kms:v2:kmsplugin:"
AUDIT = "    # Added by hand.\n    - --audit-log-maxage=7\n"


def needs(node, *arguments):
    outcome = json.loads(node.run(*arguments, "--json", code=3).stdout)
    return outcome["stage"], "\n".join(f"{each['evidence']}; {each['cure']}" for each in outcome["findings"])


def at_once(nodes, *arguments, wait="10m"):
    processes = [node.spawn(*arguments, "--wait", wait) for node in nodes]
    for process in processes:
        assert process.popen.wait(1500) == 0, process.log.read_text()
    return [process.log.read_text() for process in processes]


def kill_once(process, said):
    process.wait_until(lambda: said in process.log.read_text(), f"it said {said!r}", seconds=200)
    os.killpg(process.pid, signal.SIGKILL)
    process.popen.wait()


def assert_next_start_is_judged(node):
    """Each of these leaves the running apiserver as it is, and gives the next one no way to read its Secrets."""
    shutil.copy(node.etc / "kmsplugin/kube-apiserver.yaml.before", node.manifest.with_suffix(".yaml.bak"))
    for advice in (needs(node, "enable")[1], node.run("doctor", code=1).stdout, node.run("check", code=1).stdout):
        assert "kube-apiserver.yaml.bak is also an apiserver's manifest" in advice
    node.follow(advice, "mv ")

    node.upload_config()  # As Cluster API does at each rollout.
    advice = node.run("check", code=1).stdout
    assert "kubeadm-config has no --encryption-provider-config" in advice
    node.follow(advice, "kmsplugin enable")
    assert node.manifest.read_text() == node.manifest_from_cluster()

    (node.etc / "patches").mkdir()
    patch = node.etc / "patches/kube-apiserver+json.yaml"
    patch.write_text(
        "- {op: add, path: /spec/containers/0/command/-, value: --encryption-provider-config=/etc/old.yaml}"
    )
    assert "wins at the next upgrade" in node.run("check", code=1).stdout
    patch.unlink()

    other = shutil.copy(node.etc / "enc/encryption.yaml", node.folder / "other.yaml")
    node.run("check", "--encryption-config", other)
    other.write_text(other.read_text() + "# Edited.\n")
    assert f"not {other}" in node.run("check", "--encryption-config", other, code=1).stdout
    node.run("enable", "--encryption-config", other, code=2)


def snapshot_of(node):
    run(tool("etcdctl"), "snapshot", "save", path := node.folder / "backup.db", env=node.etcdctl_env)
    return path


@pytest.mark.first
def test_the_readmes_commands_leave_no_plaintext_and_one_file_opens_the_newest_backup(cluster, folder):
    node = cluster.add(key=None)
    secrets = [
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": f"s{n}"}, "stringData": {"value": "the-content"}}
        for n in range(40)
    ]
    (folder / "secrets.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": secrets}))
    node.kubectl("create", "-f", folder / "secrets.json")
    recovery_key = Path(node.run("key", "init").stderr.split()[-1])
    # With no systemd here, `enable` cannot start the daemon.
    node.plugin.start(command=(*node.inside, COMMAND))
    assert "New etcd snapshots hold none" in node.run("enable").stdout
    assert b"the-content" not in snapshot_of(node).read_bytes()
    assert json.loads(node.run("snapshot", "verify", snapshot_of(node), "--json").stdout)["plaintext"] == []

    timer = ("rotate-keys", "--all", "--if-older-than", "1s")
    assert "still on this node" in node.run(*timer, code=1).stderr
    warning = node.run("check").stdout
    saved = shutil.copy(recovery_key, folder)
    node.follow(warning, "shred")
    node.run(*timer)
    backup = shutil.copy(snapshot_of(node), folder)

    node.kill()
    shutil.rmtree(node.folder)
    node.plugin.process = None
    verified = json.loads(cli("snapshot", "verify", backup, "--recovery-key", saved, "--json").stdout)
    assert verified["encrypted"] >= 40 and all(each.startswith("local:v2:") for each in verified["key_ids"])
    assert "dGhlLWNvbnRlbnQ=" in cli("snapshot", "get", backup, "secret", "s7", "--recovery-key", saved).stdout


@pytest.mark.rollout
def test_a_lone_node_goes_from_plaintext_to_proven_though_the_command_is_killed(cluster):
    node = cluster.add()
    node.kubectl("create", "secret", "generic", "one", "--from-literal=value=the-content")
    before = node.manifest.read_text()

    preview = node.run("enable", "--dry-run").stdout
    for line in ("+    - --encryption-provider-config=", "kubeadm-config", "stage 2", "stage 4", "-  - identity: {}"):
        assert line in preview
    assert node.manifest.read_text() == before and not list((node.etc / "enc").iterdir())
    assert "kmsplugin" not in node.kubectl("get", "lease", "-n", "kube-system")

    kill_once(node.spawn("enable"), "Changed flags and mounts")
    done = node.run("enable", "--no-scrub")
    assert "still hold the old plaintext" in done.stdout.splitlines()[-1] and "defragmenting" not in done.stderr
    assert b"the-content" in snapshot_of(node).read_bytes()

    # A member that cannot be defragmented keeps the command from being done.
    etcdctl = functools.partial(run, tool("etcdctl"), env=node.etcdctl_env)
    learner = etcdctl("member", "add", "new", "--learner", "--peer-urls=http://127.0.0.1:1").split()[1]
    assert "is a learner" in needs(node, "enable")[1]
    etcdctl("member", "remove", learner)
    assert "Stage 3: rewriting secrets" in done.stderr and "Stage 4" in done.stderr and "Done" in done.stdout
    assert cluster.stored().startswith(OURS) and node.restarts == 1
    assert "write-ahead log holds old values" in node.follow(done.stderr, "kmsplugin scrub", code=3)
    assert "identity" not in (node.etc / "enc/encryption.yaml").read_text()
    assert node.manifest.read_text() == node.manifest_from_cluster()
    assert (node.etc / "kmsplugin/kube-apiserver.yaml.before").read_text() == before
    assert {each.name for each in node.manifest.parent.iterdir()} == {"etcd.yaml", "kube-apiserver.yaml"}
    node.run("check")
    assert_next_start_is_judged(node)
    assert "run `kmsplugin disable` first" in node.run("package", "may-remove", code=1).stderr

    # Done is not remembered, but proven again.
    assert "Stage" not in node.run("enable").stderr
    node.plugin.kill()
    assert "no daemon" in needs(node, "enable")[1]


@pytest.mark.rollout
def test_a_manifest_is_put_back_if_the_apiserver_does_not_return(cluster):
    node = cluster.add(old_file())
    node.manifest.write_text(
        before := node.manifest.read_text().replace("    - --client-ca", f"{AUDIT}    - --client-ca")
    )
    wait_until(lambda: node.restarts == 1 and node.ready())
    assert OLD_KEY not in (preview := node.run("enable", "--dry-run").stdout) and "HIDDEN" in preview
    node.refuses = "/run/kmsplugin"
    assert "back as it was" in node.run("enable", "--wait", "1s", code=1).stderr
    assert node.manifest.read_text() == before and (node.etc / "enc/encryption.yaml").read_text() == old_file()
    wait_until(node.ready)
    assert "kmsplugin" not in node.manifest_from_cluster()
    node.run("package", "may-remove")


def test_only_the_flag_for_it_makes_disable_go_to_plaintext_where_there_was_a_provider(cluster):
    node = cluster.prepare()
    file, ours = node.etc / "enc/encryption.yaml", kms("kmsplugin", "/run/kmsplugin/kms.sock")
    file.write_text(document(("secrets", ours)))
    node.render(
        {"encryption-provider-config": FILE, "encryption-provider-config-automatic-reload": "true"},
        ["/etc/kubernetes/enc", "/run/kmsplugin"],
    )
    cluster.start_daemon(node)
    for pod in ("etcd", "kube-apiserver"):
        node.start_pod(pod)
    node.upload_config()
    # The second is what release 8733a28 kept.
    for kept in (document(("secrets", AESCBC)), document(("secrets", ours, AESCBC))):
        file.with_name("encryption.yaml.before-kmsplugin").write_text(kept)
        assert "would be stored in plaintext" in node.run("disable", "--to", FILE, code=2).stderr
        assert "+  - aescbc:" in (preview := node.run("disable", "--dry-run").stdout) and "identity" not in preview
    assert "+  - identity: {}" in node.run("disable", "--plaintext", "--dry-run").stdout


@pytest.mark.rollout
def test_no_node_writes_with_a_key_before_every_other_can_read_it(cluster):
    one, two = cluster.add(), cluster.add(key="own")
    hurry = ("enable", "--wait", "0s")
    assert "has no resource tokens" in one.run(*hurry, "--resource", "tokens", code=2).stderr
    stage, why = needs(one, *hurry, "--resource", "cm")
    assert stage == 1 and "run `kmsplugin enable` on cp-2" in why

    # An apiserver that is down is in no list of live ones, and would come back unable to read.
    two.processes["kube-apiserver"].kill()
    wait_until(lambda: "the apiserver of cp-2 is down" in needs(one, *hurry)[1], seconds=150, pause=8)
    two.start_pod("kube-apiserver")

    # The likeliest mistake: `key init` on both nodes.
    stage, why = needs(two, *hurry)
    assert stage == 1 and "give that node the key" in why
    assert "configmaps" in (two.etc / "enc/encryption.yaml").read_text()
    assert needs(one, *hurry)[0] == 1

    # The cure in docs/encryption.md. The apiserver asks for the new key within a minute.
    two.plugin.kill()
    two.plugin.keyring.rename(two.folder / "aside.json")
    cluster.start_daemon(two)
    wait_until(lambda: needs(two, *hurry)[0] == 2, seconds=150, pause=10)


@pytest.mark.rollout
@pytest.mark.timeout(900)
def test_three_nodes_run_it_at_once_and_then_move_to_vault_with_no_failed_request(cluster, own_vault):
    one, two, _ = nodes = [cluster.add() for _ in range(3)]
    one.kubectl("create", "secret", "generic", "one", "--from-literal=value=the-content")
    at_once(nodes, "enable")
    assert cluster.stored().startswith(OURS) and [node.restarts for node in nodes] == [1, 1, 1]
    assert b"the-content" not in snapshot_of(one).read_bytes()

    vault = TransitKey(own_vault).backend()
    for node in nodes:
        node.plugin.draft(vault)
    with cluster.traffic():
        at_once(nodes, "migrate", "--to", "/run/kmsplugin/next.toml")
    assert b"vault:" in cluster.stored()
    two.plugin.restart(command=(*two.inside, COMMAND))
    two.start_pod("kube-apiserver")
    assert "dGhlLWNvbnRlbnQ=" in two.kubectl("get", "secret", "one", "-o", "json")


@pytest.mark.first
def test_disable_leaves_a_cluster_that_needs_no_daemon(cluster):
    node = cluster.add_encrypted(reloads=True)
    node.kubectl("create", "secret", "generic", "one", "--from-literal=value=the-content")
    assert cluster.stored().startswith(OURS)
    node.run("disable")
    node.plugin.kill()
    assert "encryption-provider" not in node.manifest.read_text() + node.manifest_from_cluster()
    assert b"the-content" in cluster.stored()
    assert "dGhlLWNvbnRlbnQ=" in node.kubectl("get", "secret", "one", "-o", "json")
