"""`scrub` on the folders and member lists that operators really have. Each fix that it prints is then followed."""

import json
import os
import shutil
import tarfile
import time

import grpc
import pytest

from tests.harness.cluster import follow
from tests.harness.kube import Etcd
from tests.harness.plugin import save_secret
from tests.harness.processes import Process, require_root, run, tool, wait_until
from tests.integration.backups.test_scrub import FREE, MARKER, PLAIN, holding, rewritten, scrub


def findings(daemon, etcd, *flags, **options):
    found = json.loads(scrub(daemon, etcd, "--json", *flags, **options).stdout)["findings"]
    return [f"{each['evidence']}; {each['cure']}" for each in found]


def encrypted(daemon, etcd):
    etcd.store("/registry/secrets/a/one", daemon.encrypt())
    return etcd


@pytest.mark.parametrize("by", ["flag", "variable"])
def test_a_log_on_another_disk_is_searched_and_one_that_is_not_seen_does_not_pass(daemon, new_etcd, folder, by):
    log = folder / "other-disk"
    etcd = new_etcd(flags=[f"--wal-dir={log}"]) if by == "flag" else new_etcd(env={"ETCD_WAL_DIR": str(log)})
    rewritten(daemon, etcd)
    old = json.loads(scrub(daemon, etcd, "--json").stdout)["old_values"]
    assert [row["file"] for row in old] == [str(path) for path in log.glob("*.wal")]
    flags = ("--encryption-config", daemon.folder / "file.yaml", "--data-dir", etcd.folder / "data", "--dry-run")
    assert (
        "was not found, so it was not searched"
        in daemon.run("scrub", *etcd.flags, *flags, off_node=True, code=3).stdout
    )


def test_each_stray_file_is_named_and_its_fix_removes_it_and_harms_no_member(daemon, new_etcd, folder):
    earlier, etcd = new_etcd(), encrypted(daemon, new_etcd())
    data, backups = etcd.folder / "data", folder / "backups"
    backups.mkdir()
    rewritten(daemon, earlier)
    earlier.ctl("snapshot", "save", data / "snapshot.db")
    earlier.process.kill()
    with tarfile.open(data / "backup.tar.gz", "w:gz") as packed:
        packed.add(data / "snapshot.db", "snapshot.db")
    shutil.copy(data / "snapshot.db", data / "member/snap/000000000000002a.snap.db")
    shutil.copy(data / "snapshot.db", data / "member/snap/db.tmp.123")
    (earlier.folder / "data/member").rename(data / "member.old")
    os.link(data / "member/snap/db", data / "second-name")
    (data / "link").symlink_to(data / "member/snap/db")
    kinds = {
        "snapshot.db": "a snapshot or a copy",
        "backup.tar.gz": "a compressed file",
        "000000000000002a.snap.db": "the leader once sent",
        "db.tmp.123": "defragmentation that was interrupted",
        "member.old": "a member that is not running",
    }
    with (data / "snapshot.db").open():
        found = findings(daemon, etcd, "--dry-run")
    assert len(found) == len(kinds) and [each.partition(" ")[0] for each in found if "shred" in each] == [
        f"{data}/backup.tar.gz"
    ]
    for name, kind in kinds.items():
        assert any(f"/{name} is " in each and kind in each for each in found), name

    for finding in findings(daemon, etcd):
        follow(finding, "mv ", fill={"BACKUP_FOLDER": backups})
    assert findings(daemon, etcd, code=0) == [] and not holding(etcd) and etcd.values("/registry/secrets/")


def test_a_member_that_was_restored_into_a_subfolder_is_never_taken_for_a_stray(daemon, new_etcd, folder):
    old = new_etcd()
    rewritten(daemon, old)
    old.ctl("snapshot", "save", folder / "snapshot.db")
    old.process.kill()
    restored = Etcd(old.folder / "data/restored", folder / "snapshot.db")
    try:
        said = scrub(daemon, restored, "--dry-run", folder=old.folder / "data").stdout
        assert "belongs to no running member" in said and f"etcd's database, {restored.folder}/data" in said
        assert (
            "shred --remove " + str(restored.folder / "data") not in said
            and f"mv --backup=numbered {restored.folder}/data" not in said
        )
        daemon.run("scrub", *restored.flags, "--encryption-config", daemon.folder / "file.yaml")
    finally:
        restored.process.kill()


