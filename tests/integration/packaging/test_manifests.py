"""The unit and the static pod, checked by the programs that will read them."""

import yaml

from tests.harness.plugin import COMMAND
from tests.harness.processes import ROOT, require_root, run, tool
from tests.integration.cluster.test_apiserver import config_for
from tests.unit.tool.test_help import check_flags

UNIT = ROOT / "systemd/kmsplugin.service"


def test_systemd_knows_every_line_of_the_unit_and_its_drop_in(folder):
    (folder / UNIT.name).write_text(UNIT.read_text().replace("/opt/kmsplugin/bin/kmsplugin", COMMAND))
    (folder / "kmsplugin.service.d").mkdir()
    (folder / "kmsplugin.service.d/hsm.conf").write_text((ROOT / "systemd/hsm.conf").read_text())
    assert run(tool("systemd-analyze"), "verify", "--recursive-errors=no", folder / UNIT.name) == ""


def test_systemd_knows_every_line_of_the_timers_and_their_commands_parse(folder):
    for unit in (ROOT / "systemd").glob("kmsplugin-*"):
        (folder / unit.name).write_text(unit.read_text().replace("/opt/kmsplugin/bin/kmsplugin", COMMAND))
    assert run(tool("systemd-analyze"), "verify", "--recursive-errors=no", *folder.iterdir()) == ""
    for unit in folder.glob("*.service"):
        check_flags(unit.read_text().partition("ExecStart=")[2].splitlines()[0])


def test_systemd_rates_the_unit_1_5_or_better():
    assert "Overall exposure" in run(tool("systemd-analyze"), "security", "--offline=true", "--threshold=15", UNIT)


def test_the_sysusers_file_makes_the_units_user(folder):
    (folder / "etc").mkdir()
    require_root()
    run(tool("systemd-sysusers"), f"--root={folder}", ROOT / "systemd/kmsplugin.sysusers")
    assert (folder / "etc/passwd").read_text().startswith("kmsplugin:x:")
    assert "\nUser=kmsplugin\n" in UNIT.read_text()


def test_the_apiserver_accepts_the_pods_of_the_examples(daemon, new_apiserver):
    api, manifest = new_apiserver(config_for(daemon)), ROOT / "deploy/static-pod.yaml"
    # As the kubelet makes a mirror pod, which may refer to no service account, Secret or ConfigMap.
    pod = yaml.safe_load(manifest.read_text())
    pod["metadata"]["annotations"] = {"kubernetes.io/config.mirror": "test"}
    pod["spec"]["nodeName"] = "node"
    spec = api.send("POST", "/api/v1/namespaces/kube-system/pods?fieldValidation=Strict", pod)["spec"]
    assert "serviceAccountName" not in spec and all("hostPath" in volume for volume in spec["volumes"])
    talos = list(yaml.safe_load_all((ROOT / "deploy/new-cluster/talos.yaml").read_text()))[-1]["pod"]
    talos["metadata"]["annotations"], talos["spec"]["nodeName"] = pod["metadata"]["annotations"], "node"
    api.send(
        "POST",
        "/api/v1/namespaces/kube-system/pods?fieldValidation=Strict&dryRun=All",
        talos | {"metadata": talos["metadata"] | {"name": "talos"}},
    )
    api.kubectl("create", "--validate=strict", "-f", ROOT / "deploy/sidecar")
    probe = spec["containers"][0]["livenessProbe"]["exec"]["command"]
    check_flags(" ".join(probe))
    daemon.reload(outage_grace="0s")
    daemon.keyring.unlink()
    daemon.wait_for_state("failed")
    assert "failed" in daemon.run(*(daemon.socket if word.endswith(".sock") else word for word in probe[1:])).stdout
