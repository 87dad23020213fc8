"""A keyring sealed to a TPM: useless without it, and never lost with it."""

import base64
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.backends.local import sealed, tpm
from kmsplugin.daemon.backends.local.keyring import Entry, Keyring
from kmsplugin.daemon.backends.recovery import read_key
from kmsplugin.daemon.errors import Unavailable
from kmsplugin.tool.client import DaemonClient
from tests.harness import decoder
from tests.harness.cluster import follow
from tests.harness.kube import contents
from tests.harness.plugin import DEK, cli, healthz, save_secret
from tests.harness.processes import require_root, tool, wait_until
from tests.integration.backends.test_local import KILLED, ids
from tests.integration.cluster.test_apiserver import config_for
from tests.integration.formats.test_vectors import FILES, RECOVERY, SEALED


@pytest.fixture
def recovery(folder):
    return "--recovery-key", save_secret(folder / "recovery.pem", RECOVERY["private_key"])


@pytest.fixture
def new_node(new_plugin, new_swtpm):
    """A node with a TPM of its own."""

    def make(plugin=None):
        plugin = plugin or new_plugin()
        plugin.chip = new_swtpm()
        plugin.local = plugin.local | {"tpm": plugin.chip.tcti}
        return plugin.configure(plugin.local, recovery_public_key=RECOVERY["public_key"])

    return make


@pytest.fixture
def node(new_node):
    (node := new_node()).run("key", "init", "--tpm")
    return node


def is_sealed(path):
    return json.loads(path.read_text())["format"] == "kmsplugin-keyring-sealed-v1"


def findings(node, level):
    found = node.json("doctor", code=None)["findings"]
    return "\n".join(f"{each['message']}; {each['mend']}" for each in found if each["level"] == level)


def test_a_cluster_is_sealed_as_it_runs_and_outlives_its_tpm(new_node, new_apiserver, new_swtpm, etcd, recovery):
    node = new_node().start("--init")
    api, before, done = new_apiserver(config_for(node)), node.status().key_id, threading.Event()
    api.add_secret("old")
    assert "this machine has a TPM" in findings(node, "warning")

    def load():
        count = 0
        while not done.wait(0.02):
            api.add_secret(f"load-{(count := count + 1)}", "kube-public")
            assert api.secrets() == contents("old") and api.ready() and node.decrypt(node.encrypt()) == DEK
        return count

    with ThreadPoolExecutor() as pool:
        loading = pool.submit(load)
        try:
            assert "rotate the key" in node.run("key", "seal").stderr
            node.run("check", *api.kubeconfig())
        finally:
            done.set()
        assert loading.result() > 2
    assert is_sealed(node.keyring) and node.status().key_id == before and "TPM" not in findings(node, "warning")
    assert {line["state"] for line in node.logs("state")} == {"ok"}

    # The daemon goes on from memory, and so a proof must not.
    node.chip.tool("clear")
    wait_until(lambda: "only in the daemon's memory" in node.run("verify", *etcd.flags, code=None).stdout)
    assert "has been cleared" in node.run("check", *api.kubeconfig(), code=1).stdout
    assert node.decrypt(node.encrypt()) == DEK

    backup = shutil.copy(node.keyring, node.folder / "backup.json")
    node.kill()
    node.chip.process.kill()
    node.keyring.unlink()
    new_node(node).run("key", "import", backup, *recovery, "--tpm")
    assert is_sealed(node.keyring) and node.start().status().key_id == before
    assert api.start().secrets() == contents("old")


def test_the_file_is_useless_on_another_tpm_until_the_recovery_key_seals_it_there(node, new_node, recovery):
    node.run("key", "rotate")
    wrapped, other = node.start().encrypt(), new_node()
    clear = json.loads(node.run("key", "export").stdout)["keys"]
    assert not any(each["key"] in node.keyring.read_text() for each in clear)
    shutil.copy(node.keyring, other.keyring)
    assert "is not the one that sealed it" in healthz(other)
    assert "key seal --recovery-key" in other.run("key", "export", code=1).stderr
    cli("recovery-key", wrong := other.folder / "wrong.pem")
    assert "it needs the recovery key" in other.run("key", "seal", "--recovery-key", wrong, code=1).stderr
    # A drill with the wrong key must not pass because the TPM is there.
    assert "it needs the recovery key" in node.run("key", "export", "--recovery-key", wrong, code=1).stderr
    other.run("key", "seal", *recovery)
    assert other.restart().decrypt(wrapped) == DEK


