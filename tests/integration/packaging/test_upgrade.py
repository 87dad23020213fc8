"""Whether the package's scripts may restart the daemon. `make test-systemd` runs the scripts themselves."""

from tests.harness.plugin import cli


def objection(plugin):
    return plugin.run("package", "may-restart", code=1).stderr


def test_not_in_an_outage(plugin, transit, relay):
    plugin.configure(transit.backend(address=relay.url)).start().run("package", "may-restart")
    relay.refuse()
    assert "degraded" in objection(plugin)


def test_not_if_the_config_on_disk_gives_other_keys_than_the_healthy_daemon_has(daemon, new_plugin):
    other = new_plugin()
    other.run("key", "init")
    daemon.configure(other.local)
    assert f"holds {daemon.status().key_id}, which its config no longer gives" in objection(daemon)


def test_not_if_the_daemon_is_healthy_from_memory_alone(plugin, new_swtpm):
    chip = new_swtpm()
    plugin.env = chip.env
    public_key = cli("recovery-key", plugin.folder / "recovery.pem").stdout.strip()
    plugin.configure(recovery_public_key=public_key).run("key", "init", "--tpm")
    plugin.start().run("package", "may-restart")
    chip.process.kill()
    assert plugin.json("status")["state"] == "ok" and "TPM" in objection(plugin)
