"""Keys on real tokens, and tokens that misbehave."""

import contextlib
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.backends.pkcs11.backend import Pkcs11Backend
from kmsplugin.daemon.backends.pkcs11.pins import RejectedPins
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.tool.client import DaemonClient
from tests.harness import hsm
from tests.harness.hsm import PIN, Remote, SoftHsm
from tests.harness.plugin import DEK, healthz, refusal, save_secret
from tests.harness.processes import library, wait_until


def ready(plugin, backend, **settings):
    plugin.configure(backend, **settings).run("key", "init")
    return plugin.start()


def workers(plugin):
    return [int(pid) for path in Path(f"/proc/{plugin.process.pid}/task").glob("*/children") for pid in _read(path)]


def _read(path):
    try:
        return path.read_text().split()
    except OSError:
        return []


@pytest.mark.parametrize("key_type", ["aes", "rsa-2048"])
def test_a_new_key_is_private_sensitive_and_not_extractable(plugin, softhsm, key_type):
    plugin.configure(softhsm.backend(key_type=key_type)).run("key", "init")
    listed = softhsm.vendor_tool("--list-objects", "--type", "secrkey" if key_type == "aes" else "privkey")
    assert "sensitive, always sensitive, never extractable, local" in listed
    assert not [finding for finding in plugin.json("doctor")["findings"] if "key settings" in finding["check"]]


def test_keys_made_with_the_vendors_tool_are_used_and_picked_up(plugin, softhsm):
    for label in ("kek", "kek-v01", "kek-v1", "kek-backup", "other-v9"):
        softhsm.make_aes(label)
    wrapped = plugin.configure(softhsm.backend()).start().encrypt()
    assert len(plugin.json("status")["backends"][0]["keys"]) == 1
    softhsm.make_aes("kek-v10")
    plugin.wait_for(lambda status: status.key_id.startswith("pkcs11:kek:v10:"))
    assert plugin.restart().decrypt(wrapped) == DEK
    softhsm.delete("kek")
    wait_until(lambda: plugin.logs("keys_retired"))
    assert refusal(plugin.decrypt, wrapped)[0] == "NOT_FOUND"


def test_an_id_follows_the_key_and_not_the_token_or_the_label(new_plugin, softhsm, new_folder):
    twin, material = SoftHsm(new_folder("twin")), os.urandom(32)
    for token in (softhsm, twin):
        token.import_aes("kek", material)
    one, two = (new_plugin().configure(token.backend(), key_hierarchy=True).start() for token in (softhsm, twin))
    wrapped = one.encrypt()
    assert two.decrypt(wrapped) == DEK and two.status().key_id == wrapped.key_id
    twin.delete("kek")
    twin.make_aes("kek")
    two.wait_for(lambda status: status.key_id not in ("", wrapped.key_id))


def test_active_version_holds_writes_back(plugin, softhsm):
    first = ready(plugin, softhsm.backend(active_version=1)).status().key_id
    staged = plugin.json("key", "rotate", "--stage")
    assert staged["daemon_key_id"] == first and not staged["key"]["active"]
    plugin.reload(softhsm.backend(active_version=2))
    assert plugin.status().key_id == staged["key"]["id"]
    assert "check active_version" in healthz(plugin, softhsm.backend(active_version=3))


def test_two_keys_with_one_label_both_read_and_neither_is_guessed_at(plugin, softhsm):
    wrapped = ready(plugin, softhsm.backend(), cache={"size": 0}).encrypt()
    softhsm.make_aes("kek")
    assert "2 keys are labelled kek" in plugin.wait_for_state("degraded")["cause"]
    assert plugin.status().key_id == wrapped.key_id and plugin.decrypt(wrapped) == DEK
    plugin.run("key", "rotate")
    plugin.wait_for_state("ok")
    assert plugin.restart().decrypt(wrapped) == DEK


