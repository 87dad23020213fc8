"""`enable` and `check` on the layout of each installer, with a real apiserver. The tests apply the printed lines."""

import json
import re
import shlex
import shutil

import pytest
import yaml

from tests.harness.plugin import COMMAND
from tests.harness.processes import ROOT, run, tool, unshare, wait_until
from tests.harness.rancher import Rancher
from tests.integration.rollout.conftest import FILE, old_file
from tests.integration.rollout.test_enable import OURS, needs

EXAMPLES = ROOT / "deploy/new-cluster"
HURRY = ("enable", "--wait", "0s")


def start(cluster, change=None, file=None, flags=(), volumes=()):
    """A node whose manifest `change` has rewritten. No kubelet watches it."""
    node = cluster.prepare()
    node.render(dict(flags), volumes)
    if file:
        (node.folder / flags["encryption-provider-config"].lstrip("/")).write_text(file)
    if change:
        edit(node, change)
    for pod in ("etcd", "kube-apiserver"):
        node.start_pod(pod)
    node.upload_config()
    cluster.start_daemon(node)
    node.kubectl("create", "secret", "generic", "one", "--from-literal=value=the-content")
    wait_until(lambda: node.name in node.kubectl("get", "lease", "-n", "kube-system", "--show-labels"))
    return node


def edit(node, change):
    pod = yaml.safe_load(node.manifest.read_text())
    change(pod["spec"], pod["spec"]["containers"][0])
    node.manifest.write_text(yaml.safe_dump(pod))


def printed_lines(advice):
    return advice.partition(":\n")[2]


def as_kops_does(spec, container):
    runner = ["--log-file=/run/kube-apiserver.log", "--also-stdout", "/usr/local/bin/kube-apiserver"]
    container |= {"command": ["/go-runner"], "args": runner + container["command"][1:]}


def in_a_shell(spec, container):
    container["command"] = ["bash", "-ec", "exec " + shlex.join(container["command"])]


@pytest.mark.parametrize("wrap", [as_kops_does, in_a_shell])
@pytest.mark.slow
def test_a_wrapped_apiserver_is_read_and_never_edited_and_the_printed_flags_work(cluster, wrap):
    node = start(cluster, wrap)
    before, advice = node.manifest.read_text(), needs(node, *HURRY)[1]
    assert node.manifest.read_text() == before and ("docs/installers.md#kops" in advice) == (wrap is as_kops_does)

    def apply(spec, container):
        for number, line in enumerate(printed_lines(advice).splitlines()):
            if folder := line.partition("a mount of ")[2]:
                spec["volumes"].append({"name": f"v{number}", "hostPath": {"path": folder}})
                container["volumeMounts"].append({"name": f"v{number}", "mountPath": folder})
            elif wrap is as_kops_does:
                container["args"].append(line)
            else:
                container["command"][-1] += f" {line}"

    edit(node, apply)
    node.start_pod("kube-apiserver")
    assert needs(node, *HURRY)[0] >= 2


@pytest.mark.slow
def test_kubesprays_file_is_left_alone_and_the_inventorys_lines_are_the_examples(cluster):
    theirs = "/etc/kubernetes/pki/secrets_encryption.yaml"
    node = start(cluster, file=old_file("secretbox"), flags={"encryption-provider-config": theirs})
    shutil.copy(node.folder / "kubeadm.yaml", last_run := node.etc / "kubeadm-config.yaml")
    before, advice = node.manifest.read_text(), needs(node, *HURRY)[1]
    inventory = yaml.safe_load(printed_lines(advice))
    assert "Kubespray" in advice and inventory == yaml.safe_load((EXAMPLES / "kubespray.yaml").read_text())
    assert node.manifest.read_text() == before

    # As upgrade-cluster.yml does.
    volumes = [each["hostPath"] for each in inventory["apiserver_extra_volumes"]]
    node.render(inventory["kube_kubeadm_apiserver_extra_args"], volumes)
    node.start_pod("kube-apiserver")
    assert "kubeadm-config.yaml names the EncryptionConfiguration" in node.run("check", code=1).stdout
    shutil.copy(node.folder / "kubeadm.yaml", last_run)
    assert "kubeadm-config.yaml" not in node.run("check", code=1).stdout
    assert needs(node, *HURRY)[0] >= 2 and "dGhlLWNvbnRlbnQ=" in node.kubectl("get", "secret", "one", "-o", "json")
    assert (node.folder / theirs.lstrip("/")).read_text() == old_file("secretbox")


