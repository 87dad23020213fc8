"""Commands that change a keyring never lose a key."""

import json
import os
import resource
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kmsplugin.daemon.backends.local.backend import LocalBackend
from tests.harness.processes import require_root

# Runs `key rotate`, and is killed just before its Nth call that changes the disk.
KILLED = """
import os, signal, sys
from kmsplugin.__main__ import main
left = int(sys.argv.pop(1))
def deadly(call):
    def wrapper(*arguments, **options):
        global left
        if (left := left - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*arguments, **options)
    return wrapper
for name in ("unlink", "fdopen", "fchmod", "fsync", "replace"):
    setattr(os, name, deadly(getattr(os, name)))
main()
"""


def ids(plugin, *flags):
    return [key["id"] for key in plugin.json("key", "list", *flags)["backends"][0]["keys"]]


def test_init_makes_a_private_keyring_once(plugin):
    made = plugin.json("key", "init", umask=0)["key"]["id"]
    assert stat.S_IMODE(plugin.keyring.stat().st_mode) == 0o600
    assert "exists" in plugin.run("key", "init", code=1).stderr
    assert ids(plugin) == [made]


def test_racing_commands_lose_no_key(plugin):
    with ThreadPoolExecutor(6) as pool:
        inits = list(pool.map(lambda _: plugin.json("key", "init", "--no-recovery-key", code=None), range(3)))
        rotations = list(pool.map(lambda _: plugin.json("key", "rotate"), range(6)))
    made = [result["key"]["id"] for result in inits + rotations if result["ok"]]
    assert len(made) == 7 and sorted(made) == ids(plugin)


def test_a_rotation_killed_at_any_step_loses_no_key(plugin):
    plugin.run("key", "init", "--no-recovery-key")
    after = ids(plugin)
    for step in range(20):
        command = [sys.executable, "-c", KILLED, str(step), "key", "rotate", "--config", plugin.config]
        code = subprocess.run(command, capture_output=True).returncode
        before, after = after, [kek.id for kek in LocalBackend(plugin.keyring).list_keys().keys]
        assert after[: len(before)] == before
        if code != -signal.SIGKILL:
            break
    assert code == 0 and step > 4
    assert sorted(path.name for path in plugin.folder.iterdir()) == ["config.toml", "keyring.json"]


def test_a_write_that_fails_leaves_the_keyring_as_it_was(plugin):
    plugin.run("key", "init", "--no-recovery-key")
    before = plugin.keyring.read_bytes()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    assert "File too large" in plugin.run("key", "rotate", code=1, preexec_fn=limit).stderr
    assert plugin.keyring.read_bytes() == before


def test_root_keeps_the_owner_and_mode_that_the_service_user_needs(plugin):
    require_root()
    os.chown(plugin.folder, 4242, 4243)
    plugin.run("key", "init", "--no-recovery-key")
    assert (plugin.keyring.stat().st_uid, plugin.keyring.stat().st_gid) == (4242, 4243)
    os.chown(plugin.keyring, 0, 4244)
    plugin.keyring.chmod(0o640)
    plugin.run("key", "rotate")
    info = plugin.keyring.stat()
    assert (info.st_uid, info.st_gid, stat.S_IMODE(info.st_mode)) == (0, 4244, 0o640)


def test_a_linked_keyring_is_changed_where_it_lives(plugin, folder):
    real = folder / "real.json"
    plugin.keyring.symlink_to(real)
    plugin.run("key", "init", code=1)
    plugin.run("key", "init", "--no-recovery-key", "--keyring", real)
    plugin.run("key", "rotate")
    assert plugin.keyring.is_symlink() and len(ids(plugin, "--keyring", real)) == 2


@pytest.mark.parametrize("command", ["rotate", "activate", "list"])
def test_a_damaged_keyring_is_named_and_never_written_over(plugin, command):
    plugin.run("key", "init", "--no-recovery-key")
    document = json.loads(plugin.keyring.read_text())
    document["keys"][0]["key"] = "A" * 43 + "="
    plugin.keyring.write_text(text := json.dumps(document))
    assert "version 1 does not match its id" in plugin.run("key", command, code=1).stderr
    assert plugin.keyring.read_text() == text


def test_activate_takes_a_version(plugin):
    plugin.run("key", "init", "--no-recovery-key")
    second = plugin.json("key", "rotate", "--stage")["key"]["id"]
    plugin.run("key", "rotate", "--stage")
    assert plugin.json("key", "activate", "v2")["key"]["id"] == second
    assert [line.split()[-1] for line in plugin.run("key", "list").stdout.splitlines()[1:]] == [
        "decrypt-only",
        "active",
        "staged",
    ]
    assert "there is no version 9" in plugin.run("key", "activate", "9", code=1).stderr
