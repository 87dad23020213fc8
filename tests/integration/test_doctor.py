"""`doctor` finds each risk, says how to mend it, and changes nothing."""

import json

import pytest

from tests.harness.cluster import follow
from tests.harness.plugin import cli
from tests.harness.vault import TransitKey


def findings(plugin, level, code=0):
    found = plugin.json("doctor", code=code)["findings"]
    assert all(each["mend"] for each in found if each["level"] != "ok")
    return " | ".join(each["message"] for each in found if each["level"] == level)


def test_a_sound_node_has_no_findings_and_is_left_as_it_was(daemon):
    before = daemon.keyring.read_bytes(), sorted(daemon.folder.iterdir())
    assert daemon.run("doctor").stdout.endswith("0 failures, 0 warnings\n")
    assert (daemon.keyring.read_bytes(), sorted(daemon.folder.iterdir())) == before


def test_warnings_exit_0_and_failures_exit_1(plugin):
    assert "No such file" in findings(plugin, "failure", code=1) and not plugin.keyring.exists()
    plugin.run("key", "init", "--no-recovery-key")
    plugin.run("key", "rotate", "--stage")
    keyring = json.loads(plugin.keyring.read_text())
    keyring["keys"][0]["created"] = "2020-01-01T00:00:00Z"
    plugin.keyring.write_text(json.dumps(keyring))
    plugin.keyring.chmod(0o644)
    warnings = findings(plugin, "warning")
    assert all(text in warnings for text in ("world-readable", "days old", "is staged", "no daemon"))
    plugin.keyring.chmod(0o440)
    assert "world-readable" not in findings(plugin, "warning")
    plugin.config.chmod(0o666)
    plugin.socket.write_text("")
    failures = findings(plugin, "failure", code=1)
    assert f"every user can change {plugin.config}" in failures and "is not a socket" in failures
    assert "unknown setting 'sokcet'" in findings(plugin.configure(sokcet="x"), "failure", code=1)


def test_it_sees_a_daemon_that_has_not_been_reloaded(daemon):
    assert "key_hierarchy changed" in findings(daemon.configure(key_hierarchy=True), "failure", code=1)


def test_vault_under_the_shipped_policy_and_tls_has_no_findings(plugin, transit, vault):
    plugin.configure(transit.backend(address=vault.tls_url, ca_file=vault.ca.file), key_hierarchy=True).start()
    assert not findings(plugin, "warning")
    transit.grant(deny=["hmac"])
    assert "/hmac/" in findings(plugin, "failure", code=1)
    transit.grant(deny=["decrypt"])
    assert "/decrypt/" in findings(plugin, "failure", code=1)


def test_it_finds_vaults_risky_settings(plugin, vault):
    transit = TransitKey(vault, exportable=True, allow_plaintext_backup=True)
    vault.write(f"{transit.path}/config", deletion_allowed=True)
    plugin.configure(transit.backend(auth={"method": "token", "token_file": vault.root_token_file}))
    warnings = findings(plugin, "warning")
    for text in ("exportable", "allow_plaintext_backup", "deletion_allowed", "may create keys", "plain HTTP"):
        assert text in warnings


def test_it_finds_a_vault_inside_the_cluster_even_when_it_cannot_log_in(plugin, transit):
    # With no token there is no request, so nothing is sent to this address.
    transit.token_file.unlink()
    plugin.configure(transit.backend(address="https://vault.vault.svc:8200"))
    assert "inside the cluster" in findings(plugin, "warning", code=1)


def test_it_finds_a_tokens_risky_settings(plugin, softhsm):
    softhsm.make_aes("kek", "--extractable")
    warnings = findings(plugin.configure(softhsm.backend()), "warning")
    assert all(text in warnings for text in ("usable without login", "is extractable", "not sensitive"))


def test_a_missing_config_is_a_finding(folder):
    assert "cannot read config" in cli("doctor", "--config", folder / "absent", code=1).stdout


@pytest.mark.parametrize("first", ["vault", "another keyring"])
def test_its_advice_restores_a_keyring_that_is_not_the_first_backend(daemon, transit, etcd, folder, first):
    """As in the middle of a migration."""
    etcd.store("/registry/secrets/default/one", daemon.encrypt())
    other = transit.backend() if first == "vault" else {"type": "local", "keyring": folder / "new.json"}
    if first != "vault":
        daemon.run("key", "init", "--no-recovery-key", "--keyring", other["keyring"])
    daemon.configure(other, daemon.local).kill()
    number = () if first == "vault" else ("--backend", "2")
    (backup := folder / "backup").write_text(daemon.run("key", "export", *number).stdout)
    daemon.keyring.unlink()
    cause = daemon.json("doctor", *etcd.flags, code=1)["findings"][0]
    follow(cause["mend"], "key import", config=daemon.config, fill={"BACKUP": backup})
    assert daemon.start().json("status")["state"] == "ok"
    daemon.run("key", "import", backup, *number)