def test_an_rsa_key_says_what_it_cannot_do(plugin, softhsm):
    ready(plugin, softhsm.backend(key_type="rsa-2048"))
    assert plugin.decrypt(plugin.encrypt(bytes(182))) == bytes(182)
    code, cause = refusal(plugin.encrypt, bytes(183))
    assert code == "INVALID_ARGUMENT" and "at most 182 bytes" in cause
    assert "cannot derive" in plugin.reload(key_hierarchy=True, event="reload_problem")["message"]
    assert "cannot derive" in healthz(plugin, softhsm.backend())


def test_a_tpm_serves_with_a_key_from_the_vendors_tool(plugin, tpm):
    assert "set key_type" in plugin.configure(tpm.backend()).run("key", "init", code=1).stderr
    tpm.vendor_tool("--keypairgen", "--key-type", "rsa:2048", "--label", "kek")
    wrapped = plugin.configure(cache={"size": 0}).start().encrypt()
    assert refusal(plugin.decrypt, wrapped, ciphertext=wrapped.ciphertext[:-2] + b"xx")[0] == "INVALID_ARGUMENT"
    assert plugin.decrypt(wrapped) == DEK


@pytest.mark.parametrize("convention", ["overwritten", "appended"])
def test_a_token_may_make_the_iv_but_a_zero_iv_is_never_stored(plugin, shim, convention):
    assert "cannot use it" in plugin.configure(shim.backend(gcm_iv=convention)).run("key", "init", code=1).stderr
    assert f'gcm_iv = "{convention}"' in healthz(plugin)
    shim.stage(convention)
    plugin.wait_for(lambda status: status.healthz == "ok")
    wrapped = [plugin.encrypt(), plugin.encrypt()]
    assert wrapped[0].ciphertext[4:16] != wrapped[1].ciphertext[4:16]
    assert "set gcm_iv" in healthz(plugin, shim.backend())
    plugin.configure(shim.hsm.backend()).restart()
    assert [plugin.decrypt(each) for each in wrapped] == [DEK] * 2


def test_a_token_that_forbids_ecb_needs_the_setting_and_gets_no_silent_fallback(plugin, shim):
    plugin.configure(shim.backend()).run("key", "init")
    shim.stage("no-ecb")
    assert 'set fingerprint = "id"' in healthz(plugin)
    assert healthz(plugin, shim.backend(fingerprint="id")) == "ok"
    assert "key_hierarchy needs" in healthz(plugin, key_hierarchy=True)


def test_a_rejected_pin_is_not_tried_again_by_anything_until_its_file_changes(plugin, shim):
    plugin.configure(shim.backend()).run("key", "init")
    save_secret(shim.hsm.pin_file, "wrong-pin")
    before = shim.logins()
    assert "wrong PIN" in healthz(plugin, shim.backend(), shim.backend(key="older"))
    plugin.reload(shim.backend(timeout="20s"), shim.backend(key="older"))
    assert "wrong PIN" in plugin.run("doctor", code=1).stdout
    assert "wrong PIN" in plugin.run("key", "list", code=1).stderr
    assert shim.logins() == before + 1
    save_secret(shim.hsm.pin_file, PIN)
    plugin.wait_for(lambda status: status.healthz == "ok")
    assert "wrong-pin" not in (log := plugin.process.log.read_text()) and PIN not in log


def test_doctor_alone_spends_one_attempt_and_nothing_spends_the_last(plugin, shim):
    save_secret(shim.hsm.pin_file, "wrong-pin")
    plugin.configure(shim.backend(), shim.backend(key="older"), key_hierarchy=True).run("doctor", code=1)
    assert shim.logins() == 1
    shim.stage("final-try")
    assert "would lock the token" in healthz(plugin)
    assert shim.logins() == 1