@pytest.mark.rollout
def test_under_cluster_api_nothing_is_edited_and_kubeadm_takes_the_printed_lines(cluster):
    node = start(cluster)
    metadata = {
        "name": node.name,
        "labels": {"node-role.kubernetes.io/control-plane": ""},
        "annotations": {"cluster.x-k8s.io/machine": "example-abcde"},
    }
    (node.folder / "node.json").write_text(json.dumps({"apiVersion": "v1", "kind": "Node", "metadata": metadata}))
    node.kubectl("create", "-f", node.folder / "node.json")
    before, advice = node.manifest.read_text(), needs(node, *HURRY)[1]
    assert "KubeadmControlPlane" in advice and node.manifest.read_text() == before

    init, config = yaml.safe_load_all((node.folder / "kubeadm.yaml").read_text())
    for name, entries in yaml.safe_load(printed_lines(advice))["clusterConfiguration"]["apiServer"].items():
        config["apiServer"][name] += entries
    node.manifest.write_text(node.manifest_from(yaml.safe_dump(config)))
    node.start_pod("kube-apiserver")
    assert "KubeadmControlPlane" in node.run("check", code=1).stdout
    (node.folder / "kubeadm.yaml").write_text(yaml.safe_dump_all([init, config]))
    node.upload_config()
    assert "Give your installer" in node.run("enable").stderr and cluster.stored().startswith(OURS)


@pytest.mark.rollout
def test_an_apiserver_that_is_not_root_gets_its_rights_before_it_is_restarted(cluster):
    node = start(cluster, lambda spec, _: spec.update(securityContext={"runAsUser": 1234, "runAsGroup": 1234}))
    run("chmod", "-R", "a+rX", node.etc / "pki")
    (node.etc / "enc").chmod(0o700)
    node.wrapper = [tool("setpriv"), "--reuid=1234", "--regid=1234", "--clear-groups"]
    node.watch_manifest()
    advice = needs(node, *HURRY)[1]
    assert "may not use the socket" in advice and "socket_group = 1234" in advice and node.restarts == 0
    node.follow(advice, "chgrp")
    node.plugin.kill()
    node.plugin.configure(socket_group=1234)
    node.plugin.folder.chmod(0o755)
    node.plugin.start(command=(*node.inside, COMMAND))
    assert "Done" in node.run("enable").stdout and cluster.stored().startswith(OURS)


@pytest.mark.slow
def test_a_dry_run_reads_a_manifest_with_an_accent_under_an_ascii_locale(cluster):
    node = start(cluster)
    node.manifest.write_text("# Geändert.\n" + node.manifest.read_text(), "utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "KUBECONFIG": ""}
    assert f"={FILE}" in node.plugin.run("enable", "--dry-run", within=node.inside, env=ascii_only).stdout


@pytest.mark.rollout
@pytest.mark.parametrize("name", ["k3s", "rke2"])
def test_k3s_and_rke2_go_from_their_own_key_to_kmsplugin_and_a_server_joins(cluster, name):
    own_file = old_file(resources=["secrets"]).replace('"old"', '"aescbckey-2026-03-04T10:11:12Z"')
    server = Rancher(node := cluster.prepare(), name, own_file)
    server.start_store()
    server.restart()
    cluster.start_daemon(node)
    node.kubectl("create", "secret", "generic", "one", "--from-literal=value=the-content")
    wait_until(lambda: node.name in node.kubectl("get", "lease", "-n", "kube-system", "--show-labels"))
    assert "aescbckey-2026-03-04T10:11:12Z" in node.run("verify", "--json", code=1).stdout

    def assert_a_later_drop_in_is_named(*commands):
        (server.config / "config.yaml.d").mkdir(exist_ok=True)
        (server.config / "config.yaml.d/oidc.yaml").write_text("kube-apiserver-arg:\n- v=2\n")
        for command, code in commands:
            said = node.run(command, code=code).stdout
            assert "oidc.yaml is read after" in said and not re.search("fix: .*restart", said), said
        node.follow(said, "sed ")

    assert_a_later_drop_in_is_named(("enable", 3))
    for _ in range(2):
        assert f"systemctl restart {name}" in needs(node, "enable")[1]
    drop_in = server.config / "config.yaml.d/kmsplugin.yaml"
    assert yaml.safe_load(drop_in.read_text()) == yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())
    server.restart()
    done = node.run("enable")
    assert "Done" in done.stdout and "encryption.yaml.before-kmsplugin has the earlier providers" in done.stderr
    assert (server.server / "cred/encryption-config.json").read_text() == own_file
    assert_a_later_drop_in_is_named(("enable", 3), ("check", 1), ("doctor", 1))
    server.restart()
    assert "dGhlLWNvbnRlbnQ=" in node.kubectl("get", "secret", "one", "-o", "json")
    wait_until(lambda: node.run("check", code=None).returncode == 0, pause=3)

    joining = Rancher(other := cluster.prepare(), name)
    shutil.rmtree(joining.server)
    cluster.start_daemon(other)
    # As on a machine of its own, it must not see the first server's process.
    apart = [*unshare("--pid", "--fork", "--mount-proc"), *other.inside]
    prepared = other.plugin.run("enable", "--kubeconfig", node.etc / "super-admin.conf", within=apart, code=3)
    assert f"systemctl enable --now {name}" in prepared.stdout
    for path in (drop_in, *server.config.glob("**/*encryption.yaml")):
        assert (joining.config / path.relative_to(server.config)).read_text() == path.read_text()

    drop_in.unlink()
    assert "encryption-config.json" in node.run("check", code=1).stdout


