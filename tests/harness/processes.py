"""Finding, starting and waiting for programs."""

import contextlib
import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CONDA = ROOT / ".tools/conda"
# Below the kernel's own range, and a stretch for each worker, so that a port stays free until it is used.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]) % 10
_PORTS = itertools.cycle(range(20000 + 1000 * _WORKER, 21000 + 1000 * _WORKER))


def missing(what):
    reason = f"needs {what}; see scripts/install-test-servers"
    if os.environ.get("KMSPLUGIN_TEST_NO_SKIPS"):
        pytest.fail(reason)
    pytest.skip(reason)


def find(name):
    """A program from $KMSPLUGIN_TEST_SERVERS, from PATH, or from what `make servers` has installed."""
    places = (
        os.environ.get("KMSPLUGIN_TEST_SERVERS"),
        os.environ["PATH"],
        CONDA / "bin",
        ROOT / ".tools/debian/usr/bin",
        ROOT / ".tools/debian/usr/sbin",
    )
    return shutil.which(name, path=os.pathsep.join(str(place) for place in places if place))


def tool(name):
    return find(name) or missing(name)


def oldest_apiserver():
    path = ROOT / ".tools/oldest/bin/kube-apiserver"
    return str(path) if path.exists() else missing("kube-apiserver 1.29")


def unshare(*kinds):
    """The start of a command that runs in namespaces of its own."""
    command = [tool("unshare"), *kinds, *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        missing(f"the right to run `unshare {' '.join(kinds)}`")
    return command


def library(name):
    found = sorted(path for pattern in (name, f"*/{name}", f"*/*/{name}") for path in Path("/usr/lib").glob(pattern))
    return str(found[0]) if found else missing(name)


def require_root():
    if os.geteuid() != 0:
        missing("root")


def run(*command, env=None, **options):
    done = subprocess.run(
        [str(part) for part in command], env=os.environ | (env or {}), capture_output=True, text=True, **options
    )
    assert done.returncode == 0, f"{command} gave {done.returncode}: {done.stdout}{done.stderr}"
    return done.stdout


def free_port():
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError


def wait_until(condition, what="the condition", seconds=60, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(pause)
    return result


class Process:
    """A child in a process group of its own, with its output in a file."""

    def __init__(self, command, log, env=None, **options):
        self.log = Path(log)
        with self.log.open("ab") as output:
            self.popen = subprocess.Popen(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | (env or {}),
                start_new_session=True,
                **options,
            )
        self.pid = self.popen.pid

    def wait_until(self, condition, what, **options):
        def check():
            assert self.popen.poll() is None, f"it exited before {what}: {self.tail()}"
            return condition()

        return wait_until(check, lambda: f"{what}: {self.tail()}", **options)

    def tail(self):
        return self.log.read_text(errors="replace")[-1500:]

    def signal(self, number):
        if self.popen.poll() is None:
            os.killpg(self.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.popen.wait()

    def kill_with_children(self):
        """A wrapper's child keeps its ports for a moment after the wrapper has gone."""
        self.kill()
        wait_until(lambda: not any(_runs_in_group(stat, self.pid) for stat in _thread_stats()))


def _thread_stats():
    for path in glob.glob("/proc/[0-9]*/task/*/stat"):  # noqa: PTH207, since Path.glob fails on a process that ends.
        with contextlib.suppress(OSError):
            yield Path(path).read_text()


def _runs_in_group(stat, group):
    state, _, its_group = stat.rpartition(")")[2].split()[:3]
    return int(its_group) == group and state not in "ZX"


@contextlib.contextmanager
def repeating(work, pause):
    """Calls `work` again and again on another thread, until the block ends."""
    done = threading.Event()

    def repeat():
        while not done.wait(pause):
            work()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
