"""Vault as it is really run: several servers, proxies, quotas, and answers that are late or wrong."""

import contextlib
import json
import os
import signal
import socket
import threading
import time

import grpc
import pytest

from tests.harness.plugin import DEK, decrypt_request, healthz, refusal
from tests.harness.processes import free_port, wait_until
from tests.harness.raft import RaftVault, vault_proxy
from tests.harness.vault import TransitKey
from tests.integration.backends.test_vault_login import approle, call_for


def test_no_call_fails_for_a_dead_address_and_calls_return_with_the_election(plugin, folder):
    cluster = RaftVault(folder / "raft")
    try:
        leader, frozen, standby = cluster.nodes
        dead = f"http://127.0.0.1:{free_port()}"
        backend = TransitKey(cluster).backend(address=[dead, frozen, standby, leader])
        wrapped = plugin.configure(backend, cache={"size": 0}).start().encrypt()
        cluster.nodes[frozen].signal(signal.SIGSTOP)
        assert [plugin.decrypt(wrapped, timeout=3) for _ in range(20)] == [DEK] * 20
        cluster.nodes[frozen].signal(signal.SIGCONT)
        assert {line["state"] for line in plugin.logs("state")} == {"ok"}

        plugin.reload(backend | {"address": [frozen, standby]})
        cluster.nodes[leader].kill()
        causes, elected = [], False
        while not elected:
            elected = cluster.leader() is not None
            try:
                plugin.decrypt(wrapped, timeout=3 if elected else 1)
            except grpc.RpcError as error:
                # A call that began after the election has only the apiserver's usual deadline.
                assert not elected, error.details()
                causes.append(error.details())
        unreached = [cause for cause in causes if "cannot reach" in cause]
        assert unreached and all(f"cannot reach {leader}: " in cause and standby not in cause for cause in unreached)
        plugin.wait_for_state("ok")
    finally:
        cluster.kill()


def test_a_proxy_on_a_unix_socket_can_log_in_for_the_daemon(plugin, transit, vault, folder):
    backend = transit.backend(auth={"method": "agent"})
    with vault_proxy(folder, vault) as address:
        assert "use_auto_auth_token" in healthz(plugin, backend | {"address": address}, cache={"size": 0})
    auth = approle(transit, folder)
    with vault_proxy(folder, vault, auth):
        plugin.wait_for(lambda status: status.healthz == "ok")
        wrapped = plugin.encrypt()
        vault.write(f"sys/leases/revoke-prefix/auth/{auth['mount']}/login", sync=True)
        assert plugin.decrypt(wrapped, timeout=20) == DEK
        assert plugin.json("key", "rotate", *transit.operator())["key"]["version"] == 2


def test_a_caching_proxy_cannot_hand_back_a_revoked_token(plugin, transit, vault, folder):
    auth = approle(transit, folder)
    with vault_proxy(folder, vault) as address:
        plugin.configure(transit.backend(address=address, auth=auth), cache={"size": 0}).start()
        vault.write(f"sys/leases/revoke-prefix/auth/{auth['mount']}/login", sync=True)
        call_for(plugin, 1)
        call_for(plugin.restart(), 0.1)


def test_stale_listings_from_a_standby_change_nothing(plugin, transit, vault, front):
    stale = json.dumps(vault.request("GET", transit.path)).encode()
    transit.rotate()
    wrapped = plugin.configure(transit.backend(address=front.url)).start().encrypt()
    served = []
    front.intercept = lambda path, _: "/keys/" in path and (served.append(path) or (200, stale))
    wait_until(lambda: len(served) > 5)
    assert plugin.status().key_id == plugin.encrypt().key_id == wrapped.key_id
    assert plugin.json("status")["cache"]["entries"] == 2
    assert len(plugin.logs("state")) == 1 and not plugin.logs("keys_lost")


def test_a_key_that_openbao_has_soft_deleted_is_deleted(plugin, transit, vault, front):
    listed = vault.request("GET", transit.path)
    listed["data"]["soft_deleted"] = True
    plugin.configure(transit.backend(address=front.url)).start()
    front.intercept = lambda path, _: "/keys/" in path and (200, json.dumps(listed).encode())
    assert plugin.wait_for(lambda status: "no such key" in status.healthz).key_id == ""


