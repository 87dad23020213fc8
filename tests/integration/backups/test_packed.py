"""Backups as people keep them: compressed, archived and piped. And what is asked of one after a loss."""

import contextlib
import gzip
import io
import itertools
import json
import os
import random
import re
import signal
import sqlite3
import subprocess
import tarfile

import pytest
import yaml

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.encryption.document import IDENTITY
from kmsplugin.tool.snapshot.reader import open_snapshot
from tests.harness.cluster import follow
from tests.harness.kube import CONFIGMAPS, contents
from tests.harness.plugin import COMMAND, cli
from tests.harness.processes import find, run, tool, unshare, wait_until
from tests.harness.providers import document, kms
from tests.integration.backups.test_files import backup, current, problem, zipped  # noqa: F401
from tests.integration.backups.test_restore import shell
from tests.integration.cluster.test_apiserver import config_for

pytestmark = pytest.mark.slow
PACKINGS = [
    "gzip -c backup",
    "zstd -c backup",
    "zstd -c --long=30 < backup",
    "pzstd -qc backup",
    "xz -0c backup",
    "bzip2 -c backup",
    "(head -c 9999 backup | gzip; tail -c +10000 backup | gzip)",
    "tar c notes backup",
    "tar cz --format=pax backup notes",
    "tar c --zstd notes backup",
    "gzip -c backup > inner && tar cz notes inner",
]


def test_each_packing_gives_the_same_as_the_plain_file_and_damage_to_it_is_refused(backup, folder):  # noqa: F811
    tool("zstd")
    (folder / "notes").write_text("Taken at night.\n")
    expected, dice, packed = current(backup), random.Random(3), folder / "packed"
    for packing in PACKINGS:
        shell(f"{packing} > packed", folder)
        assert current(packed) == expected, packing
        whole = packed.read_bytes()
        for length in dice.sample(range(1000, len(whole) - (11000 if packing == "tar c notes backup" else 1)), 5):
            packed.write_bytes(whole[:length])
            problem(packed)
        for at in dice.sample(range(len(whole)), 8):
            packed.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
            with contextlib.suppress(KmsError):
                assert current(packed) == expected


def test_any_file_of_a_command_may_be_a_pipe(backup, daemon, etcd, folder):  # noqa: F811
    (folder / "file.yaml").write_text(config_for(daemon))
    cli("recovery-key", folder / "key")
    keys = f"--keyring <(cat {daemon.keyring}) --recovery-key <(cat key) --encryption-config <(cat file.yaml)"
    for script in (
        f"gzip -c backup | kmsplugin snapshot verify - {keys}",
        'kmsplugin snapshot verify <(cat backup) --config <(echo \'[[backend]]\ntype = "local"\nkeyring = '
        f'"{daemon.keyring}"\')',
        f"kmsplugin verify --socket {daemon.socket} --keyring <(cat {daemon.keyring}) --etcd {etcd.url} --cacert "
        f"<(cat {etcd.ca.file})"
        f" --cert <(cat {etcd.cert}) --key <(cat {etcd.key}) --encryption-config <(cat file.yaml)",
    ):
        assert "OK: " in shell(script, folder)


def test_a_config_to_migrate_to_cannot_be_a_pipe_and_is_told_so(daemon):
    done = daemon.run("migrate", "--to", "/dev/stdin", input=daemon.config.read_text(), code=2)
    assert "--to cannot take a pipe" in done.stderr


def test_no_damage_to_a_zips_headers_ends_in_anything_but_a_plain_error(backup, folder):  # noqa: F811
    expected, whole = current(backup), zipped(folder / "packed", backup.read_bytes()).read_bytes()
    for at, byte in itertools.product([*range(4, 30), *range(whole.rindex(b"PK\x01\x02"), len(whole))], (0x40, 0xFF)):
        (folder / "packed").write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
        try:
            assert current(folder / "packed") == expected
        except KmsError as error:
            assert "Invalid argument" not in str(error)


def test_a_link_beside_its_target_is_no_second_backup(backup, folder):  # noqa: F811
    shell("mkdir all && cp backup all/monday && ln -s monday all/latest.db", folder)
    assert current(folder / "all") == current(backup)


def test_a_copy_of_a_members_database_restores_with_the_flag_that_is_named(backup, daemon, etcd, folder):  # noqa: F811
    etcd.process.kill()
    database = etcd.folder / "data/member/snap/db"
    flag = re.search(r"restore (--[\w-]+)`", daemon.run("snapshot", "verify", database).stdout)[1]
    restore = (find("etcdutl") or tool("etcdctl"), "snapshot", "restore", database)
    assert subprocess.run([*restore, f"--data-dir={folder}/plain"], capture_output=True).returncode
    run(*restore, f"--data-dir={folder}/restored", flag)
    assert flag not in daemon.run("snapshot", "verify", backup).stdout


