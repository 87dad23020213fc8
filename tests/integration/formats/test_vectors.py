"""What a release has stored opens in every later one."""

import base64
import json
import re
from types import SimpleNamespace

import pytest

from tests.harness import decoder
from tests.harness.plugin import DEK, cli, refusal, save_secret
from tests.harness.processes import ROOT
from tests.harness.vault import TransitKey

FILES = {path.stem: json.loads(path.read_text()) for path in (ROOT / "tests/vectors").glob("*.json")}
del FILES["lease"], FILES["rotation"]  # They hold records and no ciphertext, and have unit tests of their own.
RECOVERY, POST_QUANTUM, SHARES, SEALED = map(FILES.pop, ("recovery", "post-quantum", "shares", "sealed"))
KEYRING_V2 = FILES.pop("keyring-v2")
KEKS = {
    "local": lambda file: decoder.local_keks(file["keyring"]),
    "vault": lambda file: decoder.vault_keks(file["backup"]),
    "pkcs11": lambda file: decoder.pkcs11_keks(*(bytes.fromhex(file[key]) for key in ("aes_key", "aes_id", "rsa_key"))),
}


def stored(vector):
    annotations = {name: bytes.fromhex(value) for name, value in vector["annotations"].items()}
    return SimpleNamespace(
        key_id=vector["key_id"], ciphertext=bytes.fromhex(vector["ciphertext"]), annotations=annotations
    )


@pytest.fixture(params=sorted(FILES))
def kind(request):
    return request.param


@pytest.fixture
def holder(request, kind, plugin):
    """A node whose real backend holds the vectors' keys."""
    file = FILES[kind]
    if kind == "local":
        plugin.keyring.write_text(file["keyring"])
        return plugin
    if kind == "vault":
        transit = TransitKey(request.getfixturevalue("vault"), create=False)
        transit.name = "kubernetes"
        transit.grant()
        transit.vault.write(f"{transit.mount}/restore/kubernetes", backup=file["backup"])
        return plugin.configure(transit.backend())
    hsm = request.getfixturevalue("softhsm")
    hsm.import_aes("kek", bytes.fromhex(file["aes_key"]), "--id", file["aes_id"])
    hsm.import_rsa("rsa kek", bytes.fromhex(file["rsa_key"]))
    return plugin.configure(hsm.backend(), hsm.backend(fingerprint="id"), hsm.backend(key="rsa kek"))


@pytest.mark.parametrize("hierarchy", [False, True])
def test_the_daemon_gives_each_vector_its_answer_and_still_writes_the_documented_format(holder, kind, hierarchy):
    holder.configure(key_hierarchy=hierarchy, recovery_public_key=RECOVERY["public_key"], refresh_interval="1h").start()
    for vector in FILES[kind]["vectors"]:
        if "error" in vector:
            assert refusal(holder.decrypt, stored(vector))[0] == vector["error"], vector["name"]
        else:
            assert holder.decrypt(stored(vector)).hex() == vector["plaintext"], vector["name"]
    new = holder.encrypt()
    assert decoder.open_dek(KEKS[kind](FILES[kind]), new.key_id, new.ciphertext) == DEK
    assert decoder.recover_dek(RECOVERY["private_key"], new.key_id, new.ciphertext, new.annotations) == DEK


def test_the_recovery_key_alone_opens_each_vector_that_was_sealed_to_it(plugin):
    key_file = save_secret(plugin.folder / "recovery.pem", RECOVERY["private_key"])
    plugin.configure(plugin.local, {"type": "recovery", "key_file": key_file}).start("--init")
    sealed = [vector for file in FILES.values() for vector in file["vectors"] if vector["annotations"]]
    assert len(sealed) >= 14
    assert [plugin.decrypt(stored(vector)).hex() for vector in sealed] == [vector["plaintext"] for vector in sealed]


def test_a_decoder_written_from_the_docs_opens_each_good_vector(kind):
    keks, good = KEKS[kind](FILES[kind]), [vector for vector in FILES[kind]["vectors"] if "plaintext" in vector]
    assert len(good) >= 8
    for vector in good:
        each = stored(vector)
        assert decoder.open_dek(keks, each.key_id, each.ciphertext).hex() == vector["plaintext"]
        if each.annotations:
            assert decoder.recover_dek(RECOVERY["private_key"], **vars(each)).hex() == vector["plaintext"]


