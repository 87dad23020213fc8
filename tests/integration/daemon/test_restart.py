"""The daemon finds out whether it would come back from a restart, and no command makes it drop its last keys."""

import pytest

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.tool.client import DaemonClient
from tests.harness.hsm import PIN
from tests.harness.plugin import DEK, save_secret
from tests.harness.processes import free_port, wait_until
from tests.integration.backends.test_vault_login import approle


def test_a_config_that_was_changed_and_not_loaded_fails_every_proof(daemon, transit, etcd):
    etcd.store("/registry/secrets/a/one", daemon.encrypt())
    daemon.configure(cache={"size": 5}).run("verify", *etcd.flags)
    found = daemon.configure(transit.backend()).run("verify", *etcd.flags, code=1).stdout
    assert "could not decrypt 1 object in secrets" in found and "do not reload or restart" in found
    assert "fix: reload the daemon\n" not in daemon.run("doctor", code=1).stdout
    # It would open everything, and also begin to encrypt with a key that other nodes may lack.
    assert (
        "check --next-config"
        in daemon.configure(transit.backend(), daemon.local).run("verify", *etcd.flags, code=1).stdout
    )
    daemon.config.write_text("sokcet = 1")
    assert "would not start again" in daemon.run("verify", *etcd.flags, "--socket", daemon.socket, code=1).stdout
    daemon.configure(daemon.local).run("verify", *etcd.flags)
    assert not daemon.json("status")["warnings"]


@pytest.mark.slow
def test_it_finds_an_expired_secret_id_by_itself_and_never_tries_it(plugin, transit, vault, relay, etcd, folder):
    auth = approle(transit, folder)
    plugin.configure(transit.backend(address=relay.url, auth=auth), restart_check_interval="300ms")
    etcd.store(
        "/registry/secrets/a/one", plugin.configure(metrics_address=f"127.0.0.1:{free_port()}").start().encrypt()
    )
    plugin.run("verify", *etcd.flags)
    role = f"auth/{auth['mount']}/role/node"
    vault.write(f"{role}/secret-id/destroy", secret_id=auth["secret_id_file"].read_text().strip())
    wait_until(lambda: plugin.metrics()["kmsplugin_restart_problem",])
    logins, status = relay.count("/login"), plugin.json("status")
    assert status["state"] == "ok" and "Vault would reject the login" in status["restart_problem"]
    for _ in range(6):
        assert "after a restart, the daemon could not use vault:" in plugin.run("verify", *etcd.flags, code=1).stdout
    plugin.run("package", "may-restart", code=1)
    assert relay.count("/login") == logins == 1
    save_secret(auth["secret_id_file"], vault.write(f"{role}/secret-id")["data"]["secret_id"])
    wait_until(lambda: not plugin.metrics()["kmsplugin_restart_problem",])
    plugin.run("verify", *etcd.flags)


def test_a_token_whose_file_is_gone_does_not_pass(plugin, transit):
    plugin.configure(transit.backend()).start()
    transit.token_file.unlink()
    assert plugin.encrypt() and "cannot read token file" in plugin.run("package", "may-restart", code=1).stderr


def test_a_trial_spends_no_pin_attempt_and_a_reload_tries_a_new_pin_without_risk(plugin, shim, etcd):
    plugin.configure(shim.backend()).run("key", "init")
    etcd.store("/registry/secrets/a/one", plugin.start().encrypt())
    logins = shim.logins()
    plugin.run("package", "may-restart")
    save_secret(shim.hsm.pin_file, "wrong-pin")
    assert "no login has been made with" in plugin.run("package", "may-restart", code=1).stderr
    plugin.configure(shim.backend(timeout="9s")).run("verify", *etcd.flags, code=1)
    assert shim.logins() == logins
    assert "wrong PIN" in plugin.reload(shim.backend(), event="reload_problem")["message"]
    assert shim.logins() == logins + 1 and plugin.encrypt()
    save_secret(shim.hsm.pin_file, PIN)
    plugin.hang_up()
    plugin.run("package", "may-restart")


