"""The notification protocol, with the test as systemd."""

import secrets
import signal
import socket

import pytest


@pytest.fixture(params=["path", "abstract"])
def manager(request, plugin):
    name = str(plugin.folder / "notify") if request.param == "path" else f"@kmsplugin-test-{secrets.token_hex(8)}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(name.replace("@", "\0"))
        manager.settimeout(60)
        plugin.env = {"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "2000000"}
        yield manager


def heard_before(manager, message):
    heard = []
    while (latest := manager.recv(4096).decode()) != message:
        heard.append(latest)
    return heard


def drain(manager):
    manager.setblocking(False)
    heard = []
    try:
        while True:
            heard.append(manager.recv(4096).decode())
    except BlockingIOError:
        return heard


def test_it_is_ready_and_fed_once_the_socket_serves_even_with_the_backend_down(plugin, manager):
    plugin.keyring.write_text("damaged")
    plugin.spawn()
    assert heard_before(manager, "READY=1")[0].startswith("STATUS=failed; local: keyring")
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(plugin.socket))
    for _ in range(2):
        heard_before(manager, "WATCHDOG=1")
    plugin.process.signal(signal.SIGTERM)
    heard_before(manager, "STOPPING=1")
    assert plugin.process.popen.wait(30) == 0


def test_the_watchdog_starves_when_the_socket_is_gone(plugin, manager):
    plugin.start("--init")
    heard_before(manager, "WATCHDOG=1")
    plugin.socket.unlink()
    plugin.socket.mkdir()  # So that it cannot bind again.
    seen = len(plugin.logs("systemd"))
    plugin.process.wait_until(lambda: len(plugin.logs("systemd")) > seen, "the first missed feed")
    drain(manager)
    plugin.process.wait_until(lambda: len(plugin.logs("systemd")) > seen + 2, "two more")
    assert "WATCHDOG=1" not in drain(manager)