def test_post_quantum_vectors_open_with_the_recovery_key_with_the_kek_and_by_the_docs(new_plugin):
    rescuer, holder = new_plugin(), new_plugin()
    key_file = save_secret(rescuer.folder / "recovery.pem", POST_QUANTUM["private_key"])
    rescuer.configure(rescuer.local, {"type": "recovery", "key_file": key_file}).start("--init")
    holder.keyring.write_text(FILES["local"]["keyring"])
    holder.configure(recovery_public_key=POST_QUANTUM["public_key"]).start()
    assert len(POST_QUANTUM["vectors"]) >= 6
    for vector in POST_QUANTUM["vectors"]:
        if "error" in vector:
            assert refusal(rescuer.decrypt, stored(vector))[0] == vector["error"], vector["name"]
            continue
        by_the_docs = decoder.recover_dek_post_quantum(POST_QUANTUM["private_key"], **vars(stored(vector)))
        opened = {rescuer.decrypt(stored(vector)), holder.decrypt(stored(vector)), by_the_docs}
        assert opened == {bytes.fromhex(vector["plaintext"])}
    new = holder.encrypt()
    assert (
        decoder.recover_dek_post_quantum(POST_QUANTUM["private_key"], new.key_id, new.ciphertext, new.annotations)
        == DEK
    )


@pytest.mark.parametrize(("kind", "key"), [("x25519", RECOVERY), ("post-quantum", POST_QUANTUM)])
def test_frozen_shares_give_their_key(folder, kind, key):
    joins = [f"--join={save_secret(folder / str(at), text)}" for at, text in enumerate(SHARES[kind][1:])]
    assert cli("recovery-key", folder / "key.pem", *joins).stdout.strip() == key["public_key"]
    assert (folder / "key.pem").read_text() == key["private_key"]


@pytest.mark.parametrize(("kind", "key"), [("x25519", RECOVERY), ("post-quantum", POST_QUANTUM)])
def test_a_frozen_sealed_keyring_opens_with_its_tpm_and_with_its_recovery_key(plugin, new_swtpm, kind, key):
    plugin.keyring.write_text(SEALED[kind])
    exported = plugin.run("key", "export", "--recovery-key", save_secret(plugin.folder / "key", key["private_key"]))
    assert exported.stdout == FILES["local"]["keyring"]
    (chip := new_swtpm()).process.kill()
    (chip.state / "tpm2-00.permall").write_bytes(base64.b64decode(SEALED["swtpm_state"]))
    chip.start()
    plugin.configure(plugin.local | {"tpm": chip.tcti}).start()
    good = [vector for vector in FILES["local"]["vectors"] if "plaintext" in vector]
    assert [plugin.decrypt(stored(vector)).hex() for vector in good] == [vector["plaintext"] for vector in good]


def test_the_docs_open_a_sealed_keyring():
    file_key = decoder.recover_file_key(SEALED["x25519"], RECOVERY["private_key"])
    assert decoder.open_sealed_keyring(SEALED["x25519"], file_key) == FILES["local"]["keyring"]


def test_the_worked_example_is_right():
    block = (ROOT / "docs/formats.md").read_text().partition("### A worked example")[2].split("```")[1]
    given = {
        name: "".join(value.split()) for name, value in re.findall(r"^(\w[\w ]*?) += (.*(?:\n  +.*)*)", block, re.M)
    }
    keyring = json.dumps({"keys": [{"version": 1, "key": given["KEK"]}]})
    dek = decoder.open_dek(decoder.local_keks(keyring), given["key id"], bytes.fromhex(given["ciphertext"]))
    assert dek.hex() == given["DEK"]
    assert (
        decoder.open_object(dek, bytes.fromhex(given["data"]), given["etcd key"].encode()).decode() == given["object"]
    )


def test_a_v2_keyring_opens_its_vectors_and_seals_new_deks_to_its_own_recovery_key(plugin):
    keyring, private_key = KEYRING_V2["keyring"], KEYRING_V2["private_key"]
    plugin.keyring.write_text(keyring)
    new = plugin.start().encrypt()
    assert new.key_id == KEYRING_V2["key_id"] and new.key_id.endswith(f"+r{decoder.recovery_key_of(keyring)}")
    for wrapped in (new, *map(stored, KEYRING_V2["vectors"])):
        assert plugin.decrypt(wrapped) == DEK
        assert decoder.open_dek(decoder.local_keks(keyring), wrapped.key_id, wrapped.ciphertext) == DEK
        assert decoder.recover_dek(private_key, wrapped.key_id, wrapped.ciphertext, wrapped.annotations) == DEK
    assert plugin.run("key", "export").stdout == keyring


@pytest.mark.parametrize("damaged", KEYRING_V2["damaged"], ids=lambda each: each["name"])
def test_a_damaged_v2_keyring_is_refused(plugin, damaged):
    plugin.keyring.write_text(damaged["keyring"])
    assert damaged["error"] in plugin.run("key", "list", code=1).stderr