def test_several_snapshots_are_named_and_one_can_be_piped_in(backup, folder):  # noqa: F811
    shell(
        "mkdir all && cp backup all/monday && gzip -c backup > all/tuesday && tar czf week all/monday all/tuesday",
        folder,
    )
    advice = problem(folder / "week")
    assert "holds 2 snapshots: all/monday, all/tuesday" in advice and "holds 2 snapshots" in problem(folder / "all")
    assert "A restore needs" in follow(advice, "tar", fill={"FILE": folder / "week", "NAME": "all/tuesday"})


def test_what_would_expand_past_a_limit_is_refused_without_being_unpacked(backup, folder):  # noqa: F811
    zeros, bomb = gzip.compress(bytes(64 << 20), 1), folder / "bomb"
    header = tarfile.TarInfo("snapshot")
    header.size = 17 << 30
    endless = tarfile.TarInfo("pax")
    endless.type, endless.size = tarfile.XHDTYPE, 7 << 30
    nested = backup.read_bytes()
    for _ in range(6):
        nested = gzip.compress(nested)
    for data, cause in (
        (zeros * 8, "holds none"),
        (gzip.compress(backup.read_bytes()) + zeros * 8, "far more than its own header says"),
        (gzip.compress(header.tobuf(tarfile.GNU_FORMAT)) + zeros, "more than the limit of 16 GiB"),
        (gzip.compress(endless.tobuf()) + zeros, "far more than its own header says"),
        (tarfile.TarInfo("empty").tobuf() * 10_001, "10,000 files"),
        (nested, "more than 4 times"),
    ):
        bomb.write_bytes(data)
        assert cause in problem(bomb)
    (folder / "small").mkdir()
    script = (
        f"mount -t tmpfs -o size=64k tmpfs small; cat backup | TMPDIR=$PWD/small {COMMAND} snapshot keys - 2>&1 || :"
    )
    assert "set TMPDIR to a larger folder" in shell(script, folder, within=unshare("--mount"))


