"""The playbooks in deploy/ansible, on local connections. `make test-systemd` has them install the package."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from kmsplugin.daemon.backends.recovery import read_key
from tests.harness import decoder
from tests.harness.plugin import COMMAND
from tests.harness.processes import ROOT
from tests.integration.rollout.test_enable import OURS


class Ansible:
    """Each host's Python is a script that enters that node."""

    def __init__(self, folder, nodes):
        self.folder, self.output = folder, ""
        folder.mkdir()
        for node in nodes:
            start = shlex.join(["env", "KUBECONFIG=", *node.inside, sys.executable])
            config = f'export KMSPLUGIN_CONFIG="${{KMSPLUGIN_CONFIG:-{node.plugin.config}}}"'
            (folder / node.name).write_text(f'#!/bin/sh\necho "$@" >>{folder}/files\n{config}\nexec {start} "$@"\n')
            (folder / node.name).chmod(0o700)
        hosts = (f"{n.name} ansible_connection=local ansible_python_interpreter={folder / n.name}\n" for n in nodes)
        (folder / "hosts").write_text("[control_plane]\n" + "".join(hosts))

    def play(self, name, *arguments, ok=True, **variables):
        own = {
            "HOME": self.folder,
            "PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}",
            "LC_ALL": "C.UTF-8",
            "KMSPLUGIN_CONFIG": "",
        }
        own |= {"ANSIBLE_LOG_PATH": self.folder / "log", "ANSIBLE_INTERNAL_POLL_INTERVAL": "0.1"}
        program = Path(sys.executable).with_name("ansible-playbook")
        command = [program, "-vvvv", "-i", self.folder / "hosts", ROOT / "deploy/ansible" / name, *arguments]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, env=os.environ | own | variables, text=True, **streams)
        self.output += done.stdout
        assert (done.returncode == 0) == ok, done.stdout[done.stdout.rfind("TASK [") :][-6000:]
        return done.stdout

    def assert_no_leak(self, node):
        """A module that is not piped is a file, with its arguments in it."""
        assert not (self.folder / "files").read_text().strip()
        left = "".join(path.read_text(errors="replace") for path in self.folder.rglob("*") if path.is_file())
        secrets = [entry["key"] for entry in json.loads(node.plugin.keyring.read_text())["keys"]]
        assert secrets and "Import it" in left and not [each for each in secrets if each in left + self.output]


def versions(node):
    return {
        key["version"]: key["active"]
        for key in json.loads(node.run("key", "list", "--json").stdout)["backends"][0]["keys"]
    }


@pytest.mark.rollout
def test_no_second_key_is_made_and_no_key_is_let_out(cluster, new_folder):
    one, two = nodes = cluster.add(key=None), cluster.add(key=None)
    ansible, keyring_only = Ansible(new_folder("ansible"), nodes), ("enable.yaml", "--tags", "keyring")
    assert "every host" in ansible.play(*keyring_only, "--limit", "cp-1", ok=False)
    assert "every host" in ansible.play(*keyring_only, ok=False, ANSIBLE_KEEP_REMOTE_FILES="1")

    # A keyring that does not open is not a missing one.
    two.plugin.keyring.write_text("damaged")
    ansible.play(*keyring_only, ok=False)
    assert not one.plugin.keyring.exists()

    # The first host is the new one.
    two.plugin.keyring.unlink()
    two.run("key", "init")
    ansible.play(*keyring_only)
    assert one.run("key", "export").stdout == two.run("key", "export").stdout
    (saved,) = ansible.folder.glob("kmsplugin-recovery-*.pem")
    assert not list(two.plugin.folder.glob("*.pem")) and saved.read_text().splitlines()[1] not in ansible.output
    assert read_key(saved).public.fingerprint == decoder.recovery_key_of(one.plugin.keyring.read_text())

    one.plugin.keyring.unlink()
    one.run("key", "init")
    assert "version 1" in ansible.play(*keyring_only, ok=False).rpartition("no_log hides it")[2]
    ansible.assert_no_leak(one)
    ansible.assert_no_leak(two)


@pytest.mark.rollout
@pytest.mark.timeout(1500)
def test_the_playbooks_enable_and_rotate_and_go_on_after_an_interruption(cluster, new_folder):
    one, two = nodes = cluster.add(key=None), cluster.add(key=None)
    one.kubectl("create", "secret", "generic", "one", "--from-literal=value=the-content")
    ansible = Ansible(new_folder("ansible"), nodes)
    # With no systemd here, `enable` cannot start the daemons.
    ansible.play("enable.yaml", "--tags", "keyring")
    for node in nodes:
        cluster.start_daemon(node, key="own")
    ansible.play("enable.yaml")
    assert cluster.stored().startswith(OURS)
    assert ansible.play("enable.yaml").count("changed=0") == 2

    # A node that the inventory leaves out would never get the key.
    assert "cp-2" in Ansible(new_folder("ansible"), [one]).play("rotate.yaml", ok=False).rpartition("TASK [")[2]
    assert versions(one) == {1: True}
    with cluster.traffic():
        ansible.play("rotate.yaml")
        assert versions(one) == versions(two) == {1: False, 2: True} and b"local:v2:" in cluster.stored()
        ansible.play("rotate.yaml")
    assert b"local:v3:" in cluster.stored()
    ansible.assert_no_leak(two)