@pytest.mark.slow
def test_a_rotation_crosses_two_sealed_nodes(new_node, new_cluster, etcd, folder, recovery):
    one, two = nodes = new_cluster(2, config_for)
    one.api.add_secret("old")
    etcd.ctl("snapshot", "save", folder / "backup.db")
    for each in nodes:
        new_node(each.plugin).settings.pop("recovery_public_key")
        assert "recovery_public_key" in each.plugin.configure().run("key", "seal", code=2).stderr
        each.plugin.reload(recovery_public_key=RECOVERY["public_key"])
        each.plugin.run("key", "seal")
    one.plugin.run("key", "rotate", "--stage")
    one.check(code=1)
    two.plugin.run("key", "import", input=one.plugin.run("key", "export").stdout)
    two.check(code=None)
    assert "is about to encrypt" not in one.check(code=None)
    for each in nodes:
        each.run("key", "activate", "2")
    one.run("reencrypt", "--all")
    for each in nodes:
        each.check()
        each.run("key", "retire", "1", *etcd.flags)
        archive = each.plugin.folder / "keyring.archive.json"
        assert is_sealed(each.plugin.keyring) and is_sealed(archive)
    two.plugin.restart()
    assert two.api.start().secrets() == contents("old")
    assert "cannot unseal" in cli("snapshot", "verify", folder / "backup.db", "--keyring", archive, code=1).stdout
    cli("snapshot", "verify", folder / "backup.db", "--keyring", archive, *recovery)


@pytest.mark.slow
def test_ten_power_cuts_lock_nothing_out(node):
    held = ids(node)
    for _ in range(10):
        node.chip.cut_power()
        assert ids(node) == held
    assert "TPM2_PT_LOCKOUT_COUNTER: 0x0\n" in node.chip.tool("getcap", "properties-variable")


def test_no_key_crosses_the_bus_in_the_clear_or_reaches_a_command_line_or_a_file(new_node, folder):
    node, spies = new_node(), folder / "bin"
    spies.mkdir()
    for name in ("createprimary", "readpublic", "startauthsession", "create", "load", "unseal", "flushcontext"):
        script = f'#!/bin/sh\necho "$@" >> {folder}/arguments\nexec {tool(f"tpm2_{name}")} "$@"\n'
        (spies / f"tpm2_{name}").write_text(script)
        (spies / f"tpm2_{name}").chmod(0o755)
    node.run("key", "init", "--tpm", env={"PATH": str(spies)})
    file = json.loads(node.keyring.read_text())
    assert base64.b64decode(file["tpm"]["private"]) in node.chip.bus()
    assert decoder.recover_file_key(node.keyring.read_text(), RECOVERY["private_key"]) not in node.chip.bus()
    values = [word for word in (folder / "arguments").read_text().split() if len(word) > 8 and word[0] != "-"]
    assert all("/proc/self/fd/" in word or "noda" in word or word == "ecc256:aes128cfb" for word in values)


def test_the_daemon_asks_the_tpm_only_when_the_file_changes_and_names_one_that_hangs(node):
    wrapped, traffic = node.start().encrypt(), len(node.chip.bus())
    node.run("status")
    node.reload(cache={"size": 0})
    assert node.decrypt(wrapped) == DEK and len(node.chip.bus()) == traffic
    node.chip.process.signal(signal.SIGSTOP)
    node.keyring.write_text(node.keyring.read_text() + "\n")
    assert f"the TPM at {node.chip.tcti} gave no answer" in node.wait_for_state("failed")["message"]
    node.chip.cut_power()
    node.wait_for_state("ok")
    assert node.decrypt(wrapped) == DEK