@pytest.fixture
def kine(folder):
    """A database with 10 rows, and 90 more in its log, over older frames. Its connection stays open, as k3s's does."""
    with contextlib.closing(sqlite3.connect(folder / "state.db", isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("CREATE TABLE kine (id INTEGER PRIMARY KEY, name, deleted, prev_revision, value, old_value)")
        for number in range(100):
            value = bytes(300_000 if number < 10 else 100)
            database.execute(
                "INSERT INTO kine VALUES (NULL, ?, 0, 0, ?, NULL)", (f"/registry/secrets/a/{number}", value)
            )
            if number == 9:
                database.execute("PRAGMA wal_checkpoint(RESTART)")
        yield database


def test_a_damaged_log_of_kines_fails_and_an_unfinished_one_does_not(kine, folder):
    copy, log, dice = folder / "copy.db", folder / "copy.db-wal", random.Random(4)
    copy.write_bytes((folder / "state.db").read_bytes())
    whole, frame = (folder / "state.db-wal").read_bytes(), 24 + 4096
    end = 32 + frame * sum(whole[at + 8 : at + 16] == whole[16:24] for at in range(32, len(whole), frame))
    assert end < len(whole)

    def rows(data):
        log.write_bytes(data)
        return len(current(copy))

    assert rows(whole) == rows(whole[:end]) == 100 and rows(whole[: end - 100]) == 99 and rows(b"") == 10
    assert rows(whole[: end - 100] + bytes(range(100)) + whole[end:]) == 99
    assert "unfinished write" in cli("snapshot", "keys", copy).stdout
    for at in (0, 9, 17, 30, 33, 41, end - 1, end - frame + 9, *dice.sample(range(end), 40)):
        log.write_bytes(whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 : end])
        assert "-wal file that is altered" in problem(copy), at

    # A write that is still open has spilled into the log.
    kine.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE kine SET value = randomblob(9000) WHERE id > 50")
    shell("tar czf pair state.db-wal state.db && tar cf plain state.db state.db-wal", folder)
    assert len(current(folder / "pair")) == 100 and bytes(100) == current(folder / "pair")["/registry/secrets/a/70"]
    with tarfile.open(fileobj=io.BytesIO(plain := (folder / "plain").read_bytes())) as archive:
        (folder / "plain").write_bytes(plain[: archive.getmembers()[1].offset])
    assert "cut short" in problem(folder / "plain")


def test_no_copy_of_a_backup_has_a_name_while_it_is_read_or_after_a_hangup(kine, folder, monkeypatch):
    (scratch := folder / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with open_snapshot(folder / "state.db", "/registry") as snapshot:
        assert next(snapshot.history()) and not list(scratch.iterdir())
    command = [COMMAND, "snapshot", "keys", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | {"TMPDIR": str(scratch)}) as reading:
        reading.stdin.write((folder / "state.db").read_bytes())
        wait_until(lambda: str(scratch) in run("ls", "-l", f"/proc/{reading.pid}/fd"))
        reading.send_signal(signal.SIGHUP)
        reading.wait()
    assert not list(scratch.iterdir())


def test_a_namespace_comes_back_in_one_command_and_a_backup_is_judged_by_the_file(daemon, etcd, new_apiserver, folder):
    api, names = new_apiserver(config_for(daemon)), [f"s{number}" for number in range(40)]
    api.add_namespace("shop")
    api.add_secrets(names, "shop")
    api.add_secret("other")
    words = {"n": "no", "y": "1e3", "on": "0o7\n\té\x1b", "x": "2026-01-01"}
    api.send("POST", CONFIGMAPS, {"metadata": {"name": "words"}, "data": words})
    etcd.ctl("snapshot", "save", file := folder / "backup.db")

    def get(*arguments, code=0):
        return daemon.run("snapshot", "get", file, *arguments, code=code)

    def listed(*arguments, **options):
        return [each["metadata"]["name"] for each in json.loads(get(*arguments, **options).stdout)["items"]]

    api.send("DELETE", "/api/v1/namespaces/shop/secrets")
    api.kubectl("create", "-f", "-", input=get("secrets", "-n", "shop").stdout)
    assert api.secrets("shop") == contents(*names)
    api.send("DELETE", f"{CONFIGMAPS}/words")
    api.kubectl("create", "-f", "-", input=get("cm", "-o", "yaml").stdout)
    assert api.send("GET", f"{CONFIGMAPS}/words")["data"] == words
    assert yaml.safe_load(get("Secret/other", "-oyaml").stdout)["kind"] == "Secret"
    assert len(listed("secret", "-A")) == 41 and listed("secrets/other", "cm/words") == listed("secret,cm") == [
        "other",
        "words",
    ]
    assert listed("secret", "s1", "absent", "s2", "-n", "shop", code=1) == ["s1", "s2"]
    assert "there is one in default, shop" in get("secrets", "-n", "typo", code=1).stderr
    for wrong in (("secrets", "-A", "-n", "shop"), ("secrets", "--raw"), ("secrets", "cm/words"), ("secrets/",)):
        get(*wrong, code=2)

    ours, today = kms("kmsplugin", daemon.socket), folder / "today.yaml"
    for rules, cause in (
        ([("secrets configmaps", ours)], "has no identity for configmaps"),
        ([("secrets", kms("renamed", daemon.socket))], "has no kms:v2:kmsplugin for secrets"),
        ([("configmaps", ours, IDENTITY)], "has no kms:v2:kmsplugin for secrets"),
    ):
        today.write_text(document(*rules))
        assert cause in daemon.run("snapshot", "verify", file, "--encryption-config", today, code=1).stdout
    today.write_text(document(("secrets configmaps", ours, IDENTITY)))
    daemon.run("snapshot", "verify", file, "--encryption-config", today)


def test_a_tmpdir_that_does_not_exist_is_refused_and_not_passed_over(etcd, folder):
    etcd.put("/registry/secrets/a/one", b"{}")
    etcd.ctl("snapshot", "save", folder / "backup.db")
    (folder / "backup.gz").write_bytes(gzip.compress((folder / "backup.db").read_bytes()))
    absent = {"TMPDIR": str(folder / "absent")}
    assert "correct TMPDIR" in cli("snapshot", "keys", folder / "backup.gz", env=absent, code=1).stderr
    cli("snapshot", "keys", folder / "backup.db", env=absent)


def test_more_objects_than_stay_in_memory_are_printed_whole_and_in_order(daemon, etcd, folder):
    wrapped, dice = daemon.encrypt(), random.Random(1)
    secrets = [
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": f"s{number:02}", "namespace": "default"},
            "data": {"value": dice.randbytes(300_000).hex()},
        }
        for number in range(16)
    ]
    for secret in dice.sample(secrets, len(secrets)):
        etcd.store(f"/registry/secrets/default/{secret['metadata']['name']}", wrapped, json.dumps(secret).encode())
    etcd.ctl("snapshot", "save", file := folder / "backup.db")
    printed = daemon.run("snapshot", "get", file, "secrets").stdout
    assert printed == json.dumps({"apiVersion": "v1", "kind": "List", "items": secrets}, indent=2) + "\n"
    two = daemon.run("snapshot", "get", file, "secrets", "s00", "s01", "-o", "yaml").stdout
    assert yaml.load(two, yaml.CSafeLoader) == {"apiVersion": "v1", "kind": "List", "items": secrets[:2]}

    get, absent = ("snapshot", "get", file, "--keyring", daemon.keyring, "secrets"), {"TMPDIR": str(folder / "absent")}
    assert "correct TMPDIR" in cli(*get, env=absent, code=1).stderr
    assert json.loads(cli(*get, "s00", env=absent).stdout) == secrets[0]
