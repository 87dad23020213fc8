"""Transit keys in a real Vault. The daemon runs under deploy/vault-policy.hcl."""

import base64
import ssl
import threading
import time
from types import SimpleNamespace

import pytest

from tests.harness.pki import Authority
from tests.harness.plugin import DEK, healthz, refusal
from tests.harness.processes import wait_until
from tests.harness.vault import TransitKey


def plain_transit(transit):
    """A DEK as vault-kubernetes-kms stores it."""
    reply = transit.vault.write(f"{transit.mount}/encrypt/{transit.name}", plaintext=base64.b64encode(DEK).decode())
    data = reply["data"]
    return SimpleNamespace(ciphertext=data["ciphertext"].encode(), key_id=str(data["key_version"]), annotations={})


def test_a_rotation_made_in_vault_shows_in_status(plugin, transit):
    wrapped = plugin.configure(transit.backend()).start().encrypt()
    transit.rotate()
    plugin.wait_for(lambda status: status.key_id.startswith(f"vault:{transit.name}:v2:"))
    assert plugin.restart().decrypt(wrapped) == DEK


def test_key_commands_need_an_operators_token(plugin, vault):
    transit = TransitKey(vault, create=False)
    assert "no such key" in healthz(plugin, transit.backend())
    for command, version in (("init", 1), ("rotate", 2)):
        assert "--token-file" in plugin.run("key", command, code=1).stderr
        result = plugin.json("key", command, *transit.operator())
        assert result["key"]["version"] == version and result["daemon_key_id"] == result["key"]["id"]
    assert "no staging" in plugin.run("key", "rotate", "--stage", code=1).stderr


def test_encrypt_never_makes_a_key_even_with_a_root_token(plugin, transit, vault):
    root = {"method": "token", "token_file": vault.root_token_file}
    plugin.configure(transit.backend(auth=root), refresh_interval="1h").start()
    transit.delete()
    assert refusal(plugin.encrypt)[0] == "FAILED_PRECONDITION"
    assert vault.session.get(f"{vault.url}/v1/{transit.path}").status_code == 404


def test_an_id_survives_a_restore_elsewhere_but_not_a_key_made_again(plugin, vault):
    transit = TransitKey(vault, exportable=True, allow_plaintext_backup=True)
    wrapped = plugin.configure(transit.backend(), key_hierarchy=True).start().encrypt()
    backup = vault.read(f"{transit.mount}/backup/{transit.name}")["backup"]
    created = vault.read(transit.path)["keys"]["1"]
    transit.delete()
    wait_until(lambda: time.time() > created + 1)
    vault.write(transit.path)
    plugin.wait_for(lambda status: status.key_id not in ("", wrapped.key_id))
    assert refusal(plugin.decrypt, wrapped)[0] == "NOT_FOUND"
    transit.mount = TransitKey(vault, create=False).mount
    vault.write(f"{transit.mount}/restore/{transit.name}", backup=backup)
    transit.grant()
    assert plugin.configure(transit.backend()).restart().status().key_id == wrapped.key_id
    assert plugin.decrypt(wrapped) == DEK


def test_a_rollback_is_followed_and_a_number_that_is_used_again_gets_a_new_id(plugin, vault):
    transit = TransitKey(vault, exportable=True, allow_plaintext_backup=True)
    backup = vault.read(f"{transit.mount}/backup/{transit.name}")["backup"]
    transit.rotate()
    lost = plugin.configure(transit.backend(), key_hierarchy=True).start().encrypt()
    created = vault.read(transit.path)["keys"]["2"]
    vault.write(f"{transit.mount}/restore/{transit.name}", backup=backup, force=True)
    plugin.wait_for(lambda status: ":v1:" in status.key_id)
    assert plugin.logs("keys_lost")[0]["key_ids"] == [lost.key_id.removesuffix("+h")]
    wait_until(lambda: time.time() > created + 1)
    transit.rotate()
    assert plugin.wait_for(lambda status: ":v2:" in status.key_id).key_id != lost.key_id
    assert refusal(plugin.decrypt, lost)[0] == "NOT_FOUND"


