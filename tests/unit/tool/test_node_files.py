"""Reading the apiserver's settings from the files of its installer."""

import json
from pathlib import Path

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.tool.etcd.dialer import EtcdLogin
from kmsplugin.tool.node.flags import file_for, flags_to_add, instructions_for
from kmsplugin.tool.node.k3s import read_k3s
from kmsplugin.tool.node.manifest import read_manifest

DAEMON = SocketAddress.parse("/run/kmsplugin/kms.sock", Path("/"))


def test_a_manifests_paths_are_followed_through_its_mounts(folder):
    script = (
        "exec kube-apiserver --etcd-servers https://$(HOST):2379 --etcd_servers=https://b:2379 \\\n"
        " --etcd-servers-overrides='/events#https://c:2379;https://d:2379' --etcd-cafile=/pki/etcd/ca.crt"
    )
    container = {
        "command": ["/bin/sh", "-c", script],
        "env": [{"name": "HOST", "value": "a"}],
        "volumeMounts": [
            {"name": "all", "mountPath": "/pki"},
            {"name": "all", "mountPath": "/pki/etcd", "subPath": "e"},
        ],
    }
    spec = {
        "containers": [{"command": ["proxy"]}, container],
        "volumes": [{"name": "all", "hostPath": {"path": "/srv"}}],
    }
    (folder / "pod.json").write_text(json.dumps({"spec": spec}))
    settings = read_manifest(folder / "pod.json", folder)
    assert settings.etcds == [["https://a:2379", "https://b:2379"], ["https://c:2379", "https://d:2379"]]
    assert settings.etcd_login == EtcdLogin(Path("/srv/e/ca.crt"))


def test_k3s_is_found_from_its_files_and_their_drop_ins(folder):
    config, server = folder / "config.yaml", folder / "data/server"
    config.write_text(f"data-dir: {folder}/data\nkube-apiserver-arg: [etcd-prefix=/own]\n")
    assert read_k3s(config) is None
    (server / "tls").mkdir(parents=True)
    assert read_k3s(config).etcds == [[f"unix://{server}/kine.sock"]]
    (server / "db/etcd").mkdir(parents=True)
    (folder / "config.yaml.d").mkdir()
    (folder / "config.yaml.d/kms.yaml").write_text("kube-apiserver-arg+: encryption-provider-config=/etc/enc.yaml\n")
    settings = read_k3s(config)
    assert settings.etcds == [["https://127.0.0.1:2379"]] and settings.etcd_login.cert == server / "tls/etcd/client.crt"
    assert settings.flags["etcd-prefix"] == "/own" and settings.file_of("encryption-provider-config") == Path(
        "/etc/enc.yaml"
    )


def test_the_lines_printed_for_k3s_are_all_that_it_lacks(folder):
    config, server = folder / "config.yaml", folder / "data/server"
    config.write_text(f"data-dir: {folder}/data\nkube-apiserver-arg: [etcd-prefix=/own]\n")
    for name in ("tls", "cred"):
        (server / name).mkdir(parents=True)
    (server / "cred/encryption-config.json").touch()
    settings = read_k3s(config)
    file = file_for(settings, None)
    assert file == Path("/etc/rancher/k3s/kmsplugin-encryption.yaml")
    first, _, lines = instructions_for(settings, flags_to_add(settings, file, DAEMON)).partition("\n")
    assert "/etc/rancher/k3s/config.yaml.d/kmsplugin.yaml" in first and "systemctl restart k3s" in first
    (folder / "config.yaml.d").mkdir()
    (folder / "config.yaml.d/kmsplugin.yaml").write_text(lines)
    settings = read_k3s(config)
    assert not flags_to_add(settings, file_for(settings, None), DAEMON) and settings.flags["etcd-prefix"] == "/own"
