"""Every row of the table in docs/outages.md, against a real Vault."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from kmsplugin.daemon.rpc import admin_pb2, admin_pb2_grpc
from tests.harness.plugin import DEK, decrypt_request, refusal
from tests.harness.processes import wait_until
from tests.harness.relay import Relay
from tests.harness.vault import TransitKey


class Outage:
    def __init__(self, kind, vault):
        self.transit, self.relay = TransitKey(vault), Relay(vault.port)
        self.backend = self.transit.backend(address=self.relay.url, timeout="2s" if kind == "hangs" else "10s")
        self.begin, self.end, self.cause = {
            "refuses": (self.relay.refuse, self.relay.restore, "cannot reach"),
            "hangs": (self.relay.hang, self.relay.restore, "no answer"),
            "sealed": (vault.seal, vault.unseal, "sealed"),
            "denies": (lambda: self.transit.grant(deny=("encrypt", "decrypt")), self.transit.grant, "denied"),
        }[kind]


@pytest.fixture(params=["refuses", "hangs", "sealed", "denies"])
def outage(request):
    outage = Outage(request.param, request.getfixturevalue("own_vault" if request.param == "sealed" else "vault"))
    yield outage
    outage.relay.refuse()


def test_memory_serves_for_the_grace_then_it_fails_closed_then_it_recovers(plugin, outage):
    cold = plugin.configure(outage.backend).start().encrypt()
    warm = plugin.restart().encrypt()
    outage.begin()
    wait_until(lambda: outage.cause in plugin.wait_for_state("degraded")["cause"])
    assert (plugin.status().healthz, plugin.status().key_id) == ("ok", warm.key_id)
    assert plugin.decrypt(warm) == DEK
    for code, cause in (refusal(plugin.decrypt, cold), refusal(plugin.encrypt)):
        assert code == "UNAVAILABLE" and outage.cause in cause
    report = plugin.json("status")
    assert report["state"] == "degraded" and 3400 < report["backends"][0]["grace_left_seconds"] < 3600
    said = plugin.run("status").stdout
    assert "are served for another" in said and "the backend for new data, is degraded; it last listed 1 key" in said
    assert said.startswith("caution   restarting the apiserver or the daemon now takes this node down")

    plugin.reload(outage_grace="1s")
    status = plugin.wait_for(lambda status: status.healthz != "ok")
    assert outage.cause in status.healthz and status.key_id == warm.key_id
    assert refusal(plugin.decrypt, warm)[0] == refusal(plugin.encrypt)[0] == "UNAVAILABLE"
    assert plugin.json("status", code=1)["cache"]["entries"] == 0
    plugin.run("status", "--live")

    outage.end()
    plugin.wait_for(lambda status: status.healthz == "ok")
    assert plugin.decrypt(cold) == plugin.decrypt(warm) == DEK


def test_a_backend_that_is_down_at_start_leaves_it_running_and_says_why(plugin, outage):
    wrapped = plugin.configure(outage.backend).start().encrypt()
    outage.begin()
    plugin.restart(healthy=False)
    assert plugin.wait_for(lambda status: outage.cause in status.healthz).key_id == ""
    assert refusal(plugin.encrypt)[0] == refusal(plugin.decrypt, wrapped)[0] == "UNAVAILABLE"
    outage.end()
    plugin.wait_for(lambda status: status.healthz == "ok")
    assert plugin.decrypt(wrapped) == DEK


def test_with_the_hierarchy_nodes_write_and_read_each_other_through_it(new_plugin, outage):
    one, two = (new_plugin().configure(outage.backend, key_hierarchy=True) for _ in range(2))
    old = one.start().encrypt()
    outage.transit.rotate()
    one.wait_for(lambda status: status.key_id != old.key_id)
    derived = outage.relay.count("/hmac/")
    two.start()
    wait_until(lambda: outage.relay.count("/hmac/") >= derived + 2, "both versions to be derived")
    two.run("doctor", code=None)  # Its refresh ends only after the derivation has.
    outage.begin()
    for node in (one, two):
        node.wait_for_state("degraded")
    assert two.decrypt(one.encrypt()) == one.decrypt(two.encrypt()) == two.decrypt(old) == DEK
    two.reload(outage_grace="0s")
    assert refusal(two.decrypt, old)[0] == refusal(two.encrypt)[0] == "UNAVAILABLE"
    # Its memory was emptied, so a longer grace brings nothing back.
    two.reload(outage_grace="1h")
    assert refusal(two.decrypt, old)[0] == refusal(two.encrypt)[0] == "UNAVAILABLE"
    outage.end()
    two.wait_for_state("ok")
    assert one.decrypt(two.encrypt()) == DEK


def test_a_deleted_key_stops_writes_and_leaves_the_cache(plugin, transit):
    wrapped = plugin.configure(transit.backend()).start().encrypt()
    transit.delete()
    status = plugin.wait_for(lambda status: "no such key" in status.healthz)
    assert status.key_id == ""
    assert refusal(plugin.encrypt)[0] == "FAILED_PRECONDITION"
    assert refusal(plugin.decrypt, wrapped)[0] == "NOT_FOUND"
    assert plugin.logs("keys_lost")[0]["key_ids"] == [wrapped.key_id]


def test_a_failing_reader_affects_only_its_own_keys(plugin, transit, relay):
    plugin.run("key", "init")
    theirs = plugin.configure(transit.backend(address=relay.url)).start().encrypt()
    plugin.reload(plugin.local, transit.backend(address=relay.url))
    relay.refuse()
    wait_until(lambda: plugin.json("status")["state"] == "degraded")
    assert plugin.decrypt(theirs) == DEK
    plugin.reload(outage_grace="0s")
    assert refusal(plugin.decrypt, theirs)[0] == "UNAVAILABLE"
    assert plugin.restart().status().healthz == "ok" and plugin.decrypt(plugin.encrypt()) == DEK
    assert refusal(plugin.decrypt, theirs)[0] == "UNAVAILABLE"


def test_misses_stuck_on_a_hung_backend_hold_up_nothing_and_end_before_their_deadline(plugin, transit, relay):
    plugin.configure(transit.backend(address=relay.url, timeout="5m", max_calls=8), refresh_interval="1h").start()
    warm = plugin.encrypt()
    relay.hang_anew()
    before = relay.count("/decrypt/")
    requests = [decrypt_request(warm, ciphertext=warm.ciphertext + bytes([number])) for number in range(200)]
    misses = [plugin.stub.Decrypt.future(request, timeout=8) for request in requests]
    wait_until(lambda: relay.count("/decrypt/") == before + 8)
    assert plugin.status().healthz == "ok" and plugin.decrypt(warm) == DEK
    assert not any(miss.done() for miss in misses)
    assert {refusal(miss.result)[0] for miss in misses} == {"UNAVAILABLE"}
    assert relay.count("/decrypt/") == before + 8


@pytest.mark.parametrize("writes", [True, False])
def test_a_refresh_that_does_not_finish_does_not_pass_for_one_that_went_well(plugin, transit, relay, writes):
    plugin.run("key", "init")
    hanging = transit.backend(address=relay.url, timeout="5m")
    plugin.configure(*([hanging, plugin.local] if writes else [plugin.local, hanging]), refresh_interval="1h").start()
    refresh = admin_pb2_grpc.AdminStub(plugin.channel).Refresh
    assert refresh(admin_pb2.RefreshRequest(), timeout=30).state == "ok"
    relay.hang()
    report = refresh(admin_pb2.RefreshRequest(), timeout=4)
    vault, local = report.backends if writes else reversed(report.backends)
    assert (report.state, vault.state, local.state) == ("degraded", "degraded", "ok")
    assert "did not finish" in vault.cause and plugin.status().healthz == "ok"


def test_concurrent_misses_for_one_ciphertext_make_one_backend_call(plugin, transit, relay):
    wrapped = (
        plugin.configure(transit.backend(address=relay.url, timeout="1m"), refresh_interval="1h").start().encrypt()
    )
    plugin.restart()
    relay.hang_anew()
    before = relay.count("/decrypt/")
    calls = [plugin.stub.Decrypt.future(decrypt_request(wrapped), timeout=60) for _ in range(20)]
    wait_until(lambda: plugin.json("status")["cache"]["misses"] == 20)
    relay.restore()
    assert {call.result().plaintext for call in calls} == {DEK}
    assert relay.count("/decrypt/") == before + 1


def test_unknown_ids_cannot_flood_the_backend(plugin, transit, relay):
    wrapped = plugin.configure(transit.backend(address=relay.url), refresh_interval="1h").start().encrypt()
    before, started = relay.count("/keys/"), time.monotonic()
    ids = [f"vault:{transit.name}:v{version}:{'0' * 16}" for version in (*range(100, 200), *[2] * 50)]
    with ThreadPoolExecutor(50) as pool:
        assert {code for code, _ in pool.map(lambda i: refusal(plugin.decrypt, wrapped, key_id=i), ids)} == {
            "NOT_FOUND"
        }
    assert 1 <= relay.count("/keys/") - before <= 1 + 2 * (time.monotonic() - started)


def test_every_ciphertext_ever_given_opens_after_rotations_flaps_and_kills(plugin, transit, relay):
    plugin.configure(transit.backend(address=relay.url, timeout="1s"), cache={"size": 50}, outage_grace="500ms").start()
    given, wrong, stop, dice = [], [], threading.Event(), random.Random(4)

    def call(seed):
        own = random.Random(seed)
        while not stop.wait(0.02):
            try:
                dek = own.randbytes(32)
                given.append((plugin.encrypt(dek, timeout=3), dek))
                wrapped, dek = own.choice(given)
                if plugin.decrypt(wrapped, timeout=3) != dek:
                    wrong.append("another DEK came back")
            except grpc.RpcError as error:
                if error.code().name not in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                    wrong.append(error.details())

    def flap(fault):
        fault()
        plugin.wait_for(lambda status: status.healthz != "ok")
        relay.restore()

    def toggle():
        plugin.reload(key_hierarchy=not plugin.settings.get("key_hierarchy"))

    faults = [transit.rotate, lambda: flap(relay.refuse), lambda: flap(relay.hang), plugin.restart, toggle] * 3
    dice.shuffle(faults)
    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call, seed) for seed in range(4)]
        try:
            for fault in faults:
                fault()
                enough = len(given) + 10
                wait_until(lambda enough=enough: len(given) >= enough, "calls to succeed again")
        finally:
            stop.set()
    assert [caller.result() for caller in callers] == [None] * 4 and not wrong
    assert len({wrapped.key_id for wrapped, _ in given}) >= 4
    plugin.configure(key_hierarchy=True, outage_grace="1h").restart()
    assert [plugin.decrypt(wrapped) for wrapped, _ in given] == [dek for _, dek in given]