def test_a_missing_mount_is_an_outage_and_not_a_missing_key(plugin, transit, vault):
    wrapped = plugin.configure(transit.backend()).start().encrypt()
    vault.request("DELETE", f"sys/mounts/{transit.mount}")
    wait_until(lambda: "no such mount" in plugin.wait_for_state("degraded")["cause"])
    assert plugin.decrypt(wrapped) == DEK


def test_versions_below_min_decryption_version_leave_the_cache_and_can_come_back(plugin, transit, vault):
    wrapped = plugin.configure(transit.backend()).start().encrypt()
    transit.rotate()
    vault.write(f"{transit.path}/config", min_decryption_version=2)
    wait_until(lambda: plugin.json("status")["cache"]["entries"] == 0)
    assert refusal(plugin.decrypt, wrapped)[0] == "NOT_FOUND"
    vault.write(f"{transit.path}/config", min_decryption_version=1)
    wait_until(lambda: len(plugin.json("status")["backends"][0]["keys"]) == 2)
    assert plugin.decrypt(wrapped) == DEK


def test_a_version_that_can_no_longer_derive_still_opens_with_one_call(plugin, transit, vault, relay):
    plugin.configure(transit.backend(address=relay.url), key_hierarchy=True, refresh_interval="1h").start()
    wrapped = [plugin.encrypt() for _ in range(5)]
    transit.rotate()
    vault.write(f"{transit.path}/config", min_encryption_version=2)
    plugin.restart()
    before = relay.count("/decrypt/")
    assert [plugin.decrypt(each) for each in wrapped] == [DEK] * 5
    assert relay.count("/decrypt/") == before + 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"derived": True, "convergent_encryption": True}, "convergent"),
        ({"type": "rsa-2048"}, "of type rsa-2048"),
        ({"type": "hmac", "key_size": 32}, "of type hmac"),
        ({"type": "chacha20-poly1305"}, "ok"),
    ],
)
def test_only_a_key_that_binds_associated_data_writes(plugin, vault, options, cause):
    assert cause in healthz(plugin, TransitKey(vault, **options).backend())


def test_the_hierarchy_names_the_right_that_it_lacks(plugin, transit):
    transit.grant(deny=["hmac"])
    assert f"may not update {transit.mount}/hmac/" in healthz(plugin, transit.backend(), key_hierarchy=True)


def test_it_opens_what_vault_kubernetes_kms_left_only_when_told_to(plugin, transit):
    old = plain_transit(transit)
    plugin.configure(transit.backend(), refresh_interval="1h").start()
    code, cause = refusal(plugin.decrypt, old)
    assert code == "NOT_FOUND" and "read_plain_transit = true" in cause
    plugin.reload(transit.backend(read_plain_transit=True))
    transit.rotate()
    assert plugin.decrypt(old) == DEK
    assert plugin.decrypt(plain_transit(transit)) == DEK
    assert refusal(plugin.decrypt, old, ciphertext=old.ciphertext[:-8] + b"AAAAAAAA")[0] == "INVALID_ARGUMENT"
    # Our own ciphertexts cannot be passed off as plain ones, to shed their key id.
    ours = b"vault:v2:" + base64.b64encode(plugin.encrypt().ciphertext[2:])
    assert refusal(plugin.decrypt, old, ciphertext=ours, key_id="2")[0] == "INVALID_ARGUMENT"
    plugin.reload(transit.backend())
    assert refusal(plugin.decrypt, old)[0] == "NOT_FOUND"