def test_no_new_keyring_takes_the_place_of_a_deleted_one_that_the_daemon_still_serves(daemon, new_plugin):
    wrapped, backup, other = daemon.encrypt(), daemon.keyring.read_text(), new_plugin()
    other.run("key", "init")
    daemon.keyring.unlink()
    for command in (("init",), ("import", other.keyring)):
        refusal = daemon.run("key", *command, code=1).stderr
        assert "would hide that it is lost" in refusal and "do not restart" in refusal
    assert daemon.decrypt(wrapped) == DEK and not daemon.keyring.exists()
    daemon.run("key", "init", "--keyring", daemon.folder / "elsewhere.json")
    daemon.run("key", "import", input=backup)
    assert daemon.restart().decrypt(wrapped) == DEK


@pytest.mark.parametrize("harm", ["delete", "cut", "replace"])
def test_the_last_copy_of_a_keyring_serves_past_any_grace_and_passes_no_proof(plugin, new_plugin, etcd, harm):
    wrapped = plugin.configure(outage_grace="0s", cache={"size": 0}).start("--init").encrypt()
    etcd.store("/registry/secrets/a/one", wrapped)
    backup = plugin.keyring.read_text()
    if harm == "delete":
        plugin.keyring.unlink()
    else:
        plugin.keyring.write_text(backup[:50] if harm == "cut" else new_plugin().start("--init").keyring.read_text())
    plugin.run("verify", *etcd.flags, code=1)
    plugin.run("doctor", *etcd.flags, code=1)
    plugin.hang_up()
    assert plugin.status().healthz == "ok" and plugin.decrypt(wrapped) == plugin.decrypt(plugin.encrypt()) == DEK
    if harm != "replace":
        assert "may hold the last copy" in plugin.run("status", code=1).stdout
    plugin.keyring.write_text(backup)
    plugin.run("verify", *etcd.flags)


def test_a_reload_that_lacks_the_key_in_use_is_refused_until_that_key_has_failed(daemon, transit):
    daemon.reload(transit.backend(), daemon.local, cache={"size": 0})
    wrapped = daemon.encrypt()
    assert "`kmsplugin migrate --to FILE`" in daemon.reload(daemon.local, event="reload_problem")["message"]
    assert daemon.decrypt(wrapped) == DEK and daemon.status().key_id == wrapped.key_id
    transit.delete()
    daemon.wait_for_state("failed")
    daemon.hang_up()
    assert daemon.status().key_id.startswith("local:")


def test_a_reload_does_not_hide_another_reason_why_a_restart_would_fail(plugin, transit):
    plugin.configure(transit.backend()).start()
    transit.token_file.unlink()
    plugin.run("package", "may-restart", code=1)
    plugin.reload(log_level="debug")
    assert "cannot read token file" in plugin.json("status")["restart_problem"]


def test_a_key_that_was_lent_passes_no_proof_and_a_refused_loan_is_forgotten(daemon, new_plugin, etcd):
    other, client = new_plugin().start("--init"), DaemonClient(SocketAddress(str(daemon.socket)))
    etcd.store("/registry/secrets/a/one", wrapped := other.encrypt())
    assert not client.reload([other.keyring.read_text()]).reload_problem and daemon.decrypt(wrapped) == DEK
    (file := daemon.folder / "file.yaml").write_text(daemon.run("encryption-config").stdout)
    for command in (("doctor",), ("check", "--next-encryption-config", file)):
        said = daemon.run(*command, *etcd.flags, "--encryption-config", file, code=1, off_node=True).stdout
        assert "only lent" in said

    assert "both list" in client.reload([daemon.keyring.read_text()]).reload_problem
    daemon.hang_up()
    assert daemon.decrypt(wrapped) == DEK
