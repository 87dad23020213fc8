"""New keys and new configs reach a running daemon."""

import shutil

from tests.harness.plugin import DEK, refusal
from tests.harness.processes import wait_until


def test_rotate_shows_in_status_at_once_and_old_versions_stay_readable(plugin):
    plugin.configure(refresh_interval="1h").start("--init")
    wrapped = [plugin.encrypt()]
    for version in (2, 3):
        result = plugin.json("key", "rotate")
        assert result["key"]["version"] == version
        assert result["key"]["id"] == result["daemon_key_id"] == plugin.status().key_id
        wrapped.append(plugin.encrypt())
    plugin.restart()
    assert [plugin.decrypt(each) for each in wrapped] == [DEK] * 3


def test_staging_lets_every_node_read_a_key_before_any_writes_with_it(daemon, new_plugin):
    other = new_plugin().configure(refresh_interval="1h")
    shutil.copy(daemon.keyring, other.keyring)
    old = other.start().status().key_id
    assert daemon.status().key_id == old
    staged = daemon.json("key", "rotate", "--stage")
    assert staged["daemon_key_id"] == old and not staged["key"]["active"]
    assert "staged" in daemon.run("key", "list").stdout
    shutil.copy(daemon.keyring, other.keyring)
    daemon.run("key", "activate")
    wrapped = daemon.encrypt()
    assert wrapped.key_id == staged["key"]["id"]
    # Its next refresh is an hour away, so only the unknown id can have made it look.
    assert other.decrypt(wrapped) == DEK
    assert other.status().key_id == old


def test_a_keyring_that_is_copied_in_is_taken_up(daemon, new_plugin):
    other = new_plugin()
    shutil.copy(daemon.keyring, other.keyring)
    new = other.json("key", "rotate")
    assert new["daemon_key_id"] is None
    shutil.copy(other.keyring, daemon.keyring)
    assert daemon.wait_for(lambda status: status.key_id == new["key"]["id"]).healthz == "ok"


def test_a_damaged_or_missing_keyring_is_a_failure_and_not_a_lost_key(daemon):
    wrapped, whole = daemon.encrypt(), daemon.keyring.read_bytes()
    for damage, cause in (
        (lambda: daemon.keyring.write_bytes(whole[:90]), "damaged"),
        (daemon.keyring.unlink, "No such"),
    ):
        damage()
        wait_until(lambda cause=cause: cause in daemon.wait_for_state("failed")["cause"])
        assert (daemon.status().healthz, daemon.status().key_id) == ("ok", wrapped.key_id)
        assert daemon.decrypt(wrapped) == daemon.decrypt(daemon.encrypt()) == DEK
        daemon.keyring.write_bytes(whole)
        daemon.wait_for_state("ok")
    assert not daemon.logs("keys_lost")


def test_an_older_keyring_is_followed_and_the_lost_ids_are_named(daemon):
    first, backup = daemon.status().key_id, daemon.keyring.read_bytes()
    daemon.run("key", "rotate")
    wrapped, newest = daemon.encrypt(), daemon.keyring.read_bytes()
    daemon.keyring.write_bytes(backup)
    daemon.wait_for(lambda status: status.key_id == first)
    (line,) = daemon.logs("keys_lost")
    assert line["level"] == "error" and line["key_ids"] == [wrapped.key_id]
    assert "`kmsplugin reencrypt` before any apiserver restarts" in line["message"]
    assert daemon.decrypt(wrapped) == DEK
    assert wrapped.key_id in daemon.json("status")["warnings"][0]
    daemon.keyring.write_bytes(newest)
    wait_until(lambda: not daemon.json("status")["warnings"])
    assert daemon.decrypt(wrapped) == DEK


def test_a_bad_config_is_logged_and_the_old_one_stays(daemon):
    key_id = daemon.status().key_id
    line = daemon.reload(key_heirarchy=True, event="reload_problem")
    assert "'key_heirarchy'; did you mean key_hierarchy?" in line["message"]
    assert daemon.status().key_id == key_id
    assert "key_heirarchy" in daemon.json("status", "--socket", daemon.socket)["warnings"][0]
    daemon.reload(key_heirarchy=None, key_hierarchy=True)
    assert daemon.status().key_id == key_id + "+h" and not daemon.json("status")["warnings"]


def test_two_backends_with_one_key_are_a_config_error(daemon):
    twin = {"type": "local", "keyring": shutil.copy(daemon.keyring, daemon.folder / "twin.json")}
    message = f"backends local and local#2 both list {daemon.status().key_id}"
    assert message in daemon.reload(daemon.local, twin, event="reload_problem")["message"]
    assert daemon.stop() == 0
    assert message in daemon.run("serve", code=2).stderr


def test_a_reload_waits_for_a_new_writer_that_does_not_work_yet(daemon, transit, relay):
    wrapped = daemon.encrypt()
    relay.refuse()
    line = daemon.reload(transit.backend(address=relay.url), daemon.local, event="reload_problem")
    assert "Connection refused" in line["message"]
    assert (daemon.status().healthz, daemon.encrypt().key_id) == ("ok", wrapped.key_id)
    relay.restore()
    daemon.wait_for(lambda status: status.key_id.startswith("vault:"))
    assert daemon.decrypt(wrapped) == DEK and not daemon.json("status")["warnings"]


def test_a_backend_that_is_taken_out_takes_its_deks_along(daemon, transit):
    wrapped = daemon.encrypt()
    daemon.reload(transit.backend(), daemon.local)
    daemon.reload(transit.backend())
    assert daemon.logs("keys_dropped")[0]["key_ids"] == [wrapped.key_id]
    assert refusal(daemon.decrypt, wrapped)[0] == "NOT_FOUND"