def test_tls_needs_the_right_ca_from_the_config_or_the_environment(plugin, transit, vault, folder):
    assert "untrusted certificate" in healthz(plugin, transit.backend(address=vault.tls_url))
    assert "wants https://" in healthz(plugin, transit.backend(address=vault.tls_url.replace("https", "http")))
    assert "cannot read" in healthz(plugin, transit.backend(address=vault.tls_url, ca_file=folder / "absent"))
    plugin.env = {"VAULT_ADDR": vault.tls_url, "VAULT_CACERT": str(vault.ca.file)}
    assert healthz(plugin, transit.backend(address=None)) == "ok"
    assert "untrusted" in healthz(plugin, transit.backend(address=None, ca_file=Authority(folder, "other").file))


def test_nothing_else_is_taken_from_the_environment(plugin, transit, vault, relay, front, folder):
    (folder / ".netrc").write_text("default login someone password secret\n")
    (folder / ".vault-token").write_text(vault.root_token)
    plugin.env = {"HOME": str(folder), "VAULT_TOKEN": vault.root_token, "VAULT_SKIP_VERIFY": "1"}
    plugin.env |= {"http_proxy": relay.url, "HTTP_PROXY": relay.url, "no_proxy": "", "VAULT_NAMESPACE": "team/a"}
    assert healthz(plugin, transit.backend(address=front.url)) == "ok"
    assert not relay.requests and not any("Authorization" in headers for headers in front.seen)
    assert {headers["X-Vault-Namespace"] for headers in front.seen} == {"team/a"}
    assert healthz(plugin, transit.backend(address=front.url, namespace="own")) == "ok"
    assert front.seen[-1]["X-Vault-Namespace"] == "own"
    assert "untrusted certificate" in healthz(plugin, transit.backend(address=vault.tls_url))
    transit.token_file.unlink()
    assert "cannot read token file" in healthz(plugin, transit.backend())


def test_a_vault_that_ignores_associated_data_is_refused(plugin, transit, front):
    front.intercept = lambda _, body: body and body.pop("associated_data", None) and None
    assert "1.13 or later" in healthz(plugin, transit.backend(address=front.url))


@pytest.mark.parametrize("status", [412, 429, 500])
def test_a_passing_error_is_tried_again(plugin, transit, front, status):
    plugin.configure(transit.backend(address=front.url), refresh_interval="1h", cache={"size": 0}).start()
    wrapped, faults = plugin.encrypt(), [(status, b'{"errors": ["not yet"]}')] * 2
    front.intercept = lambda *_: faults and faults.pop()
    assert plugin.decrypt(wrapped) == DEK and not faults


def test_a_balancers_404_does_not_pass_for_a_deleted_key(plugin, transit, front):
    wrapped = plugin.configure(transit.backend(address=front.url)).start().encrypt()
    front.intercept = lambda *_: (404, b"")
    assert "not Vault's" in plugin.wait_for_state("degraded")["cause"]
    assert plugin.decrypt(wrapped) == DEK


def test_a_standbys_redirect_is_followed_but_never_to_plain_http(plugin, transit, vault, front, relay):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*vault.ca.issue("standby"))
    front.get_request = lambda: (context.wrap_socket(front.socket.accept()[0], server_side=True), ("", 0))
    standby = transit.backend(address=front.url.replace("http", "https"), ca_file=vault.ca.file)
    front.intercept = lambda path, _: (307, (vault.tls_url + path).encode())
    assert healthz(plugin, standby) == "ok"
    front.intercept = lambda path, _: (307, (relay.url + path).encode())
    assert "redirects to plain HTTP" in healthz(plugin) and not relay.requests


def test_a_key_that_is_listed_but_not_yet_proven_is_unavailable_rather_than_absent(plugin, transit, front):
    release = threading.Event()
    front.intercept = lambda path, _: "/encrypt/" in path and release.wait(60) and None
    plugin.configure(transit.backend(address=front.url, timeout="1m")).start(healthy=False)
    wait_until(lambda: plugin.json("status", code=1)["backends"][0]["keys"])
    assert plugin.status().key_id == "" and refusal(plugin.encrypt)[0] == "UNAVAILABLE"
    release.set()
    plugin.wait_for(lambda status: status.healthz == "ok")
