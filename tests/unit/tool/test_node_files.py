"""Reading the apiserver's settings from the files of its installer."""

import json
import subprocess
from pathlib import Path

import pytest

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.config.schema import Config
from kmsplugin.tool.etcd.dialer import EtcdLogin
from kmsplugin.tool.node.flags import flags_to_add
from kmsplugin.tool.node.manifest import read_manifest
from kmsplugin.tool.node.rancher import Distribution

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
    k3s, server = Distribution("k3s", folder), folder / "data/server"
    k3s.drop_in.parent.mkdir(parents=True)
    (k3s.folder / "config.yaml").write_text(f"data-dir: {folder}/data\nkube-apiserver-arg: [etcd-prefix=/own]\n")
    assert k3s.settings() is None
    for name in ("tls", "db/etcd"):
        (server / name).mkdir(parents=True)
    (server / "db/etcd/name").touch()
    assert k3s.settings().etcds == [[f"unix://{server}/kine.sock"]]
    (server / "db/etcd/member/wal").mkdir(parents=True)
    k3s.drop_in.write_text(k3s.drop_in_text(k3s.encryption_file, DAEMON))
    settings = k3s.settings()
    assert settings.etcds == [["https://127.0.0.1:2379", "https://[::1]:2379"]]
    assert settings.etcd_login.cert == server / "tls/etcd/client.crt"
    assert settings.flags["etcd-prefix"] == "/own" and not flags_to_add(settings, k3s.encryption_file, DAEMON)


@pytest.mark.parametrize("name", ["k3s", "rke2"])
@pytest.mark.parametrize(
    ("file", "text", "overrides"),
    [
        ("oidc.yaml", "kube-apiserver-arg:\n- v=2\n", True),
        ("oidc.yaml", '{"kube-apiserver-arg": ["v=2"]}', True),
        ("oidc.yaml", "kube-apiserver-arg+: [v=2]\n", False),
        ("audit.yaml", "kube-apiserver-arg: [v=2]\n", False),
    ],
)
def test_a_drop_in_that_replaces_our_flags_is_named_and_its_fix_works(tmp_path, name, file, text, overrides):
    distribution = Distribution(name, tmp_path)
    distribution.drop_in.parent.mkdir(parents=True)
    distribution.drop_in.write_text(distribution.drop_in_text(distribution.encryption_file, Config().address))
    distribution.drop_in.with_name(file).write_text(text)
    found = distribution.overriding_drop_in()
    assert bool(found) == overrides
    if found:
        assert file in found[0]
        subprocess.run(found[1].split("`")[1], shell=True, check=True)
        assert distribution.overriding_drop_in() is None
