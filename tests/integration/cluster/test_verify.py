"""`verify` and `key retire` on a real etcd, with values stored as the apiserver stores them."""

import json
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kmsplugin.tool.etcd.client import Etcd, EtcdUnreachable
from kmsplugin.tool.etcd.dialer import EtcdLogin
from tests.harness.kube import stored_value
from tests.harness.plugin import DEK, cli, refusal
from tests.harness.processes import Process, tool, wait_until
from tests.integration.backends.test_vault import plain_transit
from tests.integration.cluster.test_apiserver import config_for


def test_each_object_is_counted_under_what_protects_it(daemon, etcd):
    old = daemon.encrypt()
    daemon.run("key", "rotate")
    new = daemon.encrypt()
    key = "/registry/secrets/a/active"

    def value(wrapped, **changes):
        return stored_value(key, wrapped, **changes)

    for name, stored in {
        "a/active": value(new),
        "b/altered": value(new, wrapped_dek=new.ciphertext[:-1]),
        "b/cbc": b"k8s:enc:aescbc:v1:key1:\xff",
        "b/cut": b"k8s:enc:kms:v2:kmsplugin:\x0a\xff",
        "b/foreign": value(new, key_id="arn:aws:kms"),
        "b/old": stored_value("/registry/secrets/b/old", old),
        "c/lost": value(old, key_id="local:v1:0000000000000000"),
        "c/moved": value(new),
        "c/plain": b"k8s\0content",
    }.items():
        etcd.put(f"/registry/secrets/{name}", stored)
    etcd.put("/registry/secretsandmore/a/x", b"{}")
    (row,) = daemon.json("verify", *etcd.flags, code=1)["resources"]
    numbers = [row[field] for field in ("objects", "active", "old", "other_provider", "plaintext", "unopenable")]
    assert numbers == [9, 3, 2, 3, 1, 4]
    assert [each["name"] for each in row["offenders"]] == ["b/altered", "b/cbc", "b/cut", "b/foreign", "b/old"]
    text = daemon.run("verify", *etcd.flags, code=1).stdout
    assert "secrets: and 3 more" in text and "would be unreadable after a restart" in text and "content" not in text
    assert "(1 object, 1 DEK)" in daemon.run("verify", *etcd.flags, "--namespace", "a").stdout


def test_nothing_passes_for_clean_by_mistake(daemon, etcd):
    assert "holds nothing under /registry/; check --etcd-prefix" in daemon.run("verify", *etcd.flags, code=1).stderr
    etcd.store("/own/secrets/a/one", daemon.encrypt())
    flags = (*etcd.flags, "--etcd-prefix", "/own/")
    daemon.run("verify", *flags)
    typo = ("--resource", "secrets", "--resource", "secret")
    assert "secret: no objects found" in daemon.run("verify", *flags, *typo, code=1).stdout
    assert daemon.json("verify", *flags, *typo, "--allow-empty")["unmatched"] == ["secret"]
    daemon.run("verify", *flags, "--namespace", "absent", code=1)
    etcd.put("/own/novelties/a/one", b"k8s\0")
    assert "novelties a/one: plaintext" in daemon.run("verify", *flags, "--resource", "*.apps", code=1).stdout
    daemon.stop()
    assert "no daemon" in daemon.run("verify", *flags, code=1).stderr


def test_the_daemons_memory_does_not_vouch_for_a_restart(plugin, transit, relay, etcd):
    wrapped = plugin.configure(transit.backend(address=relay.url), key_hierarchy=True).start().encrypt()
    etcd.store("/registry/secrets/a/one", wrapped)
    plugin.run("verify", *etcd.flags)
    relay.refuse()
    assert plugin.decrypt(wrapped) == DEK
    assert "a/one: cannot be decrypted" in plugin.run("verify", *etcd.flags, code=1).stdout


def test_a_move_that_is_held_back_does_not_pass_for_done(daemon, transit, relay, etcd):
    etcd.store("/registry/secrets/a/one", daemon.encrypt())
    relay.refuse()
    daemon.reload(transit.backend(address=relay.url), daemon.local, event="reload_problem")
    assert "not running its config file" in daemon.run("verify", *etcd.flags, code=1).stderr
    daemon.reload(daemon.local, socket=daemon.folder / "other.sock")
    assert "until a restart" in daemon.json("status", "--socket", daemon.socket)["warnings"][0]
    assert "(socket changed)" in daemon.run("verify", *etcd.flags, "--socket", daemon.socket, code=1).stdout