def test_a_tpm_that_hangs_over_a_changed_file_holds_up_no_call(node):
    wrapped = node.configure(cache={"size": 0}).start().encrypt()
    node.chip.process.signal(signal.SIGSTOP)
    node.keyring.write_text(node.keyring.read_text() + "\n")
    wait_until(lambda: unsealing(node))
    assert node.decrypt(wrapped, timeout=3) == node.decrypt(node.encrypt(timeout=3), timeout=3) == DEK
    assert unsealing(node)


def unsealing(node):
    """Whether the daemon is waiting for a tpm2 tool."""
    return any(each.read_text() for each in Path(f"/proc/{node.process.pid}/task").glob("*/children"))


@pytest.mark.slow
def test_a_proof_waits_for_a_slow_tpm_and_a_refresh_for_one_that_hangs(node, etcd):
    etcd.store("/registry/secrets/default/one", node.start().encrypt())
    node.chip.process.signal(signal.SIGSTOP)
    threading.Timer(11, node.chip.process.signal, [signal.SIGCONT]).start()
    assert "(1 object, 1 DEK)" in node.run("verify", *etcd.flags).stdout

    # `key seal` takes this answer as proof that the daemon opens the new file.
    node.chip.process.signal(signal.SIGSTOP)
    node.keyring.write_text(node.keyring.read_text() + "\n")
    (backend,) = DaemonClient(SocketAddress.parse(str(node.socket), node.folder)).refresh().backends
    assert backend.only_in_memory and "gave no answer" in backend.cause


def test_each_fault_of_a_tpm_has_its_cause_and_cure(node):
    def cause(**options):
        return node.run("key", "list", code=1, **options).stderr

    assert "install the package tpm2-tools" in cause(env={"PATH": "/nowhere"})
    node.chip.tool("changeauth", "-c", "owner", "secret")
    assert "has an owner password" in cause()
    node.chip.tool("changeauth", "-c", "owner", "-p", "secret")
    node.run("key", "list")
    node.chip.process.kill()
    assert "cannot be reached" in cause()
    node.configure(node.local | {"tpm": (device := node.folder / "tpmrm0")})
    assert "does not exist" in cause()
    require_root()
    device.touch(0)
    assert "usermod -aG tss" in cause(within=(tool("setpriv"), "--bounding-set=-all", "--inh-caps=-all"))


def test_sealing_is_undone_if_the_daemon_cannot_reach_the_tpm(daemon, new_swtpm):
    before = daemon.configure(recovery_public_key=RECOVERY["public_key"]).keyring.read_bytes()
    assert "put back as it was: cannot unseal" in daemon.run("key", "seal", env=new_swtpm().env, code=1).stderr
    assert daemon.keyring.read_bytes() == before
    daemon.wait_for_state("ok")


def test_sealing_replaces_nothing_that_the_tpm_does_not_give_back(new_node, folder):
    (node := new_node()).run("key", "init")
    before = node.keyring.read_bytes()
    (folder / "tpm2_unseal").write_text("#!/bin/sh\nprintf %032d 0\n")
    (folder / "tpm2_unseal").chmod(0o755)
    node.run("key", "seal", env={"PATH": f"{folder}:{os.environ['PATH']}"}, code=1)
    assert node.keyring.read_bytes() == before


@pytest.mark.slow
def test_sealing_killed_at_any_step_loses_no_key(new_node):
    node = new_node()
    archive, plain = node.folder / "keyring.archive.json", json.loads(FILES["local"]["keyring"])
    for step in range(30):
        node.keyring.write_text(json.dumps(plain | {"keys": plain["keys"][1:], "active": plain["keys"][-1]["version"]}))
        archive.write_text(json.dumps(plain | {"keys": plain["keys"][:1], "active": None}))
        command = [sys.executable, "-c", KILLED, str(step), "key", "seal", "--config", node.config]
        code = subprocess.run(command, capture_output=True).returncode
        rings = [
            sealed.open_keyring(each.read_bytes(), each, tpm.Tpm(node.chip.tcti)) for each in (archive, node.keyring)
        ]
        assert [kek.id for each in rings for kek in each.ring.keks] == [each["id"] for each in plain["keys"]]
        if code != -signal.SIGKILL:
            break
    assert code == 0 and step > 8 and all(each.sealed for each in rings)