def test_a_crashing_module_costs_only_its_worker(plugin, shim):
    wrapped = ready(plugin, shim.backend()).encrypt()
    shim.stage("crash")
    assert "crashed" in plugin.wait_for_state("degraded")["cause"]
    assert plugin.decrypt(wrapped) == DEK
    shim.stage("crash", on=False)
    plugin.wait_for_state("ok")
    plugin.reload(refresh_interval="1h")
    (worker,) = workers(plugin)
    os.kill(worker, signal.SIGKILL)
    assert plugin.encrypt().key_id == wrapped.key_id
    (worker,) = workers(plugin)
    os.kill(plugin.process.pid, signal.SIGKILL)
    wait_until(lambda: _read(Path(f"/proc/{worker}/stat"))[2:3] in ([], ["Z"]), "the worker to end with the daemon")


def test_service_returns_by_itself_after_the_hsm_hangs_or_dies(plugin, softhsm):
    remote = Remote(softhsm)
    try:
        cold = ready(plugin, remote.backend(timeout="2s")).encrypt()
        warm = plugin.restart().encrypt()
        stop = (lambda: remote.process.signal(signal.SIGSTOP), lambda: remote.process.signal(signal.SIGCONT))
        for begin, end in (stop, (lambda: remote.process.kill(), remote.start)):
            begin()
            plugin.wait_for_state("degraded")
            assert plugin.status().healthz == "ok" and plugin.decrypt(warm) == DEK
            assert refusal(plugin.encrypt, timeout=3)[0] == "UNAVAILABLE"
            end()
            plugin.wait_for_state("ok")
            assert plugin.encrypt().key_id == warm.key_id
        assert plugin.decrypt(cold) == DEK and not plugin.logs("keys_lost")
    finally:
        remote.process.kill()


def test_a_mistake_at_start_is_named_and_the_daemon_stays_up(plugin, softhsm):
    assert "no such key: kek" in healthz(plugin, softhsm.backend())
    assert "no tokens are labelled absent" in healthz(plugin, softhsm.backend(token="absent"))
    assert "cannot load /absent.so" in healthz(plugin, softhsm.backend(module="/absent.so"))
    assert "cannot read PIN file" in healthz(plugin, softhsm.backend(pin_file="/absent"))
    cause = healthz(plugin, softhsm.backend(environment={"SOFTHSM2_CONF": "/absent"}))
    assert "config file may be missing" in cause and f"user {os.geteuid()} " in cause


@pytest.mark.parametrize("hierarchy", [False, True])
def test_other_material_under_the_same_id_stays_visible_until_it_is_dealt_with(plugin, softhsm, hierarchy):
    def put(label, material):
        with contextlib.suppress(AssertionError):
            softhsm.delete(label)
        softhsm.import_aes(label, material, "--id", label.encode().hex())

    def warnings():
        return " ".join(plugin.json("status")["warnings"])

    original, other = os.urandom(32), os.urandom(32)
    put("kek", original)
    wrapped = plugin.configure(softhsm.backend(fingerprint="id"), key_hierarchy=hierarchy).start().encrypt()
    put("kek", other)
    wait_until(lambda: "Put the old key back" in warnings())
    for _ in range(3):
        plugin.hang_up()
        assert "material was replaced" in warnings() and plugin.json("status")["state"] != "ok"
    assert refusal(plugin.encrypt)[0] == "UNAVAILABLE"
    put("kek", original)
    plugin.wait_for_state("ok")
    assert not warnings() and plugin.decrypt(wrapped) == DEK

    # The same for a version that no longer writes. There a reload is the operator's word that it is dealt with.
    plugin.run("key", "rotate")
    plugin.process.signal(signal.SIGSTOP)
    put("kek", other)
    plugin.process.signal(signal.SIGCONT)
    wait_until(lambda: "material was replaced" in warnings())
    assert plugin.decrypt(wrapped) == DEK and plugin.wait_for_state("ok")
    plugin.hang_up()
    assert not warnings()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_worker_does_not_outlive_the_daemon(plugin, softhsm, ending):
    (worker,) = workers(ready(plugin, softhsm.backend(), refresh_interval="1h"))
    os.kill(worker, signal.SIGSTOP)
    os.kill(plugin.process.pid, ending)
    wait_until(lambda: _read(Path(f"/proc/{worker}/stat"))[2:3] in ([], ["Z"]), "the worker to end with the daemon")


