"""Many DEKs at once: in a proof, and in a burst of Decrypts."""

import os
import pty
import re
import signal
import subprocess
import termios
from collections import Counter

import pytest

from tests.harness.plugin import COMMAND, decrypt_request, refusal
from tests.harness.processes import free_port, wait_until

DEKS = 120


def fill(plugin, transit, etcd):
    """Each Secret has a DEK of its own. They are under two key versions, and from three runs of the daemon."""
    for number in range(DEKS):
        if number == DEKS // 3:
            plugin.run("key", "rotate", *transit.operator())
        elif number == DEKS // 2:
            plugin.restart()
        etcd.store(f"/registry/secrets/default/{number * 7 % DEKS}", plugin.encrypt())


@pytest.mark.parametrize("hierarchy", [False, True])
@pytest.mark.slow
def test_a_proof_asks_once_for_each_dek_or_kek_version(plugin, transit, relay, etcd, folder, hierarchy):
    settings = {"key_hierarchy": hierarchy, "refresh_interval": "1h"}
    fill(plugin.configure(transit.backend(address=relay.url), **settings).start(), transit, etcd)
    etcd.ctl("snapshot", "save", folder / "snapshot.db")
    plugin.restart()
    for command in (("verify", *etcd.flags), ("snapshot", "verify", folder / "snapshot.db")):
        before = relay.count("/decrypt/")
        result = plugin.json(*command, code=None)
        assert result["deks"] == DEKS and not any(row["unopenable"] for row in result["resources"])
        # A refresh and a new login each try the key, with up to two decrypts.
        assert 2 <= relay.count("/decrypt/") - before <= (2 if hierarchy else DEKS) + 3
    assert sum(line["method"] == "Prove" for line in plugin.logs("call")) == 2 * DEKS

    # The next proof takes nothing from the last one.
    transit.vault.write(f"{transit.path}/config", min_decryption_version=2)
    assert plugin.json("verify", *etcd.flags, code=1)["resources"][0]["unopenable"] == DEKS // 3


def test_one_altered_dek_among_many_is_found(plugin, transit, etcd):
    fill(plugin.configure(transit.backend(), key_hierarchy=True).start(), transit, etcd)
    wrapped = plugin.encrypt()
    # This byte is in the wrapped intermediate key, which the proof has unwrapped from another DEK by then.
    altered = wrapped.ciphertext[:10] + bytes([wrapped.ciphertext[10] ^ 1]) + wrapped.ciphertext[11:]
    etcd.store("/registry/secrets/default/last", wrapped, wrapped_dek=altered)
    assert "1 object in secrets (such as default/last) cannot" in plugin.run("verify", *etcd.flags, code=1).stdout


@pytest.mark.parametrize("batches_allowed", [True, False])
def test_in_a_batch_each_caller_gets_its_own_dek_or_its_own_error(plugin, transit, vault, relay, batches_allowed):
    if not batches_allowed:
        policy = vault.read(f"sys/policies/acl/{transit.policy}")["policy"]
        policy += f'path "{transit.mount}/decrypt/{transit.name}" {{ denied_parameters = {{ batch_input = [] }} }}'
        vault.write(f"sys/policies/acl/{transit.policy}", policy=policy)
    plugin.configure(transit.backend(address=relay.url), cache={"size": 0}, refresh_interval="1h").start()
    deks = [os.urandom(32) for _ in range(200)]
    requests = [decrypt_request(plugin.encrypt(dek)) for dek in deks]
    relay.round_trip, before = 0.2, relay.count("/decrypt/")
    assert [call.result().plaintext for call in [*map(plugin.stub.Decrypt.future, requests)]] == deks
    assert (relay.count("/decrypt/") - before < len(deks)) == batches_allowed

    requests[150].key_id += "+h"  # It names the same KEK, and is not what was authenticated.
    calls = [*map(plugin.stub.Decrypt.future, requests)]
    assert calls.pop(150).code().name == "INVALID_ARGUMENT"
    assert [call.result().plaintext for call in calls] == deks[:150] + deks[151:]


@pytest.mark.slow
def test_a_long_proof_shows_its_progress_on_a_terminal(plugin, transit, relay, etcd):
    fill(plugin.configure(transit.backend(address=relay.url, max_calls=1)).start(), transit, etcd)
    relay.round_trip, (ours, theirs) = 0.2, pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run([COMMAND, "verify", "--config", plugin.config, *etcd.flags], stderr=theirs)
    assert re.search(rb"Decrypting: +\d+%", os.read(ours, 1 << 16))


def test_in_a_burst_every_call_is_answered_and_each_refusal_is_counted_and_logged(plugin, transit, relay):
    address = f"127.0.0.1:{free_port()}"
    plugin.configure(transit.backend(address=relay.url, timeout="5m"), metrics_address=address).start()
    wrapped = plugin.encrypt()
    relay.hang()
    requests = [decrypt_request(wrapped, ciphertext=wrapped.ciphertext + os.urandom(8)) for _ in range(2000)]
    # The calls pile up in gRPC while the daemon cannot take them.
    plugin.process.signal(signal.SIGSTOP)
    calls = [plugin.stub.Decrypt.future(request, timeout=8) for request in requests]
    plugin.process.signal(signal.SIGCONT)
    codes = Counter(call.code().name for call in calls)
    assert "CANCELLED" not in codes and codes["UNAVAILABLE"]
    wait_until(lambda: sum(line["method"] == "Decrypt" for line in plugin.logs("call")) == 2000)
    assert (
        sum(count for labels, count in plugin.metrics().items() if {"kmsplugin_calls_total", "Decrypt"} <= {*labels})
        == 2000
    )


def test_log_level_drops_the_lines_of_calls_that_went_well(daemon):
    daemon.configure(log_level="warning").process.signal(signal.SIGHUP)
    wait_until(lambda: len(daemon.logs("call")) == (daemon.encrypt() and len(daemon.logs("call"))))
    refusal(daemon.decrypt, daemon.encrypt(), key_id="other")
    assert daemon.logs("call")[-1]["outcome"] == "NOT_FOUND"
    daemon.reload(log_level="info")
    assert daemon.encrypt(uid="seen") and daemon.logs("call")[-1]["uid"] == "seen"