def test_a_killed_command_leaves_no_key_in_the_clear_that_sealing_would_miss(new_node, folder):
    node = new_node()
    node.run("key", "init")
    cli("recovery-key", folder / "key", "--shares", "2/2")
    before, join = sorted(folder.iterdir()), [f"--join={folder}/key.{number}" for number in (1, 2)]
    for step in itertools.count():
        code = subprocess.run(
            [sys.executable, "-c", KILLED, str(step), "recovery-key", folder / "whole", *join]
        ).returncode
        (folder / "whole").unlink(missing_ok=True)
        assert sorted(folder.iterdir()) == before
        if code != -signal.SIGKILL:
            break
    killed_at_fsync = KILLED.replace('"unlink", "fdopen", "fchmod", "fsync", "replace"', '"fsync",')
    subprocess.run([sys.executable, "-c", killed_at_fsync, "0", "key", "rotate", "--config", node.config])
    assert not list(node.folder.glob(".*")) and len(ids(node)) == 1

    # As an earlier release leaves it.
    draft = Path(shutil.copy(node.keyring, node.folder / ".keyring.archive.json.new"))
    follow(findings(node, "warning"), "rm ")
    assert not draft.exists()
    shutil.copy(node.keyring, draft)
    node.run("key", "seal")
    assert not draft.exists()


def test_sealing_that_runs_out_of_room_says_how_far_it_came(new_node):
    node, entries = new_node(), [Entry.generate(version) for version in range(1, 80)]
    save_secret(archive := node.folder / "keyring.archive.json", Keyring(tuple(entries[:1]), None).encode().decode())
    save_secret(node.keyring, Keyring(tuple(entries[1:]), 2).encode().decode())
    said = node.run("key", "seal", code=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000)))
    assert "archive.json is sealed, and this file is as it was" in said.stderr
    assert is_sealed(archive) and not is_sealed(node.keyring)
    follow(said.stderr, "key seal", config=node.config)
    assert is_sealed(node.keyring)


def test_a_tpm_that_is_out_of_sessions_gets_advice_that_frees_them(node):
    start_session = bytes.fromhex("8001 0000002b 00000176 40000007 40000007 0010" + "00" * 16 + "0000 00 0010 000b")
    for _ in range(4):
        subprocess.run([tool("tpm2_send")], input=start_session, env=node.chip.env, capture_output=True, check=True)
    advice = findings(node, "failure")
    assert "no room for another session" in advice and "restore" not in advice
    follow(advice, "tpm2_flushcontext", env=node.chip.env)
    assert ids(node)


def test_doctor_sees_a_recovery_key_that_has_not_reached_the_file_or_no_longer_opens_it(node, folder, recovery):
    public = cli("recovery-key", folder / "new", "--post-quantum", "--shares", "2/3").stdout.strip()
    shares = [f"--recovery-key={folder}/new.{number}" for number in (1, 3)]
    assert "which is not the config's" in findings(node.configure(recovery_public_key=public), "warning")
    node.run("key", "rotate")
    assert "recovery key" not in findings(node, "warning")
    node.run("key", "export", *shares)
    node.run("key", "export", *recovery, code=1)

    file = json.loads(node.keyring.read_text())
    file["recovery"]["file_key"] = "?" + file["recovery"]["file_key"][1:]
    node.keyring.write_text(json.dumps(file))
    assert "no recovery key opens" in findings(node, "failure")
    assert "no longer opens" in node.start().run("status").stdout
    node.run("key", "seal")
    node.run("key", "export", *shares)


def test_a_changed_file_gives_the_same_keys_or_a_cause(recovery):
    text, keys = SEALED["x25519"], [read_key(recovery[1])]

    @settings(max_examples=400)
    @given(st.integers(0, len(text) - 1), st.integers(0, 4), st.text(max_size=3))
    def check(at, cut, new):
        try:
            opened = sealed.open_keyring((text[:at] + new + text[at + cut :]).encode(), recovery[1], None, keys)
        except Unavailable as error:
            assert str(recovery[1]) in str(error) and str(error).isprintable()
        else:
            assert opened.ring.encode().decode() == FILES["local"]["keyring"]

    check()