@contextlib.contextmanager
def endless_server(head, chunk, pause):
    """Answers each request with `head`, and then with `chunk` for as long as the client listens."""

    def answer(client):
        with client, contextlib.suppress(OSError):
            client.recv(1 << 16)
            client.sendall(head)
            for _ in range(2000):
                client.sendall(chunk)
                time.sleep(pause)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=answer, args=(server.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.parametrize(
    ("head", "chunk", "pause", "cause"),
    [
        (b"HTTP/1.1 200 OK\r\nX: ", b"x", 0.1, "no answer from"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n", b" ", 0.1, "no answer from"),
        (b"HTTP/1.1 200 OK\r\n\r\n", bytes(1 << 18), 0, "is over 8 MiB"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 600000000\r\n\r\n", bytes(1 << 18), 0, "is over 8 MiB"),
        (b"SSH-2.0\r\n", b"\r\n", 0.1, "is not HTTP"),
    ],
    ids=["dripping head", "dripping body", "endless", "huge", "not HTTP"],
)
@pytest.mark.slow
def test_no_reply_can_hold_a_call_or_fill_memory(plugin, transit, front, head, chunk, pause, cause):
    plugin.configure(transit.backend(address=front.url, timeout="2s"), refresh_interval="1h").start()
    with endless_server(head, chunk, pause) as url:
        front.intercept = lambda path, _: (307, (url + path).encode())
        # More such replies than the refresh has places for.
        for _ in range(3):
            assert cause in plugin.json("key", "list", code=1)["backends"][0]["cause"]
            plugin.hang_up()
        assert cause in plugin.wait_for_state("degraded")["cause"]
        front.intercept = lambda *_: None
        plugin.wait_for_state("ok")


def test_under_a_quota_a_call_uses_its_whole_deadline(plugin, own_vault):
    transit = TransitKey(own_vault)
    plugin.configure(transit.backend(), refresh_interval="10s").start()
    wrapped = {dek: plugin.encrypt(dek) for dek in (os.urandom(32) for _ in range(100))}
    plugin.restart()
    own_vault.write("sys/quotas/rate-limit/all", rate=20)
    deks = list(wrapped)
    assert [plugin.decrypt(wrapped[dek], timeout=3) for dek in deks[:50]] == deks[:50]
    calls = [plugin.stub.Decrypt.future(decrypt_request(wrapped[dek]), timeout=20) for dek in deks[50:]]
    assert [call.result().plaintext for call in calls] == deks[50:]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((400, {"errors": ["\x1b[2Jgone\x07"]}), "\\x1b[2Jgone\\x07"),
        ((200, {"request_id": "", "data": {"type": "aes256-gcm96", "latest_version": "1"}}), "at data.latest_version"),
        ((200, {"request_id": "", "data": {"type": "aes256-gcm96", "latest_version": 1}}), "does not list the latest"),
        ((200, {"request_id": "", "data": None}), "not as expected"),
    ],
)
def test_a_strange_answer_is_named_and_cannot_steer_the_terminal(plugin, transit, front, answer, cause):
    front.intercept = lambda path, _: "/keys/" in path and (answer[0], json.dumps(answer[1]).encode())
    assert cause in healthz(plugin, transit.backend(address=front.url))
    assert cause in plugin.run("key", "list", code=1).stderr


def test_encrypt_is_one_request_only_while_the_token_cannot_make_a_key(plugin, transit, vault, relay):
    def requests_of_an_encrypt():
        before = len(relay.requests)
        plugin.encrypt()
        return len(relay.requests) - before

    root = {"method": "token", "token_file": vault.root_token_file}
    plugin.configure(transit.backend(address=relay.url, auth=root), refresh_interval="1h").start()
    assert requests_of_an_encrypt() == 2
    plugin.configure(transit.backend(address=relay.url)).restart()
    assert requests_of_an_encrypt() == 1

    # Not even a policy that is widened behind its back lets it make one.
    wider = f'path "{transit.mount}/*" {{ capabilities = ["read", "create", "update"] }}'
    vault.write(f"sys/policies/acl/{transit.policy}", policy=wider)
    transit.delete()
    assert refusal(plugin.encrypt)[0] == "FAILED_PRECONDITION"
    assert vault.session.get(f"{vault.url}/v1/{transit.path}").status_code == 404


def test_a_backend_that_only_reads_is_not_ok_without_its_right_to_decrypt(plugin, transit):
    transit.grant(deny=["encrypt"])
    plugin.configure(plugin.local, transit.backend()).start("--init")
    wait_until(lambda: plugin.json("status")["state"] == "ok")
    transit.grant(deny=["encrypt", "decrypt"])
    reader = wait_until(lambda: (found := plugin.json("status")["backends"][1])["state"] == "degraded" and found)
    assert f"may not update {transit.mount}/decrypt/" in reader["cause"]


def test_only_the_hierarchys_own_policy_gives_the_right_to_derive(plugin, transit):
    plugin.configure(transit.backend())
    assert "only the key hierarchy needs" in plugin.run("doctor").stdout
    transit.grant(hierarchy=False)
    assert "hmac" not in plugin.run("doctor").stdout and healthz(plugin) == "ok"
    assert "/hmac/" in healthz(plugin, key_hierarchy=True)