@pytest.mark.rollout
def test_under_k3s_the_flags_win_over_what_its_files_suggest(cluster):
    """As when k3s has its datastore and its apiserver's flags on a command line, which it hides."""
    server = Rancher(node := cluster.prepare(), "k3s")
    cluster.start_daemon(node)
    (file := node.folder / "own.yaml").write_text(node.run("encryption-config").stdout)
    config = server.config / "config.yaml"
    plain = config.read_text()
    config.write_text(plain.replace("v=1", f"encryption-provider-config={file}"))
    server.start_store()
    server.restart()
    node.kubectl("create", "secret", "generic", "one")
    config.write_text(plain + "datastore-endpoint: http://127.0.0.1:9\n")
    flags = ("--etcd", f"unix://{server.server}/kine.sock", "--encryption-config", file)
    assert "127.0.0.1:9" in node.run("check", code=1).stderr
    wait_until(lambda: node.name in node.kubectl("get", "lease", "-n", "kube-system", "--show-labels"))
    said = node.run("check", *flags, code=None).stdout
    assert "proven    everything that should be encrypted" in said and "127.0.0.1:9" not in said
    # Only the apiserver's counts could show that there is no second etcd, and on etcd 3.4 they fail.
    assert all("may have another etcd" in line for line in re.findall(r"^(?:failed|unproven) .*", said, re.MULTILINE))


@pytest.mark.parametrize(
    "name", ["kubeadm", *(pytest.param(each, marks=pytest.mark.rollout) for each in ("k3s", "rke2"))]
)
def test_a_new_cluster_by_its_page_is_proven_with_no_enable(cluster, name):
    node = cluster.prepare()
    server = None if name == "kubeadm" else Rancher(node, name, old_file() if name == "rke2" else None)
    cluster.start_daemon(node)
    page = (ROOT / "docs" / ("kubeadm.md" if name == "kubeadm" else "k3s.md")).read_text()
    blocks = re.findall(r"```sh\n(.*?)```", page.partition("## A new cluster")[2], re.DOTALL)
    steps = blocks[1 if name == "rke2" else 0]
    node.follow(f"`{steps}`", "install", fill={"/usr/share/doc/kmsplugin": ROOT}, prelude="systemctl() { :; }")
    if server:
        server.start_store()
        server.restart()
    else:
        init, config = yaml.safe_load_all((node.folder / "kubeadm.yaml").read_text())
        for field, entries in yaml.safe_load((EXAMPLES / "kubeadm.yaml").read_text())["apiServer"].items():
            config["apiServer"][field] += entries
        (node.folder / "kubeadm.yaml").write_text(yaml.safe_dump_all([init, config]))
        node.manifest.write_text(node.manifest_from(yaml.safe_dump(config)))
        for pod in ("etcd", "kube-apiserver"):
            node.start_pod(pod)
        node.upload_config()
    node.kubectl("create", "secret", "generic", "one", "--from-literal=value=the-content")
    wait_until(lambda: node.name in node.kubectl("get", "lease", "-n", "kube-system", "--show-labels"))
    node.run("check")
    logs = [path.read_bytes() for path in node.folder.glob("**/member/wal/*.wal")]
    assert any(OURS in log for log in logs) and not any(b"the-content" in log for log in logs)