def test_it_pages_through_many_and_large_objects_and_a_compaction(daemon, etcd):
    wrapped = daemon.encrypt()
    for number in range(20):
        etcd.store(f"/registry/secrets/large/{number}", wrapped, bytes(1 << 20))
    etcd.plant_secrets([str(number) for number in range(1100)], "many")
    (row,) = daemon.json("verify", *etcd.flags, code=1)["resources"]
    assert (row["active"], row["plaintext"]) == (20, 1100)
    scan = Etcd(etcd.url, EtcdLogin(etcd.ca.file, etcd.cert, etcd.key), "/registry").scan("/registry/secrets/many/")
    next(scan)
    etcd.compact()
    assert len({entry.key for entry in scan}) == 1099


def test_it_connects_as_etcdctl_does(daemon, etcd, folder):
    etcd.store("/registry/secrets/a/one", daemon.encrypt())
    env = etcd.env | {"ETCDCTL_ENDPOINTS": f"unix://{folder}/absent,{etcd.url.removeprefix('https://')}"}
    cli("verify", "--socket", daemon.socket, env=env)
    assert "go together" in daemon.run("verify", *etcd.flags[:6], code=2).stderr


def test_it_reaches_etcd_on_a_unix_socket(daemon, folder):
    listen = ("--listen-client-urls=unix://client:0", "--advertise-client-urls=unix://client:0")
    server = Process([tool("etcd"), *listen, "--listen-peer-urls=unix://peer:0"], folder / "log", cwd=folder)
    try:
        server.wait_until(lambda: "ready to serve client requests" in server.log.read_text(), "etcd served")
        assert "holds nothing under" in daemon.run("verify", "--etcd", f"unix://{folder}/client:0", code=1).stderr
    finally:
        server.kill()


def test_a_local_key_retires_to_an_archive_only_once_nothing_anywhere_uses_it(daemon, etcd):
    daemon.reload(key_hierarchy=True)
    old = daemon.encrypt()
    daemon.run("key", "rotate")
    daemon.run("key", "rotate", "--stage")
    etcd.store("/registry/secrets/a/one", daemon.encrypt())
    before = daemon.keyring.read_bytes()
    for version, cause in (("2", "the active key"), ("3", "staged"), ("9", "no version 9")):
        assert cause in daemon.run("key", "retire", version, *etcd.flags, code=1).stderr
    for key, cut, cause in (
        ("/registry/example.com/tokens/a/b", 0, "v1 protects 1 object in tokens.example.com (such as a/b)"),
        ("/another-cluster/secrets/a/b", 0, "such as /another-cluster/secrets/a/b"),
        ("/registry/secrets/a/b", 9, "cannot tell"),
    ):
        stored = stored_value(key, old)
        etcd.put(key, stored[: len(stored) - cut])
        assert cause in daemon.run("key", "retire", "1", *etcd.flags, code=1).stderr
        etcd.ctl("del", key)
    assert daemon.keyring.read_bytes() == before

    daemon.keyring.chmod(0o640)
    assert "backups" in daemon.run("key", "retire", "1", *etcd.flags).stderr
    assert refusal(daemon.decrypt, old)[0] == "NOT_FOUND" and not daemon.logs("keys_lost")
    daemon.run("key", "activate")
    etcd.store("/registry/secrets/a/one", daemon.encrypt())
    daemon.run("key", "retire", "2", *etcd.flags)
    archive = daemon.folder / "keyring.archive.json"
    assert [key["version"] for key in json.loads(archive.read_text())["keys"]] == [1, 2]
    assert daemon.run("key", "list", "--keyring", archive).stdout.count(" decrypt-only") == 2
    assert archive.stat().st_mode == daemon.keyring.stat().st_mode
    daemon.reload(daemon.local, {"type": "local", "keyring": archive})
    assert daemon.decrypt(old) == DEK and daemon.json("status")["state"] == "ok"


@pytest.mark.parametrize("writer", ["us", "vault-kubernetes-kms"])
def test_vault_retires_a_version_only_if_every_older_one_is_unused_too(plugin, transit, etcd, writer):
    plugin.configure(transit.backend()).start()
    etcd.store("/registry/secrets/a/one", plugin.encrypt() if writer == "us" else plain_transit(transit))
    transit.rotate()
    transit.rotate()
    transit.vault.write(f"{transit.path}/config", min_encryption_version=2)
    retire = ("key", "retire", "2", *etcd.flags, *transit.operator())
    assert "v1 protects 1 object in secrets" in plugin.run(*retire, code=1).stderr
    etcd.store("/registry/secrets/a/one", plugin.encrypt())
    assert len(plugin.json(*retire)["key_ids"]) == 2
    assert list(transit.vault.read(transit.path)["keys"]) == ["3"]


