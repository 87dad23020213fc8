"""The apiserver's flags and mounts, with kubeadm as the judge of what a manifest should be."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from kmsplugin.address import SocketAddress
from kmsplugin.cluster.api.kubeadm import ClusterConfiguration
from kmsplugin.cluster.node.k3s import read_k3s
from kmsplugin.cluster.node.manifest import parse_manifest
from kmsplugin.cluster.node.manifest_edit import edited
from kmsplugin.cluster.node.wiring import as_it_stands, by_hand, file_for, unwiring_for, wiring_for
from tests.rollout.conftest import FILE

DAEMON = SocketAddress.parse("/run/kmsplugin/kms.sock", Path("/"))
FLAGS = [
    {"encryption-provider-config": FILE},
    {"encryption-provider-config-automatic-reload": "false"},
    {"audit-log-path": "/var/log/audit: #1.log"},
    {"watch-cache": "true"},
    {"enable-aggregator-routing": "true"},
]
VOLUMES = [FILE, "/etc/kubernetes/enc", "/run", "/run/kmsplugin", "/var/log"]


def wired(data, path):
    settings = replace(parse_manifest(data, path), maker="kubeadm")
    return edited(data, path, wiring_for(settings, file_for(settings, None), DAEMON))


@pytest.mark.parametrize("oldest", [False, True], ids=["1.34", "1.29"])
def test_kubeadm_makes_the_same_manifest_from_the_config_that_we_record(cluster, oldest):
    node, chance = cluster.prepare(oldest), random.Random(1)
    for _ in range(12):
        flags = {name: value for flag in chance.sample(FLAGS, chance.randint(0, 3)) for name, value in flag.items()}
        node.render(flags, chance.sample(VOLUMES, chance.randint(0, 2)))
        ours = wired(node.manifest.read_bytes(), node.manifest)
        assert wired(ours, node.manifest) == ours
        before = list(yaml.safe_load_all((node.folder / "kubeadm.yaml").read_text()))[1]
        after = ClusterConfiguration(before, "").with_wiring(as_it_stands(parse_manifest(ours, node.manifest), DAEMON))
        assert node.manifest_from(yaml.safe_dump(after.document)) == ours.decode()


def test_a_manifest_as_someone_saved_it_gains_only_lines_and_loses_them_again(cluster):
    path = cluster.prepare().manifest
    text = path.read_text()
    forms = [
        text.replace("\n", "\r\n"),
        "\ufeff" + text,
        "# Ours.\n---\n"
        + text.replace("\n    - --", "\n    # Why.\n\n    - --").replace("\n  - hostPath", "\n# Why.\n  - hostPath"),
        text.rstrip("\n"),
        text.replace("- --allow-privileged=true", '- "--allow-privileged=true"  # Quoted.'),
    ]
    for data in map(str.encode, forms):
        ours = wired(data, path)
        assert yaml.safe_load(ours) == yaml.safe_load(wired(text.encode(), path))
        assert edited(ours, path, unwiring_for(parse_manifest(ours, path), [], encrypts=False)) == data
    # These are left to the operator.
    pod = yaml.safe_load(text)
    for data in (
        json.dumps(pod).encode(),
        yaml.safe_dump(pod, default_flow_style=None).encode(),
        text.encode("utf-16"),
    ):
        assert wired(data, path) is None


def test_the_lines_printed_for_k3s_are_all_that_it_lacks(folder):
    config, server = folder / "config.yaml", folder / "data/server"
    config.write_text(f"data-dir: {folder}/data\nkube-apiserver-arg: [etcd-prefix=/own]\n")
    for name in ("tls", "cred"):
        (server / name).mkdir(parents=True)
    (server / "cred/encryption-config.json").touch()
    settings = read_k3s(config)
    file = file_for(settings, None)
    assert file == Path("/etc/rancher/k3s/kmsplugin-encryption.yaml")
    first, _, lines = by_hand(settings, wiring_for(settings, file, DAEMON)).partition("\n")
    assert "/etc/rancher/k3s/config.yaml.d/kmsplugin.yaml" in first and "systemctl restart k3s" in first
    (folder / "config.yaml.d").mkdir()
    (folder / "config.yaml.d/kmsplugin.yaml").write_text(lines)
    settings = read_k3s(config)
    assert not wiring_for(settings, file_for(settings, None), DAEMON) and settings.flags["etcd-prefix"] == "/own"
