"""Keys travel between nodes by `key export` and `key import`."""

import json
import os
import pty
import stat
import subprocess

import pytest

from tests.harness.plugin import COMMAND, DEK
from tests.harness.processes import require_root
from tests.integration.backends.test_local import ids


def carry(source, target, *flags, **options):
    return target.json("key", "import", *flags, input=source.run("key", "export").stdout, **options)


def test_new_keys_arrive_staged_and_a_running_daemon_takes_them_at_once(new_plugin):
    one, two = new_plugin().start("--init"), new_plugin().configure(refresh_interval="1h")
    assert carry(one, two)["added"][0]["active"] and stat.S_IMODE(two.keyring.stat().st_mode) == 0o600
    first = two.start().status().key_id
    require_root()
    os.chown(two.keyring, 123, 456)
    two.keyring.chmod(0o640)
    one.run("key", "rotate")
    assert [key["active"] for key in carry(one, two)["added"]] == [False]
    assert len(two.json("status")["backends"][0]["keys"]) == 2 and two.status().key_id == first
    assert two.decrypt(one.encrypt()) == DEK
    info = two.keyring.stat()
    assert (info.st_uid, info.st_gid, stat.S_IMODE(info.st_mode)) == (123, 456, 0o640)
    assert carry(one, two)["added"] == [] and two.keyring.stat().st_ino == info.st_ino


def test_a_retired_key_comes_back_only_when_asked_even_with_the_archive_gone(new_plugin):
    one, two = new_plugin(), new_plugin()
    one.run("key", "init", "--no-recovery-key")
    one.run("key", "rotate")
    old, new = ids(one)
    file = json.loads(one.keyring.read_text())
    two.keyring.write_text(json.dumps(file | {"keys": file["keys"][1:]}))
    assert carry(one, two)["left_out"] == [old] and ids(two) == [new]
    carry(one, two, "--retired")
    assert ids(two) == [old, new]


@pytest.mark.parametrize(
    ("given", "cause"),
    [("", "did `kmsplugin key export` fail"), ('{"format": "kmsp', "cut short"), (None, "version 1")],
)
def test_a_bad_import_changes_nothing(new_plugin, given, cause):
    one, two = new_plugin(), new_plugin()
    for each in (one, two):
        each.run("key", "init", "--no-recovery-key")
    before = two.keyring.read_bytes()
    assert cause in two.run("key", "import", input=one.keyring.read_text() if given is None else given, code=1).stderr
    assert "key seal" in carry(two, two, "--tpm", code=1)["error"]
    assert two.keyring.read_bytes() == before


def test_export_refuses_a_terminal_and_makes_its_file_private(plugin):
    plugin.run("key", "init", "--no-recovery-key")
    command, (master, terminal) = [COMMAND, "key", "export", "--config", plugin.config], pty.openpty()
    assert subprocess.run(command, stdout=terminal, stderr=subprocess.DEVNULL).returncode == 2
    for descriptor in (master, terminal):
        os.close(descriptor)
    with (copy := plugin.folder / "copy").open("wb") as file:
        copy.chmod(0o644)
        subprocess.run(command, stdout=file, check=True)
    assert copy.read_bytes() == plugin.keyring.read_bytes() and stat.S_IMODE(copy.stat().st_mode) == 0o600


def test_an_export_and_the_list_have_the_retired_keys_and_an_import_leaves_them_retired(new_plugin, etcd):
    one, two, rebuilt = new_plugin().start("--init"), new_plugin(), new_plugin()
    old, (old_id,) = one.encrypt(), ids(one)
    one.run("key", "rotate")
    carry(one, two)
    etcd.store("/registry/secrets/a/one", one.encrypt())
    for node in (one, two):
        node.run("key", "retire", "1", *etcd.flags)
    assert one.json("key", "list")["retired_versions"] == {"local": [1]}
    assert [line.split()[-1] for line in one.run("key", "list").stdout.splitlines() if old_id in line] == ["retired"]
    assert carry(one, two)["left_out"] == [old_id]
    carry(one, rebuilt)
    assert rebuilt.start().decrypt(old) == DEK and rebuilt.status().key_id == one.status().key_id
