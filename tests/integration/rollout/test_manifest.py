"""The apiserver's flags and mounts, with kubeadm as the judge of what a manifest should be."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.tool.kube.kubeadm import ClusterConfiguration
from kmsplugin.tool.node.flags import file_for, flags_to_add, flags_to_keep, flags_to_remove
from kmsplugin.tool.node.manifest import parse_manifest
from kmsplugin.tool.node.manifest_edit import edited
from tests.integration.rollout.conftest import FILE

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
    return edited(data, path, flags_to_add(settings, file_for(settings, None), DAEMON))


@pytest.mark.parametrize("oldest", [False, True], ids=["1.34", "1.29"])
def test_kubeadm_makes_the_same_manifest_from_the_config_that_we_record(cluster, oldest):
    node, chance = cluster.prepare(oldest), random.Random(1)
    for _ in range(12):
        flags = {name: value for flag in chance.sample(FLAGS, chance.randint(0, 3)) for name, value in flag.items()}
        node.render(flags, chance.sample(VOLUMES, chance.randint(0, 2)))
        ours = wired(node.manifest.read_bytes(), node.manifest)
        assert wired(ours, node.manifest) == ours
        before = list(yaml.safe_load_all((node.folder / "kubeadm.yaml").read_text()))[1]
        after = ClusterConfiguration(before, "").with_flags(flags_to_keep(parse_manifest(ours, node.manifest), DAEMON))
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
        assert edited(ours, path, flags_to_remove(parse_manifest(ours, path), [], encrypts=False)) == data
    # These are left to the operator.
    pod = yaml.safe_load(text)
    for data in (
        json.dumps(pod).encode(),
        yaml.safe_dump(pod, default_flow_style=None).encode(),
        text.encode("utf-16"),
    ):
        assert wired(data, path) is None
