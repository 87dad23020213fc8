"""This release beside each earlier one, as while the nodes of a cluster are upgraded one at a time."""

import functools
import itertools
import subprocess
import sys

import pytest

from tests.harness.plugin import COMMAND, DEK, cli, save_secret
from tests.harness.processes import ROOT, run
from tests.integration.cluster.test_apiserver import config_for

pytestmark = pytest.mark.releases


@pytest.fixture(scope="session")
def command_of(shared_folder):
    @functools.cache
    def install(commit):
        venv = shared_folder / commit
        run(sys.executable, "-m", "venv", venv)
        run(venv / "bin/pip", "install", f"git+file://localhost{ROOT}@{commit}")
        return venv / "bin/kmsplugin"

    return install


@pytest.mark.parametrize("commit", ["40803c6", "8733a28", "83d3624"])
@pytest.mark.parametrize("kind", ["local", "vault", "pkcs11"])
def test_each_opens_the_others_ciphertexts_under_the_same_key_ids(
    new_plugin, command_of, transit, softhsm, folder, commit, kind
):
    old, new = new_plugin(), new_plugin()
    backend = {"local": new.local, "vault": transit.backend(), "pkcs11": softhsm.backend()}[kind]
    public_key = cli("recovery-key", folder / "recovery.pem").stdout.strip()
    if kind != "vault":
        new.configure(backend).run("key", "init", *(["--no-recovery-key"] if kind == "local" else []))
    for hierarchy, recovery in itertools.product((False, True), (None, public_key)):
        for plugin, command in ((old, command_of(commit)), (new, COMMAND)):
            plugin.configure(backend, key_hierarchy=hierarchy, recovery_public_key=recovery).restart(command=[command])
        assert old.status().key_id == new.status().key_id
        assert old.decrypt(new.encrypt()) == new.decrypt(old.encrypt()) == DEK
        new.run("key", "rotate", *(transit.operator() if kind == "vault" else ()))


def test_the_last_release_reads_a_v1_keyring_after_every_command_and_its_export(plugin, command_of, etcd, folder):
    def old(*arguments):
        return run(command_of("83d3624"), *arguments)

    old("key", "init", "--config", plugin.config)
    plugin.run("key", "rotate", "--stage")
    plugin.run("key", "activate")
    etcd.store("/registry/secrets/default/one", wrapped := plugin.start().encrypt())
    plugin.run("key", "retire", "1", *etcd.flags, "--force")
    save_secret(folder / "export.json", plugin.run("key", "export").stdout)
    old("key", "import", folder / "export.json", "--keyring", folder / "imported.json")
    for keyring in (plugin.keyring, folder / "imported.json"):
        plugin.configure({"type": "local", "keyring": keyring}).restart(command=[command_of("83d3624")])
        assert plugin.status().key_id == wrapped.key_id and plugin.decrypt(wrapped) == DEK


def test_todays_commands_understand_the_earlier_daemon(plugin, command_of, etcd):
    plugin.start("--init", command=[command_of("83d3624")])
    etcd.store("/registry/secrets/default/one", plugin.encrypt())
    plugin.run("verify", *etcd.flags)
    plugin.run("package", "may-restart")
    for command in ("status", "doctor"):
        assert "and the running daemon is 0.2.0" in plugin.run(command, code=None).stdout
    backup = plugin.keyring.read_bytes()
    lost = plugin.json("key", "rotate")["key"]["id"]
    plugin.keyring.write_bytes(backup)
    assert "are lost" in plugin.run("package", "may-restart", code=1).stderr
    assert plugin.json("status")["lost_key_ids"] == [lost]


@pytest.mark.parametrize("commit", ["40803c6", "8733a28"])
def test_a_daemon_that_is_too_old_gets_one_clear_message(plugin, command_of, commit):
    plugin.start("--init", command=[command_of(commit)])
    before = plugin.keyring.read_bytes()
    for command in (("status",), ("doctor",), ("key", "rotate"), ("package", "may-restart")):
        said = plugin.run(*command, code=None)
        assert said.returncode and plugin.keyring.read_bytes() == before
        assert "needs 0.2.0 or later" in said.stderr + said.stdout
    plugin.run("key", "export")
    plugin.restart().run("doctor")


def test_each_reads_the_others_records(new_cluster, command_of):
    """On 1.29 an apiserver does not show its file, so `check` passes only on the other node's record."""
    one, two = new_cluster(2, config_for, oldest=True)
    two.plugin.restart(command=[command_of("8733a28")])

    def old_check():
        flags = ("--config", two.plugin.config, "--encryption-config", two.api.encryption_config, *two.reach)
        return subprocess.run([command_of("8733a28"), "check", *flags], capture_output=True).returncode

    assert old_check() == 1
    one.check()
    assert old_check() == 0


def test_a_node_with_the_last_release_is_named_and_nothing_encrypts_with_a_new_key(new_cluster, command_of):
    one, two, old = nodes = new_cluster(3, config_for)
    old.plugin.restart(command=[command_of("83d3624")])
    before = [node.plugin.keyring.read_bytes() for node in nodes]
    for node in (two, one):
        said = node.run("rotate-keys", "--wait", "0s", within=node.inside, code=3).stdout
    assert "on cp-3, which needs release 0.3.0" in said
    flags = ("--config", old.plugin.config, *old.reach)
    assert subprocess.run([command_of("83d3624"), "rotate-keys", *flags], capture_output=True).returncode == 1
    assert [node.plugin.keyring.read_bytes() for node in nodes] == before
    # The first runs only leave each node's record.
    subprocess.run([command_of("83d3624"), "check", *flags], capture_output=True)
    two.check(code=None)
    for node in (one, two):
        node.check()
    run(command_of("83d3624"), "check", *flags)
