"""What must not stop the daemon, or hide behind a healthy Status: its log, its socket, and signals."""

import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness.plugin import COMMAND, DEK, decrypt_request, refusal
from tests.harness.processes import ROOT, Process, free_port, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def serve(plugin):
    started = []

    def start(*prefix, **streams):
        started.append(subprocess.Popen([*prefix, COMMAND, "serve", "--init", "--config", plugin.config], **streams))
        wait_until(plugin.socket.exists)
        plugin.connect(f"unix:{plugin.socket}")
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_log_that_nobody_reads_costs_lines_and_no_call(plugin, serve, kind):
    reader, writer = os.pipe() if kind == "pipe" else (end.detach() for end in socket.socketpair())
    process = serve(stderr=writer)
    os.close(writer)
    # The longest key id is logged as more than a pipe takes at once.
    wrapped, calls = plugin.encrypt(), 300
    for _ in range(calls):
        refusal(plugin.decrypt, wrapped, key_id="é" * 1024)
    assert plugin.decrypt(wrapped) == DEK and plugin.status().healthz == "ok"
    report = plugin.json("status")
    assert report["log_lines_dropped"] and "nothing reads standard error" in report["warnings"][-1]

    with os.fdopen(reader, "rb") as log:
        lines = []
        while not lines or lines[-1]["event"] != "log_dropped":
            lines.append(json.loads(log.readline()))
        assert lines[-1]["lines"] + sum(line["event"] == "call" for line in lines) == calls + 2
        for _ in range(calls):
            refusal(plugin.decrypt, wrapped, key_id="é" * 1024)
        process.terminate()
        assert process.wait(30) == 0


@pytest.mark.parametrize("redirection", ["2>&-", "<&- >&- 2>&-", "2>/dev/full", "2>&1 | true"])
def test_with_no_log_at_all_it_serves_and_says_so(plugin, serve, redirection):
    if "|" in redirection:
        process = serve(stderr=subprocess.PIPE)
        process.stderr.close()
    else:
        process = serve("sh", "-c", f'exec "$@" {redirection}', "sh")
    assert plugin.decrypt(plugin.encrypt()) == DEK
    report = plugin.json("status")
    assert report["log_lines_dropped"] >= 2 and "cannot write to standard error" in report["warnings"][0]
    process.terminate()
    assert process.wait(30) == 0


def test_a_socket_that_is_removed_is_bound_again_and_old_connections_go_on(plugin):
    path = plugin.folder / "run/kms.sock"
    plugin.configure(socket=path).spawn("--init")
    wait_until(path.exists)
    plugin.connect(f"unix:{path}")
    wrapped = plugin.encrypt()
    for remove in (path.unlink, lambda: shutil.rmtree(path.parent)):
        remove()
        wait_until(path.exists)
        assert plugin.json("status")["cache"]["entries"] == 1 and plugin.decrypt(wrapped) == DEK
    assert "another kmsplugin is serving" in plugin.run("serve", code=1).stderr
    assert plugin.stop() == 0 and not list(path.parent.iterdir())


def test_a_socket_that_another_process_has_taken_is_reported_and_never_removed(plugin):
    plugin.configure(metrics_address=f"127.0.0.1:{free_port()}").start("--init")
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(plugin.folder / "other.sock"))
        other.listen(1000)
        (plugin.folder / "other.sock").replace(plugin.socket)
        theirs = plugin.socket.stat().st_ino
        wait_until(lambda: "another process is serving" in plugin.get("/readyz").text)
        assert plugin.get("/readyz").status_code == 503 and plugin.get("/livez").ok
        assert plugin.stop() == 0 and plugin.socket.stat().st_ino == theirs


def test_a_sighup_at_any_moment_of_the_start_is_a_reload(plugin):
    plugin.run("key", "init")
    unit = (ROOT / "systemd/kmsplugin.service").read_text().replace("/opt/kmsplugin/bin/kmsplugin", COMMAND)
    start = shlex.split(re.search("^ExecStart=(.*)", unit, re.M)[1])
    plugin.process = Process(start, plugin.folder / "daemon.log", {"KMSPLUGIN_CONFIG": str(plugin.config)})
    plugin.connect(f"unix:{plugin.socket}")
    wait_until(lambda: b"python" in Path(f"/proc/{plugin.process.pid}/cmdline").read_bytes(), pause=0.001)
    while not plugin.socket.exists():
        plugin.process.signal(signal.SIGHUP)
        assert plugin.process.popen.poll() is None
        time.sleep(0.005)
    plugin.process.wait_until(lambda: plugin.logs("reload"), "it reloaded")
    assert plugin.decrypt(plugin.encrypt()) == DEK


def test_a_reload_strands_no_call(plugin, transit, relay):
    plugin.configure(transit.backend(address=relay.url, timeout="1m"), refresh_interval="1h").start()
    cold = plugin.encrypt()
    transit.rotate()
    rotated = plugin.configure(transit.backend()).restart().encrypt()
    transit.rotate()
    plugin.configure(transit.backend(address=relay.url, timeout="1m")).restart()
    unknown = f"vault:{transit.name}:v4:{'0' * 16}"
    relay.hang()
    before = len(relay.requests)
    with ThreadPoolExecutor() as pool:
        in_flight = plugin.stub.Decrypt.future(decrypt_request(cold), timeout=60)
        waiting = pool.submit(refusal, plugin.decrypt, rotated, key_id=unknown, timeout=60)
        wait_until(lambda: len(relay.requests) >= before + 2)
        plugin.reload(transit.backend())
        assert waiting.result(20)[0] == "NOT_FOUND"
    relay.restore()
    assert in_flight.result().plaintext == DEK


def test_a_kill_does_not_take_away_the_line_of_a_call_that_was_answered(daemon):
    daemon.decrypt(daemon.encrypt(), uid="the-last")
    daemon.kill()
    assert daemon.logs("call")[-1]["uid"] == "the-last"
