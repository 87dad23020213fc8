"""The recovery key opens DEKs whose KEK is gone."""

import json
import stat

import pytest

from kmsplugin.daemon.formats.envelope import WrappedDek
from kmsplugin.daemon.formats.recovery import PublicKey
from tests.harness.plugin import DEK, cli, refusal

ANNOTATION = "recovery.kmsplugin.internal"


def recovery_key(path):
    return cli("recovery-key", path).stdout.strip(), {"type": "recovery", "key_file": path}


def test_the_private_key_is_private_and_is_never_written_over(folder):
    path = folder / "key.pem"
    done = cli("recovery-key", path, umask=0)
    assert done.stdout.startswith("x25519:") and done.stdout.count("\n") == 1 and not done.stderr
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    before = path.read_bytes()
    assert "never overwritten" in cli("recovery-key", path, code=1).stderr and path.read_bytes() == before
    assert "No such file" in json.loads(cli("recovery-key", folder / "a/b", "--json", code=1).stdout)["error"]


@pytest.mark.parametrize("hierarchy", [False, True])
def test_it_opens_what_was_sealed_to_it_and_says_why_not_the_rest(plugin, folder, hierarchy):
    (public, backend), (other_public, other) = recovery_key(folder / "a.pem"), recovery_key(folder / "b.pem")
    bare = plugin.configure(key_hierarchy=hierarchy).start("--init").encrypt()
    plugin.reload(recovery_public_key=public)
    wrapped = plugin.encrypt()
    plugin.reload(recovery_public_key=other_public)
    later = plugin.encrypt()
    assert (wrapped.key_id, later.key_id) == (f"{bare.key_id}+r{public[-8:]}", f"{bare.key_id}+r{other_public[-8:]}")
    assert plugin.restart().decrypt(wrapped, annotations={}) == DEK

    plugin.stop()
    plugin.keyring.unlink()
    plugin.run("key", "init")
    plugin.configure(plugin.local, backend, cache={"size": 0}).restart()
    assert plugin.decrypt(wrapped) == DEK
    value = wrapped.annotations[ANNOTATION]
    for target, changes, code, cause in [
        (later, {}, "NOT_FOUND", f"wrong recovery private key: this DEK was sealed to {other_public[-8:]}"),
        (bare, {}, "NOT_FOUND", "not sealed to a recovery key"),
        (wrapped, {"key_id": wrapped.key_id.replace(":v1:", ":v2:")}, "INVALID_ARGUMENT", "altered"),
        (wrapped, {"ciphertext": later.ciphertext}, "INVALID_ARGUMENT", "altered"),
        (wrapped, {"annotations": {ANNOTATION: value[:9]}}, "INVALID_ARGUMENT", "altered"),
        (wrapped, {"annotations": {ANNOTATION: b"\2" + value[1:]}}, "INVALID_ARGUMENT", "unknown recovery annotation"),
    ]:
        answer = refusal(plugin.decrypt, target, **changes)
        assert answer[0] == code and cause in answer[1], answer
    assert "private key is online" in plugin.run("status").stdout
    assert "private key is online" in plugin.run("doctor", code=1).stdout
    plugin.reload(plugin.local, backend, other, cache={"size": 10})
    assert plugin.decrypt(later) == DEK
    plugin.reload(plugin.local)
    assert refusal(plugin.decrypt, later)[0] == "NOT_FOUND" and "online" not in plugin.run("status").stdout


def test_it_stands_in_for_a_backend_that_is_still_configured_but_gone(plugin, transit, relay, folder):
    public, backend = recovery_key(folder / "key.pem")
    plugin.run("key", "init")
    vault = transit.backend(address=relay.url)
    wrapped = plugin.configure(vault, recovery_public_key=public, cache={"size": 0}).start().encrypt()
    relay.refuse()
    plugin.wait_for_state("degraded")
    plugin.reload(plugin.local, vault, backend)
    assert plugin.decrypt(wrapped) == plugin.restart().decrypt(wrapped) == DEK


def test_it_is_refused_in_first_place(plugin, folder):
    _, backend = recovery_key(folder / "key.pem")
    assert "only reads" in plugin.configure(backend, plugin.local).run("serve", code=2).stderr


def test_another_annotation_cannot_put_its_dek_in_the_genuine_ones_place(new_plugin, folder):
    public = cli("recovery-key", folder / "key.pem").stdout.strip()
    genuine = new_plugin().configure(recovery_public_key=public).start("--init").encrypt()
    forged = PublicKey.parse(public).annotate(WrappedDek(genuine.key_id, genuine.ciphertext), b"another DEK")
    node = new_plugin()
    node.configure(node.local, {"type": "recovery", "key_file": folder / "key.pem"}).start("--init")
    assert [node.decrypt(each) for each in (forged, genuine, forged, genuine)] == [b"another DEK", DEK] * 2
