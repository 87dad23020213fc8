"""One file from the first day opens whatever a local keyring protects later."""

import json
import stat

import pytest

from tests.harness import decoder
from tests.harness.cluster import follow
from tests.harness.plugin import DEK, cli


def recovered(pem, wrapped):
    return decoder.recover_dek(pem, wrapped.key_id, wrapped.ciphertext, wrapped.annotations)


def format_of(plugin):
    return json.loads(plugin.keyring.read_text())["format"]


def test_the_file_that_init_names_opens_later_keys_on_every_node(new_plugin):
    one, two = new_plugin(), new_plugin()
    file = one.folder / "keyring.recovery.pem"
    assert one.run("key", "init", umask=0).stderr.endswith(f"{file}\n")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    pem = file.read_text()
    file.unlink()
    assert "out of date" not in one.run("key", "rotate").stderr
    two.run("key", "import", input=one.run("key", "export").stdout)
    assert one.start().status().key_id == two.start().status().key_id
    assert recovered(pem, one.encrypt()) == recovered(pem, two.encrypt()) == DEK
    assert format_of(one) == format_of(two) == "kmsplugin-keyring-v2"


def test_no_key_is_added_while_the_private_key_is_on_the_node_under_any_name(new_plugin):
    one, two = new_plugin(), new_plugin()
    one.run("key", "init")
    two.run("key", "import", one.keyring)
    two.run("key", "rotate", "--stage")
    before = one.keyring.read_bytes()
    (one.folder / "keyring.recovery.pem").rename(one.folder / "saved.bak")
    assert "recovery private key is still on this node" in one.run("doctor").stdout
    for command in (("rotate",), ("rotate", "--stage"), ("rotate", "--force"), ("import", two.keyring), ("seal",)):
        refusal = one.run("key", *command, code=1).stderr
        assert "saved.bak" in refusal and one.keyring.read_bytes() == before
    follow(refusal, "shred")
    one.run("key", "import", two.keyring)
    assert "recovery private key" not in one.run("doctor").stdout


def test_the_configs_recovery_key_wins_and_init_then_makes_none(new_plugin, folder):
    public = cli("recovery-key", folder / "own.pem").stdout.strip()
    configured, later = new_plugin().configure(recovery_public_key=public), new_plugin()
    assert configured.json("key", "init")["recovery_key_file"] is None
    assert format_of(configured) == "kmsplugin-keyring-v1" and not list(configured.folder.glob("*.pem"))
    later.run("key", "init")
    wrapped = later.configure(recovery_public_key=public).start().encrypt()
    assert recovered((folder / "own.pem").read_text(), wrapped) == DEK


def test_an_init_that_was_interrupted_keeps_the_private_key_that_it_wrote(plugin):
    cli("recovery-key", file := plugin.folder / "keyring.recovery.pem")
    pem = file.read_text()
    plugin.run("key", "init")
    assert file.read_text() == pem and recovered(pem, plugin.start().encrypt()) == DEK


def test_a_keyring_without_one_stays_v1_and_each_rotation_says_that_its_backup_is_out_of_date(plugin, etcd):
    assert "No recovery key is set" in plugin.run("key", "init", "--no-recovery-key").stderr
    said = plugin.run("key", "rotate", "--stage").stderr.splitlines()[-1]
    assert "out of date" in said
    follow(said, "key export", config=plugin.config, fill={"FILE": plugin.folder / "backup.json"})
    plugin.run("key", "activate")
    plugin.run("key", "import", plugin.folder / "backup.json")
    etcd.store("/registry/secrets/a/one", plugin.start().encrypt())
    plugin.run("key", "retire", "1", *etcd.flags)
    assert format_of(plugin) == "kmsplugin-keyring-v1" and not list(plugin.folder.glob("*.pem"))


def test_sealing_uses_the_keyrings_own_recovery_key(plugin, new_swtpm, folder):
    plugin.env = new_swtpm().env
    plugin.run("key", "init")
    saved, plain = (plugin.folder / "keyring.recovery.pem").rename(folder / "safe.pem"), plugin.keyring.read_text()
    plugin.run("key", "seal")
    sealed = plugin.keyring.read_text()
    assert decoder.open_sealed_keyring(sealed, decoder.recover_file_key(sealed, saved.read_text())) == plain
    assert recovered(saved.read_text(), plugin.start().encrypt()) == DEK


@pytest.mark.parametrize("has_one", [False, True])
def test_with_an_hsm_no_private_key_is_made_and_init_ends_by_saying_whether_one_is_set(
    plugin, softhsm, folder, has_one
):
    public = cli("recovery-key", folder / "own.pem").stdout.strip() if has_one else None
    said = plugin.configure(softhsm.backend(), recovery_public_key=public).run("key", "init").stderr.splitlines()[-1]
    assert (f"recovery key {public[-8:]} is set" if has_one else "No recovery key is set") in said
    assert not list(plugin.folder.glob("*.pem"))
