"""Status, Encrypt and Decrypt over the real socket."""

import json
import re
from pathlib import Path

import grpc
import pytest

from tests.harness.plugin import DEK, refusal
from tests.harness.processes import run, tool, wait_until


def test_a_dek_comes_back_under_the_id_that_status_gives_even_after_a_kill(daemon):
    status, wrapped = daemon.status(), daemon.encrypt()
    assert (status.version, status.healthz) == ("v2", "ok")
    assert re.fullmatch("local:v1:[0-9a-f]{16}", status.key_id)
    assert wrapped.key_id == status.key_id and DEK not in wrapped.ciphertext and not wrapped.annotations
    assert daemon.restart().decrypt(wrapped) == DEK


def test_bad_input_gets_its_code_and_cause_and_the_daemon_serves_on(daemon):
    wrapped = daemon.encrypt()
    text, unknown = wrapped.ciphertext, "local:v9:0123456789abcdef"
    for changes, code, cause in [
        ({"ciphertext": text[:-1] + bytes([text[-1] ^ 1])}, "INVALID_ARGUMENT", "altered"),
        ({"ciphertext": text[:20]}, "INVALID_ARGUMENT", "cut"),
        ({"ciphertext": b""}, "INVALID_ARGUMENT", "this has 0"),
        ({"ciphertext": b"\x02" + text[1:]}, "INVALID_ARGUMENT", "version 2"),
        ({"ciphertext": text + bytes(2000)}, "INVALID_ARGUMENT", "1024 bytes"),
        ({"key_id": wrapped.key_id + "+h"}, "INVALID_ARGUMENT", "another key id"),
        ({"key_id": unknown}, "NOT_FOUND", unknown),
        ({"key_id": ""}, "NOT_FOUND", "key id ''"),
        ({"key_id": "x" * 60000}, "NOT_FOUND", "xxx'..."),
        ({"ciphertext": bytes(64 * 1024)}, "RESOURCE_EXHAUSTED", "65536"),
    ]:
        answer = refusal(daemon.decrypt, wrapped, **changes)
        assert answer[0] == code and cause in answer[1], (changes.keys(), answer)
    for size in (0, 513):
        assert refusal(daemon.encrypt, bytes(size)) == (
            "INVALID_ARGUMENT",
            f"a plaintext has 1 to 512 bytes, and this has {size}",
        )
    with pytest.raises(grpc.RpcError):
        daemon.channel.unary_unary("/v2.KeyManagementService/Decrypt")(b"\xff\xff no protobuf", timeout=10)
    assert daemon.decrypt(wrapped) == DEK
    daemon.process.log.write_text("")  # The last call rightly logs what the library raised.


def test_each_call_logs_one_line_that_a_request_cannot_forge(daemon):
    uid = 'a"}\n{"event": "state", "forged": true}\r\u2028\x1b[2J'
    wrapped = daemon.encrypt(uid=uid)
    daemon.decrypt(wrapped, uid="second")
    refusal(daemon.decrypt, wrapped, uid="third", key_id=uid)
    calls = daemon.logs("call")
    assert [(line["method"], line["uid"], line["key_id"], line["outcome"]) for line in calls] == [
        ("Encrypt", uid, wrapped.key_id, "OK"),
        ("Decrypt", "second", wrapped.key_id, "OK"),
        ("Decrypt", "third", uid, "NOT_FOUND"),
    ]
    assert all(line["duration_ms"] >= 0 and line["time"] and line["level"] for line in calls)
    assert len(daemon.logs("state")) == 1
    log = daemon.process.log.read_text()
    assert log.isascii() and all(line.isprintable() for line in log.splitlines())
    for secret in (DEK.decode("latin-1")[:20], DEK.hex(), json.loads(daemon.keyring.read_text())["keys"][0]["key"]):
        assert secret not in log


def test_the_daemon_cannot_dump_core(daemon):
    limits = Path(f"/proc/{daemon.process.pid}/limits").read_text()
    assert re.search(r"Max core file size +0 +0 ", limits)


def test_the_cache_is_bounded_and_drops_the_least_recently_used(plugin):
    plugin.configure(cache={"size": 2}).start("--init")
    first, second = plugin.encrypt(), plugin.encrypt()
    plugin.decrypt(first)
    plugin.encrypt()
    plugin.decrypt(first)
    assert plugin.json("status")["cache"] == {"entries": 2, "size": 2, "hits": 2, "misses": 0}
    assert plugin.decrypt(second) == DEK
    assert plugin.json("status")["cache"]["misses"] == 1
    plugin.reload(cache={"size": 0})
    assert plugin.decrypt(second) == DEK and plugin.json("status")["cache"]["entries"] == 0


def test_an_expired_dek_leaves_memory_without_being_asked_for(plugin):
    plugin.configure(cache={"ttl": "300ms"}).start("--init")
    wrapped = plugin.encrypt()
    wait_until(lambda: plugin.json("status")["cache"]["entries"] == 0)
    assert plugin.decrypt(wrapped) == DEK


def test_grpcurl_needs_no_proto_file(plugin):
    plugin.configure(outage_grace="0s").start("--init")

    def grpcurl(method):
        return run(tool("grpcurl"), "-plaintext", f"unix://{plugin.socket}", method)

    assert "kmsplugin.admin.v1.Admin" in grpcurl("list")
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    assert json.loads(grpcurl("v2.KeyManagementService/Status"))["key_id"] == plugin.status().key_id
    assert json.loads(grpcurl("kmsplugin.admin.v1.Admin/GetReport"))["state"] == "ok"
    plugin.keyring.write_text(json.dumps(json.loads(plugin.keyring.read_text()) | {"active": None}))
    wait_until(lambda: "NOT_SERVING" in grpcurl("grpc.health.v1.Health/Check"))
