"""The socket's life, from the first moment to the last."""

import json
import os
import secrets
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.plugin import DEK
from tests.harness.processes import wait_until


def last_words(plugin, *arguments, code=1):
    line = json.loads(plugin.run("serve", *arguments, code=code).stderr.splitlines()[-1])
    assert (line["event"], line["exit_code"]) == ("exit", code)
    return line["message"]


def test_it_is_private_when_first_seen_whatever_the_umask(plugin):
    plugin.spawn("--init", umask=0)
    mode = plugin.process.wait_until(
        lambda: plugin.socket.exists() and plugin.socket.stat().st_mode, "it bound", pause=0
    )
    assert stat.S_IMODE(mode) == 0o600


def test_socket_group_opens_it_to_that_group(plugin):
    group = 4242 if os.geteuid() == 0 else os.getegid()
    info = plugin.configure(socket_group=group).start("--init").socket.stat()
    assert (stat.S_IMODE(info.st_mode), info.st_gid) == (0o660, group)
    assert "no group named absent" in last_words(plugin.configure(socket_group="absent"), code=2)


def test_a_stale_socket_is_replaced(daemon):
    daemon.kill()
    assert daemon.socket.is_socket()
    assert daemon.start().status().healthz == "ok"


def test_a_second_daemon_is_refused_and_the_first_keeps_its_socket(daemon):
    assert f"another kmsplugin is serving on {daemon.socket}" in last_words(daemon)
    assert daemon.json("status")["state"] == "ok"


def test_a_foreign_server_keeps_its_socket(plugin):
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(plugin.socket))
        other.listen()
        assert f"another process is serving on {plugin.socket}" in last_words(plugin, "--init")
        assert plugin.socket.is_socket()


def test_a_file_that_is_no_socket_is_left_alone(plugin):
    plugin.socket.write_text("precious")
    assert f"{plugin.socket} exists and is not a socket" in last_words(plugin, "--init")
    assert plugin.socket.read_text() == "precious"


def test_an_unusable_path_is_named(plugin):
    assert "may have 107" in last_words(plugin, "--init", "--socket", "/" + "x" * 107, code=2)
    assert str(plugin.config) in last_words(plugin, "--init", "--socket", plugin.config / "kms.sock")


@pytest.mark.parametrize("name", ["a%41 b?#.sock", "new/folder/kms.sock", "longest"])
def test_the_path_is_taken_as_written(plugin, name):
    path = plugin.folder / (name if name != "longest" else "x" * (106 - len(str(plugin.folder))))
    plugin.configure(socket=path).spawn("--init")
    plugin.process.wait_until(lambda: plugin.logs("start"), "it started")
    assert path.is_socket() and plugin.json("status")["state"] == "ok"


def test_an_abstract_socket_serves_with_a_warning(plugin):
    name = f"unix:///@kmsplugin-test-{secrets.token_hex(8)}"
    plugin.configure(socket=name).spawn("--init")
    plugin.process.wait_until(lambda: plugin.logs("start"), "it started")
    assert plugin.json("status")["state"] == "ok"
    assert "no permissions" in plugin.logs("socket")[0]["message"]
    assert "another process is serving" in last_words(plugin)


def test_serve_never_makes_a_keyring_unasked_or_over_one(plugin):
    assert f"there is no keyring at {plugin.keyring}" in last_words(plugin)
    assert not plugin.keyring.exists()
    plugin.keyring.write_text("half a keyr")
    assert "damaged" in plugin.start("--init", healthy=False).status().healthz
    assert plugin.keyring.read_text() == "half a keyr"


def test_sigterm_finishes_calls_in_flight_and_leaves_nothing(plugin, transit, relay):
    plugin.configure(transit.backend(address=relay.url), refresh_interval="1h").start()
    relay.hang()
    before = len(relay.requests)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(plugin.encrypt)
        wait_until(lambda: len(relay.requests) > before)
        plugin.process.signal(signal.SIGTERM)
        wait_until(lambda: not plugin.socket.exists())
        relay.restore()
        wrapped = call.result()
    assert plugin.process.popen.wait(30) == 0
    assert plugin.logs()[-1]["event"] == "stop"
    assert sorted(path.name for path in plugin.folder.iterdir()) == ["config.toml", "daemon.log"]
    assert plugin.start().decrypt(wrapped) == DEK


def test_sigterm_is_not_held_up_by_a_hung_backend(plugin, transit, relay):
    relay.hang()
    plugin.configure(transit.backend(address=relay.url, timeout="10m")).start(healthy=False)
    assert plugin.stop() == 0
