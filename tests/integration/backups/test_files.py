"""Our own reader of etcd's files against real etcd, and against files that are not what they should be."""

import contextlib
import fcntl
import json
import os
import pty
import random
import signal
import sqlite3
import struct
import subprocess
import termios
import zipfile

import pytest

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.snapshot.reader import open_snapshot
from tests.harness.kube import stored_value
from tests.harness.plugin import COMMAND, cli
from tests.harness.processes import run


def current(path):
    with open_snapshot(path, "/registry") as snapshot:
        return {each.key.decode("latin-1"): each.value for each in snapshot.scan("/")}


def problem(path):
    with pytest.raises(KmsError) as caught:
        current(path)
    return str(caught.value).removeprefix(f"{path} ")


def zipped(path, *members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, data in enumerate(members):
            archive.writestr(f"on-demand-{number}", data)
    return path


@pytest.fixture
def backup(etcd, daemon, folder):
    wrapped = daemon.encrypt()
    for number in range(150):
        etcd.store(f"/registry/secrets/a/{number}", wrapped, bytes(number * 40))
    etcd.ctl("snapshot", "save", folder / "backup")
    return folder / "backup"


@pytest.mark.parametrize("seed", range(3))
def test_after_any_history_it_reads_what_etcd_holds(etcd, folder, seed):
    dice, live, history, compacted = random.Random(seed), {}, [], False
    etcd.put("/registry/first", b"")
    for step in range(4):
        for _ in range(dice.choice([1, 40, 400])):
            key = f"/registry/{dice.choice(['secrets/a', 'secrets/b', 'x.io/y'])}/{dice.randrange(120)}"
            size = 1 << 20 if dice.random() < 0.01 else dice.choice([0, 1, 100, 4000, 4096, 9000])
            live[key] = dice.randbytes(size)
            history.append((key, live[key]))
            etcd.put(key, live[key])
        for prefix in dice.sample(sorted(live), min(3, len(live))):
            etcd.ctl("del", "--prefix", prefix)
            live = {key: value for key, value in live.items() if not key.startswith(prefix)}
        if step and dice.random() < 0.6:
            etcd.compact()
            compacted = True
            if dice.random() < 0.5:
                etcd.ctl("defrag")
        etcd.ctl("snapshot", "save", folder / f"{step}.db")
        assert current(folder / f"{step}.db") == etcd.values("/")
        if not compacted:
            with open_snapshot(folder / f"{step}.db", "/registry") as snapshot:
                assert [(each.key.decode(), each.value) for each in snapshot.history()][-2::-1] == history

    expected, member = etcd.values("/"), etcd.folder / "data/member/snap/db"
    assert current(zipped(folder / "zip", (folder / "3.db").read_bytes())) == expected
    assert "is still changing" in problem(member) and "is still changing" in problem(etcd.folder / "data")
    etcd.process.signal(signal.SIGTERM)
    etcd.process.popen.wait(30)
    assert current(member) == current(etcd.folder / "data") == expected
    run("tar", "czf", folder / "data.tgz", "-C", etcd.folder, "data")
    assert current(folder / "data.tgz") == expected


def test_a_snapshot_that_is_cut_or_altered_anywhere_is_refused(backup, folder):
    whole, dice, bad = backup.read_bytes(), random.Random(1), folder / "bad"
    for length in (
        20,
        100,
        4096,
        8192,
        len(whole) // 2,
        len(whole) - 1,
        len(whole) - 33,
        *dice.sample(range(20, len(whole)), 20),
    ):
        bad.write_bytes(whole[:length])
        assert problem(bad).startswith("is cut short"), length
    for at in (16, 40, 4096 + 40, len(whole) - 1, *dice.sample(range(len(whole)), 60)):
        bad.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert problem(bad).startswith("is altered"), at
    refused = cli("snapshot", "list", bad, code=1)
    assert not refused.stdout and "is altered" in refused.stderr
    both = json.loads(cli("snapshot", "keys", bad, backup, "--json", code=1).stdout)
    assert [each["file"] for each in both["files"]] == [str(backup)] and "is altered" in both["error"]


def test_with_no_checksum_damage_to_the_structure_is_refused_and_never_loops(backup, folder):
    whole, dice, bad, refusals = backup.read_bytes()[:-32], random.Random(2), folder / "db", 0
    bad.write_bytes(whole)
    names = current(bad).keys()
    assert "it has no checksum" in cli("snapshot", "keys", bad).stdout and len(names) == 150
    for _ in range(400):
        data, page = bytearray(whole), dice.randrange(2, len(whole) // 4096)
        number = dice.choice([page, page + 1, 0, 2**31, 2**32 - 1, dice.randrange(len(whole) // 4096)])
        struct.pack_into("<I", data, page * 4096 + 4 * dice.randrange(12), number)
        bad.write_bytes(data)
        try:
            assert len(current(bad)) <= len(names)
        except KmsError:
            refusals += 1
    assert refusals > 40


def test_a_file_that_changes_while_it_is_read_gives_no_answer(backup):
    with pytest.raises(KmsError, match="is still changing"), open_snapshot(backup, "/registry") as snapshot:
        history = snapshot.history()
        next(history)
        os.truncate(backup, 8192)
        list(history)


def test_a_foreign_file_is_named_for_what_it_is(backup, folder):
    whole = backup.read_bytes()
    with contextlib.closing(sqlite3.connect(folder / "other.db")) as database:
        database.execute(
            "CREATE VIEW kine AS WITH RECURSIVE n(id) AS (SELECT 1 UNION SELECT id + 1 FROM n) SELECT * FROM n"
        )
    packed = zipped(folder / "zip", whole).read_bytes()
    for data, cause in (
        (b"", "is empty"),
        (b"apiVersion: v1\n", "is not an etcd snapshot"),
        (b"\x1f\x8b" + bytes(99), "cannot be unpacked"),
        ((folder / "other.db").read_bytes(), "not kine's"),
        (whole[:-32].replace(b"meta", b"mete"), "not etcd's"),
        (zipped(folder / "zip", whole, whole).read_bytes(), "holds 2 snapshots: on-demand-0, on-demand-1"),
        (zipped(folder / "zip", bytes(1 << 20)).read_bytes(), "holds none"),
        (packed[: len(packed) // 2], "is cut short"),
        (packed[:-200] + bytes([packed[-200] ^ 1]) + packed[-199:], "altered"),
    ):
        (folder / "file").write_bytes(data)
        assert cause in problem(folder / "file")
    with zipfile.ZipFile(folder / "bomb", "w") as archive:
        archive.writestr("snapshot", whole)
        archive.filelist[0].file_size = 17 << 30
    assert "more than the limit of 16 GiB" in problem(folder / "bomb")
    assert "holds nothing under /own/" in cli("snapshot", "keys", backup, "--etcd-prefix", "own", code=1).stderr


def test_kines_file_is_read_with_its_write_ahead_log_and_left_alone(daemon, folder):
    (folder / "db").mkdir()
    path, wrapped = folder / "db/state?.db", daemon.encrypt()
    columns = "name, created, deleted, create_revision, prev_revision, lease, value, old_value"

    def write(name, data, deleted=0, earlier=(0, None)):
        key = f"/registry/secrets/default/{name}"
        body = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": {"value": data}}
        value = stored_value(key, wrapped, json.dumps(body).encode())
        row = key, int(not earlier[0]), deleted, 0, earlier[0], 0, value, earlier[1]
        return database.execute(f"INSERT INTO kine({columns}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid, value

    def get(name, *flags, **options):
        done = cli("snapshot", "get", path, "secrets", name, "--keyring", daemon.keyring, *flags, **options)
        return json.loads(done.stdout)["data"]["value"] if done.stdout else done.stderr

    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(f"CREATE TABLE kine (id INTEGER PRIMARY KEY AUTOINCREMENT, {columns})")
        database.execute("INSERT INTO kine(name, deleted) VALUES ('compact_rev_key', 0), ('gap-2', 1)")
        first = write("kept", "old", earlier=(999, b"k8s\0plaintext whose own row is gone"))
        write("gone", "last", deleted=1, earlier=write("gone", "last"))
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        write("kept", "new", earlier=first)
        before = {each: each.read_bytes() for each in path.parent.iterdir()}
        assert (get("kept"), get("gone", "--deleted")) == ("new", "last") and "was deleted" in get("gone", code=1)
        (file,) = json.loads(cli("snapshot", "keys", path, "--json").stdout)["files"]
        assert [(row["objects"], row["old_revisions"]) for row in (*file["keys"], *file["plaintext"])] == [
            (1, 2),
            (0, 1),
        ]
        assert {each: each.read_bytes() for each in path.parent.iterdir()} == before
    assert "no -wal file" in cli("snapshot", "verify", path, "--keyring", daemon.keyring).stdout
    assert list(path.parent.iterdir()) == [path]
    path.write_bytes(path.read_bytes()[:-1000])
    assert problem(path).startswith("is cut short")


def test_verify_fails_on_one_altered_object_and_on_a_backup_with_nothing_encrypted(daemon, etcd, folder):
    def verify(name):
        etcd.ctl("snapshot", "save", folder / name)
        return daemon.run("snapshot", "verify", folder / name, code=1).stdout

    etcd.plant_secrets(["plain"])
    assert "nothing in it is encrypted" in verify("plain")
    etcd.store("/registry/secrets/a/sound", wrapped := daemon.encrypt())
    etcd.put("/registry/secrets/a/moved", stored_value("/registry/secrets/a/sound", wrapped))
    assert "(such as a/moved) cannot be decrypted: its DEK opens, but" in verify("moved")


def test_a_key_that_is_named_gets_no_help_from_the_nodes_own(backup, daemon, folder):
    cli("recovery-key", folder / "unrelated.pem")
    env = {"KMSPLUGIN_CONFIG": str(daemon.config)}
    cli("snapshot", "verify", backup, env=env)
    assert (
        "not sealed"
        in cli("snapshot", "verify", backup, "--recovery-key", folder / "unrelated.pem", env=env, code=1).stdout
    )

    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    subprocess.run([COMMAND, "snapshot", "list", backup], stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    os.close(theirs)
    with os.fdopen(ours, "rb", 0) as terminal:
        assert b"B/s]" in terminal.read(1 << 16)