def test_the_rest_of_a_large_secret_whose_first_page_was_used_again_does_not_pass(daemon, new_etcd, folder):
    source = encrypted(daemon, new_etcd())
    source.put("/registry/secrets/a/large", PLAIN + MARKER * 30_000)
    source.ctl("del", "/registry/secrets/a/large")
    source.compact()
    # A restore starts a new log, and keeps the database's free pages.
    wait_until(lambda: "finished scheduled compaction" in source.process.log.read_text())
    source.ctl("snapshot", "save", folder / "snapshot.db")
    etcd = new_etcd(folder / "snapshot.db")
    database = etcd.folder / "data/member/snap/db"

    def first_page_is_reused():
        etcd.put(f"/registry/leases/a/{os.urandom(4).hex()}", b"{}" + b" " * 3000)
        return b"/registry/secrets/a/large\x10" not in database.read_bytes()

    wait_until(first_page_is_reused, pause=0.15)
    assert database.read_bytes().count(MARKER) > 1000
    assert "pieces of values" in scrub(daemon, etcd, "--dry-run").stdout
    scrub(daemon, etcd, code=0)
    assert not holding(etcd)


def test_a_second_etcd_on_the_node_is_searched_too(daemon, new_etcd):
    first = new_etcd()
    first.put("/registry/configmaps/a/one", b"{}")
    rewritten(daemon, second := new_etcd(beside=first))
    old = json.loads(scrub(daemon, first, "--json", "--etcd", second.url).stdout)["old_values"]
    assert {row["file"] for row in old} == holding(second) != set()
    flags = ("--encryption-config", daemon.folder / "file.yaml", "--data-dir", first.folder / "data", "--dry-run")
    assert (
        "is on this node too"
        in daemon.run("scrub", *first.flags, "--etcd", second.url, *flags, off_node=True, code=3).stdout
    )


def test_members_with_one_name_are_each_defragmented_and_a_learner_is_named(daemon, new_etcd, new_folder):
    first = encrypted(daemon, new_etcd(flags=FREE))
    second = new_etcd(beside=first, joins=True, flags=FREE, learner=True)
    (finding,) = findings(daemon, first)
    assert "is a learner" in finding
    follow(finding, "member promote", env=first.env)

    # A member takes the name that it is started with.
    second.process.kill()
    second.process = Process([*second.process.popen.args, "--name=default"], second.folder / "again.log")
    wait_until(lambda: "ready to serve client requests" in second.process.log.read_text())
    done = json.loads(scrub(daemon, first, "--json", code=0).stdout)["defragmented"]
    assert [row["member"] for row in done] == ["default"] * 2


def test_under_a_nospace_alarm_it_frees_the_space_and_says_how_to_clear_the_alarm(daemon, new_etcd):
    etcd = encrypted(daemon, new_etcd(flags=[f"--quota-backend-bytes={2 << 20}"]))
    with pytest.raises(grpc.RpcError, match="space exceeded"):
        for _ in range(100):
            etcd.put("/registry/configmaps/a/b", bytes(200_000))
            time.sleep(0.05)
    (finding,) = findings(daemon, etcd)
    follow(finding, "alarm disarm", env=etcd.env)
    etcd.put("/registry/configmaps/a/b", b"{}")
    scrub(daemon, etcd, code=0)


@pytest.mark.slow
def test_a_user_who_is_not_etcds_root_is_told_which_login_it_takes(daemon, etcd, folder):
    encrypted(daemon, etcd)
    for command in (
        "user add root:secret",
        "user add reader:secret",
        "role add reader",
        "user grant-role reader reader",
    ):
        etcd.ctl(*command.split())
    etcd.ctl("role", "grant-permission", "reader", "readwrite", "--prefix", "/")
    etcd.ctl("auth", "enable")
    password = ("--etcd-password-file", save_secret(folder / "password", "secret"))
    refusal = scrub(daemon, etcd, "--etcd-user", "reader", *password, code=1).stderr
    assert "role root" in refusal and "member remove" not in refusal
    scrub(daemon, etcd, "--etcd-user", "root", *password, code=0)


def test_a_member_whose_disk_has_no_room_for_a_second_database_is_left_alone(daemon, folder):
    require_root()
    (disk := folder / "small").mkdir()
    run(tool("mount"), "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk)
    try:
        etcd = Etcd(disk / "etcd", flags=[f"--wal-dir={folder / 'log'}"])
        try:
            assert "make room on that disk" in scrub(daemon, encrypted(daemon, etcd), code=1).stderr
            run(tool("mount"), "-o", "remount,size=32m", disk)
            scrub(daemon, etcd, code=0)
        finally:
            etcd.process.kill()
    finally:
        run(tool("umount"), disk)