def test_for_an_hsm_it_only_names_the_object(plugin, softhsm, etcd):
    for label in ("kek", "kek-v2"):
        softhsm.make_aes(label)
    plugin.configure(plugin.local, softhsm.backend()).start("--init")
    etcd.store("/registry/secrets/a/one", plugin.encrypt())
    assert (
        "labelled kek on token k8s can now be removed"
        in plugin.run("key", "retire", "1", "--backend", "2", *etcd.flags).stdout
    )
    assert len(plugin.json("key", "list")["backends"][1]["keys"]) == 2
    etcd.store("/registry/secrets/a/one", plugin.encrypt(), key_id="pkcs11:kek:v1:0000000000000000")
    assert "still in use" in plugin.run("key", "retire", "1", "--backend", "2", *etcd.flags, code=1).stderr


def test_a_scan_sees_every_key_once_and_has_etcd_send_little_more_than_the_data(etcd):
    names = random.Random(1)
    namespaces = ["a", "ab", "b"] * 20 + [f"team-{number}" for number in range(20)]
    keys = {f"/registry/secrets/{names.choice(namespaces)}/{names.getrandbits(20):x}" for _ in range(4000)}
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda key: etcd.put(key, b"small"), keys))
    for number in range(40):
        keys.add(key := f"/registry/secrets/b/large-{number}")
        etcd.put(key, bytes(1 << 20))
    for outside in ("/registry/secrets", "/registry/secrets0", "/registry/secretsandmore/a"):
        etcd.put(outside, b"outside")
    before = etcd.metric("etcd_network_client_grpc_sent_bytes_total")
    store = Etcd(etcd.url, EtcdLogin(etcd.ca.file, etcd.cert, etcd.key), "/registry")
    assert [entry.key.decode() for entry in store.scan("/registry/secrets/")] == sorted(keys)
    assert etcd.metric("etcd_network_client_grpc_sent_bytes_total") - before < 1.3 * (40 << 20)


def test_a_scan_waits_for_a_slow_reader_but_not_for_an_etcd_that_hangs(etcd, monkeypatch):
    for number in range(12):
        etcd.put(f"/registry/secrets/a/{number}", bytes(1 << 20))
    store = Etcd(etcd.url, EtcdLogin(etcd.ca.file, etcd.cert, etcd.key), "/registry")
    monkeypatch.setattr("kmsplugin.tool.etcd.client._PAGE_TIMEOUT", 2)
    scan = store.scan("/registry/secrets/")
    next(scan)
    etcd.process.signal(signal.SIGSTOP)
    time.sleep(2.5)  # The time of the page that was sent for runs out.
    etcd.process.signal(signal.SIGCONT)
    assert len(list(scan)) == 11
    scan = store.scan("/registry/secrets/")
    next(scan)
    etcd.process.signal(signal.SIGSTOP)
    with pytest.raises(EtcdUnreachable, match="cannot read etcd"):
        list(scan)


def test_names_from_etcd_cannot_steer_the_terminal(daemon, etcd):
    etcd.put("/registry/secrets/a/\x1b[2Jname", b"k8s:enc:\x1b[31m:v1:x:")
    text = daemon.run("verify", *etcd.flags, code=1).stdout
    assert "\x1b" not in text and "a/\\x1b[2Jname" in text


def test_names_from_etcd_cannot_steer_the_terminal_in_json(daemon, etcd, folder):
    name = "\x9b2J\u202ename"
    etcd.put(f"/registry/secrets/a/{name}", b"{}")
    etcd.ctl("snapshot", "save", folder / "backup")
    text = cli("snapshot", "list", folder / "backup", "--json").stdout
    assert text.isascii() and name in json.dumps(json.loads(text), ensure_ascii=False)


@pytest.mark.slow
def test_a_count_that_has_failed_is_no_sign_of_another_etcd(new_cluster, etcd):
    """As the sidecar's Job looks at a cluster. On etcd 3.4 the apiserver's counts fail, and show as -1."""
    (node,) = new_cluster(1, config_for)
    node.api.add_secret("one")
    failed_count = re.compile(r"^apiserver_storage_objects.* -1$", re.MULTILINE)
    wait_until(lambda: len(failed_count.findall(node.api.request("GET", "/metrics").text)) > 5, seconds=200, pause=2)
    said = node.plugin.run("verify", *etcd.flags, *node.reach, off_node=True).stdout
    assert "may have another etcd" in said and "has another etcd" not in said
