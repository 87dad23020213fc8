"""`scrub` on real etcd, against a plain search of every file for a planted marker."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from kmsplugin.tool.actions.scrub import search
from kmsplugin.tool.encryption.document import IDENTITY
from kmsplugin.tool.rpc import etcd_pb2, etcd_pb2_grpc
from tests.harness.cluster import follow
from tests.harness.kube import SECRETS, stored_value
from tests.harness.processes import ROOT, wait_until
from tests.harness.providers import AESCBC, document
from tests.integration.backups.test_restore import shell
from tests.integration.cluster.test_apiserver import config_for

MARKER, PLAIN = b"the-plain-content", b"k8s\0\n\x0c\n\x02v1\x12\x06Secret\x12the-plain-content"
FREE = ("--strict-reconfig-check=false",)


def holding(etcd, *markers):
    files = (path for path in (etcd.folder / "data").rglob("*") if path.is_file())
    return {str(path) for path in files if any(each in path.read_bytes() for each in markers or [MARKER])}


def scrub(daemon, etcd, *flags, code=3, folder=None):
    (file := daemon.folder / "file.yaml").write_text(config_for(daemon))
    where = ("--encryption-config", file, "--data-dir", folder or etcd.folder / "data")
    return daemon.run("scrub", *etcd.flags, *where, *flags, code=code)


def rewritten(daemon, etcd):
    """One Secret that was in plaintext, and is now encrypted."""
    etcd.put("/registry/secrets/a/one", PLAIN)
    etcd.store("/registry/secrets/a/one", daemon.encrypt())


@pytest.mark.slow
def test_it_finds_what_a_plain_search_finds_and_a_restore_leaves_nothing(daemon, etcd, new_etcd, new_apiserver, folder):
    api = new_apiserver(document(("secrets", IDENTITY, AESCBC)))
    api.add_secrets(["a", "b", "c"])
    api.send("POST", "/api/v1/namespaces/default/configmaps", {"metadata": {"name": "not-secret"}})
    api.start(document(("secrets", AESCBC, IDENTITY))).add_secrets([f"cbc-{number}" for number in range(60)])
    api.start(config_for(daemon, "--from", api.encryption_config))
    assert "must be rewritten under the active key first" in scrub(daemon, etcd, code=1).stderr
    daemon.run("reencrypt", *api.kubeconfig())
    old_key = daemon.status().key_id
    daemon.run("rotate-keys", *api.kubeconfig())
    markers = (MARKER, b"k8s:enc:aescbc", old_key.encode())

    def found(*flags):
        done = scrub(daemon, etcd, "--json", *api.kubeconfig(), *flags)
        assert MARKER.decode() not in done.stdout + done.stderr
        rows = json.loads(done.stdout)["old_values"]
        assert {row["file"] for row in rows} == holding(etcd, *markers)
        return done, {(row["resource"], row["stored_as"]): row["count"] for row in rows if row["file"].endswith(".wal")}

    counts = {("secrets", "plaintext"): 3, ("secrets", "aescbc:v1:key1"): 60, ("secrets", old_key): 63}
    assert found("--dry-run")[1] == counts and len(holding(etcd)) == 2
    shutil.copy(etcd.folder / "data/member/snap/db", etcd.folder / "data/db.bak")
    done, in_log = found()
    assert in_log == counts and done.stderr.index("requests will pause") < done.stderr.index("Compacting")
    follow(done.stdout, "shred")
    assert [path.rpartition(".")[2] for path in holding(etcd, *markers)] == ["wal"]

    etcd.ctl("snapshot", "save", folder / "clean.db")
    api.kill()
    restored = new_etcd(folder / "clean.db")
    assert "OK: searched" in scrub(daemon, restored, code=0).stdout and not holding(restored, *markers)
    assert "belongs to no running member" in scrub(daemon, etcd, folder=restored.folder / "data").stdout
    assert "there is no readable" in scrub(daemon, etcd, folder=folder, code=2).stderr


def test_three_members_lose_no_request_and_an_unhealthy_one_stops_it(daemon, new_etcd, new_apiserver):
    first = new_etcd(flags=FREE)
    members = [first, *(new_etcd(beside=first, joins=True, flags=FREE) for _ in range(2))]
    rewritten(daemon, first)
    first.ctl("del", "/registry/secrets/a/one")
    api, done, answers = new_apiserver(config_for(daemon), etcd=members[1]), threading.Event(), []

    def work():
        while not done.wait(0.02):
            answers.append(api.request("POST", SECRETS.format("default"), {"metadata": {"generateName": "a"}}).ok)
            answers.append(api.request("GET", SECRETS.format("default") + "?limit=5").ok)

    (thread := threading.Thread(target=work)).start()
    try:
        said = scrub(daemon, members[1], *api.kubeconfig()).stderr
    finally:
        done.set()
        thread.join()
    steps = [line for line in said.splitlines() if line.startswith("Compacting")]
    assert ["the leader" in line for line in steps] == [False, False, True] and "pause" not in said
    assert len(answers) > 10 and all(answers)
    assert all(path.endswith(".wal") for member in members for path in holding(member))

    members[2].process.kill()
    refused = scrub(daemon, first, code=1).stderr
    assert f"member {members[2].folder.name} is not healthy" in refused and "Compacting" not in refused
    follow(refused, "member remove", env=first.env)
    scrub(daemon, first, "--dry-run")


@pytest.mark.slow
def test_a_replaced_member_is_clean_once_the_leader_has_dropped_those_entries(daemon, new_etcd):
    flags = (*FREE, "--snapshot-count=100")
    first = new_etcd(flags=flags)
    members = [first, *(new_etcd(beside=first, joins=True, flags=flags) for _ in range(2))]
    rewritten(daemon, first)

    def replace_last():
        listed = first.ctl("member", "list").splitlines()
        first.ctl("member", "remove", next(line for line in listed if members[2].url in line).partition(",")[0])
        members[2].process.signal(signal.SIGKILL)
        members[2] = new_etcd(beside=first, joins=True, flags=flags)

    scrub(daemon, first)
    replace_last()
    assert "write-ahead log" in scrub(daemon, members[2]).stdout and holding(members[2])
    for _ in range(5200):
        first.put("/registry/leases/a/b", b"{}")
    replace_last()
    scrub(daemon, members[2], code=0)
    assert not holding(members[2])


@pytest.mark.slow
def test_etcd_drops_the_log_by_itself_after_five_newer_files(daemon, new_etcd):
    rewritten(daemon, etcd := new_etcd(flags=["--snapshot-count=100"]))
    scrub(daemon, etcd)
    for _ in range(340):
        etcd.put("/registry/configmaps/a/b", bytes(1_000_000))
    wait_until(lambda: not holding(etcd), pause=3, seconds=120)
    scrub(daemon, etcd, code=0)


def test_a_value_is_found_wherever_it_lies_in_a_file(daemon, folder):
    key = "/registry/secrets/a/é"
    value = stored_value(key, daemon.encrypt(), os.urandom(20_000))
    size = bytes([len(value) & 127 | 128, len(value) >> 7 & 127 | 128, len(value) >> 14])
    for before in (0, *range((4 << 20) - 40, (4 << 20) + 2, 7)):
        (folder / "file").write_bytes(bytes(before) + key.encode() + b"\x12" + size + value)
        ((what, count),) = search.in_etcd_file(folder / "file", "/registry/").items()
        assert (what[1].key_id, count) == (daemon.status().key_id, 1)


class Kine(etcd_pb2_grpc.KVServicer):
    """kine is not packaged here. Like it, this has no cluster id, takes a compaction, and cannot defragment."""

    def __init__(self, key, value):
        self.pair, self.compacted = etcd_pb2.KeyValue(key=key.encode(), value=value, mod_revision=2), []

    def Range(self, request, context):
        return etcd_pb2.RangeResponse(header={"revision": 2}, kvs=[self.pair], count=1)

    def Compact(self, request, context):
        self.compacted.append(request.revision)
        return etcd_pb2.CompactionResponse()


def test_kines_earlier_values_are_found_and_the_pages_steps_remove_them(daemon, folder):
    (folder / "db").mkdir()
    path, key = folder / "db/state.db", "/registry/secrets/a/one"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("CREATE TABLE kine (id INTEGER PRIMARY KEY, name, deleted, prev_revision, value, old_value)")
        rows = [(key, 0, PLAIN, None), (key, 1, stored_value(key, daemon.encrypt()), PLAIN)]
        database.executemany("INSERT INTO kine VALUES (NULL, ?, 0, ?, ?, ?)", rows)

    server, kine = grpc.server(ThreadPoolExecutor(1)), Kine(key, rows[1][2])
    etcd_pb2_grpc.add_KVServicer_to_server(kine, server)
    server.add_insecure_port(address := f"unix://{folder}/kine.sock")
    server.start()

    def seen():
        result = json.loads(
            scrub(daemon, SimpleNamespace(flags=("--etcd", address)), "--json", folder=path.parent).stdout
        )
        assert [each["status"] for each in result["findings"]] == ["unproven"]
        return {(row["resource"], row["stored_as"]): row["count"] for row in result["old_values"]}

    assert seen() == {("secrets", "plaintext"): 2} and kine.compacted == [2]
    script = (ROOT / "docs/scrub.md").read_text().partition("## kine")[2].split("```")[1].removeprefix("sh")
    shell("systemctl() { :; }" + script.replace("/var/lib/rancher/k3s/server/db", str(path.parent)), folder)
    assert seen() == {} and MARKER not in path.read_bytes() and rows[1][2] in path.read_bytes()
    server.stop(0)