@pytest.mark.slow
def test_other_keys_on_the_token_cost_no_calls(plugin, softhsm, folder):
    spy = {"PKCS11SPY": softhsm.module, "PKCS11SPY_OUTPUT": str(folder / "spy.log")}
    backend = softhsm.backend(module=library("pkcs11-spy.so"), environment=softhsm.env | spy)
    ready(plugin, backend, refresh_interval="1h")

    def calls_of(action):
        before = (folder / "spy.log").stat().st_size
        action()
        return len(re.findall(rb"^\d+: C_", (folder / "spy.log").read_bytes()[before:], re.M))

    def refresh():
        DaemonClient(SocketAddress(str(plugin.socket))).refresh()

    alone = calls_of(refresh)
    softhsm.make_other_keys(300)
    refresh()
    assert 0 < calls_of(plugin.encrypt) <= 25 and calls_of(refresh) <= alone + 2


def test_a_refresh_does_not_ruin_a_key_that_is_being_made(plugin, softhsm):
    softhsm.make_aes("kek")
    (config,) = ConfigSource(plugin.configure(softhsm.backend()).config).load().backend
    with contextlib.closing(Pkcs11Backend(config, RejectedPins())) as reader, ThreadPoolExecutor(1) as pool:
        reader.list_keys()
        making = pool.submit(softhsm.make_other_keys, 60, pause=0.02)
        while not making.done():
            reader.list_keys()
        making.result()
    assert softhsm.vendor_tool("--list-objects", "--type", "secrkey").count("other-") == 60


def test_a_uri_names_the_same_key_as_token_and_key_do(plugin, softhsm):
    softhsm.make_aes("the kek", "--private", "--sensitive", "--id", "0a0b")
    key_id = plugin.configure(softhsm.backend(key="the kek")).start().status().key_id
    softhsm.make_aes("the kek", "--private", "--sensitive", "--id", "0c")
    path = "pkcs11:model=SoftHSM%20v2;token=k8s;id=%0A%0b;object=the%20kek;type=secret-key"
    uri = f"{path}?module-path={softhsm.module}&pin-source=file:{softhsm.pin_file}"
    backend = {"type": "pkcs11", "uri": uri, "environment": softhsm.env}
    assert plugin.configure(backend).restart().status().key_id == key_id
    assert plugin.json("key", "rotate")["daemon_key_id"].startswith("pkcs11:the%20kek:v2:")
    assert "no tokens match model=Other;" in healthz(plugin, backend | {"uri": uri.replace("SoftHSM%20v2", "Other")})


def test_a_modules_own_reason_is_kept(plugin, nss, shim):
    assert "ArgumentsBad; does it need init_args?" in healthz(plugin, hsm.Token.backend(nss))
    plugin.configure(shim.backend()).run("key", "init")
    shim.stage("no-licence")
    assert "0x80000001; the module said: the licence has run out" in healthz(plugin)
    shim.stage("no-licence", on=False)
    shim.stage("crash")
    assert "crashed in list_keys (Aborted)" in healthz(plugin)


def test_a_new_key_that_cannot_wrap_fails_the_command_and_its_advice_works(plugin, softhsm):
    with (softhsm.folder / "softhsm2.conf").open("a") as config:
        config.write("slots.mechanisms = CKM_AES_KEY_GEN,CKM_AES_ECB,CKM_RSA_PKCS_KEY_PAIR_GEN,CKM_RSA_PKCS_OAEP\n")
    said = plugin.configure(softhsm.backend()).run("key", "init", code=1).stderr
    label = re.search(r"made the key (\S+), but cannot use it", said)[1]
    assert 'key_type = "rsa-3072"' in said
    softhsm.delete(label)
    plugin.configure(softhsm.backend(key_type="rsa-3072")).run("key", "init")
    assert plugin.start().status().healthz == "ok"
