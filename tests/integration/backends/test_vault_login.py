"""Logging in to a real Vault, and staying logged in."""

import base64
import json
import time

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.harness.pki import Authority
from tests.harness.plugin import DEK, save_secret
from tests.harness.processes import wait_until


def approle(transit, folder, **token):
    vault, mount = transit.vault, transit.vault.enable_auth("approle")
    vault.write(f"auth/{mount}/role/node", token_policies=[transit.policy], token_no_default_policy=True, **token)
    secret = vault.write(f"auth/{mount}/role/node/secret-id")["data"]["secret_id"]
    role_id = vault.read(f"auth/{mount}/role/node/role-id")["role_id"]
    return {
        "method": "approle",
        "mount": mount,
        "role_id": role_id,
        "secret_id_file": save_secret(folder / "id", secret),
    }


def userpass(transit, folder, **token):
    mount, password = transit.vault.enable_auth("userpass"), "pass wörd"
    transit.vault.write(f"auth/{mount}/users/node", password=password, token_policies=[transit.policy], **token)
    return {
        "method": "userpass",
        "mount": mount,
        "username": "node",
        "password_file": save_secret(folder / "pw", password),
    }


def cert(transit, folder, **token):
    mount, issuer = transit.vault.enable_auth("cert"), Authority(folder, "clients")
    role = {"certificate": issuer.file.read_text(), "token_policies": [transit.policy], **token}
    transit.vault.write(f"auth/{mount}/certs/node", **role)
    cert_file, key_file = issuer.issue("node")
    return {"method": "cert", "mount": mount, "role": "node", "cert_file": cert_file, "key_file": key_file}


def jwt(transit, folder, **token):
    mount, key = transit.vault.enable_auth("jwt"), rsa.generate_private_key(65537, 2048)
    public = key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    transit.vault.write(f"auth/{mount}/config", jwt_validation_pubkeys=[public.decode()])
    role = {"role_type": "jwt", "user_claim": "sub", "bound_subject": "node", "token_policies": [transit.policy]}
    transit.vault.write(f"auth/{mount}/role/node", **role, **token)
    parts = [json.dumps(part).encode() for part in ({"alg": "RS256"}, {"sub": "node", "iat": int(time.time())})]
    signed = b".".join(base64.urlsafe_b64encode(part).rstrip(b"=") for part in parts)
    signature = base64.urlsafe_b64encode(key.sign(signed, padding.PKCS1v15(), hashes.SHA256())).rstrip(b"=")
    path = save_secret(folder / "jwt", (signed + b"." + signature).decode())
    return {"method": "jwt", "mount": mount, "role": "node", "jwt_file": path}


def call_for(plugin, seconds):
    """Calls the backend all through the lives of several tokens. Any failure raises."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        assert plugin.decrypt(plugin.encrypt()) == DEK
        time.sleep(0.1)


@pytest.mark.parametrize("method", [approle, userpass, cert, jwt])
def test_no_call_fails_while_tokens_run_out(plugin, transit, vault, folder, method):
    auth = method(transit, folder, token_ttl="2s", token_max_ttl="4s")
    plugin.configure(transit.backend(address=vault.tls_url, ca_file=vault.ca.file, auth=auth), cache={"size": 0})
    call_for(plugin.start(), 6)
    assert [line["state"] for line in plugin.logs("state")][-1:] == ["ok"]
    assert not [line for line in plugin.logs("state") if line["state"] == "degraded"]


@pytest.mark.parametrize("token", [{"token_max_ttl": "10s"}, {"token_type": "batch"}])
def test_it_renews_and_logs_in_ahead_of_time_with_no_call_and_no_refresh_due(plugin, transit, relay, folder, token):
    auth = approle(transit, folder, token_ttl="4s", **token)
    plugin.configure(transit.backend(address=relay.url, auth=auth), refresh_interval="1h").start()
    wait_until(lambda: relay.count("/login") >= 2)
    if "token_max_ttl" in token:  # A batch token cannot be revoked.
        wait_until(lambda: relay.count("/revoke-self"))
    assert (relay.count("/renew-self") > 0) == ("token_max_ttl" in token)
    # Each refresh reads the key and unwraps once, so a read that met a dead token would show as an extra one. The
    # start unwraps once more, to see that Vault checks associated data.
    wait_until(lambda: relay.count("/keys/") == relay.count("/decrypt/") - 1)


def test_a_token_file_is_renewed(plugin, transit):
    plugin.configure(transit.backend(), refresh_interval="1h").start()
    save_secret(transit.token_file, transit.token(ttl="5s"))
    plugin.hang_up()
    time.sleep(7)  # Past the token's TTL.
    assert plugin.encrypt().key_id


def test_a_revoked_token_costs_one_login_and_no_call(plugin, transit, vault, relay, folder):
    auth = approle(transit, folder)
    plugin.configure(transit.backend(address=relay.url, auth=auth), refresh_interval="1h").start()
    vault.write(f"sys/leases/revoke-prefix/auth/{auth['mount']}/login", sync=True)
    assert plugin.encrypt().key_id and relay.count("/login") == 2


def test_a_denial_by_policy_does_not_make_a_token_for_each_call(plugin, transit, relay, folder):
    plugin.configure(transit.backend(address=relay.url, auth=approle(transit, folder))).start()
    transit.grant(deny=["decrypt"])
    before, started = relay.count("/decrypt/"), time.monotonic()
    wait_until(lambda: relay.count("/decrypt/") > before + 15)
    assert 2 <= relay.count("/login") <= 2 + (time.monotonic() - started) / 1.5 + 1


def test_a_token_file_that_is_swapped_as_a_mounted_volume_is_read_again(plugin, transit, vault, folder):
    def publish(generation):
        (folder / generation).mkdir()
        token = transit.token()
        (folder / generation / "token").write_bytes(b"\xef\xbb\xbf" + token.encode() + b"\r\n")
        (folder / "..next").symlink_to(generation)
        (folder / "..next").replace(folder / "..data")
        return token

    first = publish("..1")
    (folder / "token").symlink_to("..data/token")
    plugin.configure(transit.backend(auth={"method": "token", "token_file": folder / "token"})).start()
    second = publish("..2")
    vault.write("auth/token/revoke", token=first)
    assert plugin.encrypt().key_id
    vault.write("auth/token/revoke", token=second)
    assert "expired, revoked" in plugin.wait_for_state("degraded")["cause"]
    publish("..3")
    plugin.wait_for_state("ok")
    assert first not in plugin.process.log.read_text() and second not in plugin.process.log.read_text()


@pytest.mark.parametrize(("method", "setting"), [(approle, "secret_id_file"), (userpass, "password_file")])
def test_a_rejected_credential_is_not_hammered_and_a_new_one_is_tried_at_once(
    plugin, transit, relay, folder, method, setting
):
    auth = method(transit, folder)
    right = auth[setting].read_text().strip()
    save_secret(auth[setting], "the-wrong-secret")
    plugin.configure(transit.backend(address=relay.url, auth=auth)).start(healthy=False)
    plugin.wait_for(lambda status: "denied: Vault rejected the login" in status.healthz)
    for _ in range(3):
        plugin.hang_up()
    assert relay.count("/login") == 1 and "the-wrong-secret" not in plugin.process.log.read_text()
    save_secret(auth[setting], right)
    plugin.wait_for(lambda status: status.healthz == "ok")


def test_a_new_client_certificate_is_taken_up(plugin, transit, vault, folder):
    auth = cert(transit, folder)
    right = {path: path.read_bytes() for path in (auth["cert_file"], auth["key_file"])}
    Authority(folder, "strangers").issue("node")
    plugin.configure(transit.backend(address=vault.tls_url, ca_file=vault.ca.file, auth=auth)).start(healthy=False)
    plugin.wait_for(lambda status: "denied" in status.healthz)
    for path, content in right.items():
        path.write_bytes(content)
    plugin.wait_for(lambda status: status.healthz == "ok")


def live_tokens(vault, auth):
    folder = f"{vault.url}/v1/sys/leases/lookup/auth/{auth['mount']}/login"
    return len(vault.session.request("LIST", folder).json().get("data", {}).get("keys", ()))


def test_no_command_reload_or_stop_leaves_a_token_behind(plugin, transit, vault, etcd, folder):
    auth = approle(transit, folder)
    (folder / "operator").mkdir()
    transit.operator()
    operator = approle(transit, folder / "operator")
    vault.write(f"auth/{operator['mount']}/role/node", token_policies=[f"{transit.policy}-operator"])
    plugin.configure(transit.backend(auth=auth, operator_auth=operator)).start()
    etcd.store("/registry/secrets/default/one", plugin.encrypt())
    etcd.ctl("snapshot", "save", folder / "snapshot.db")
    for command in (("key", "list"), ("doctor",), ("verify", *etcd.flags), ("key", "rotate")):
        plugin.run(*command)
    plugin.run("snapshot", "verify", folder / "snapshot.db")
    plugin.run("key", "retire", "1", *etcd.flags, code=1)
    plugin.reload(transit.backend(auth=auth, timeout="4s"))
    wait_until(lambda: live_tokens(vault, auth) == 1)
    assert plugin.stop() == 0
    assert live_tokens(vault, auth) == live_tokens(vault, operator) == 0


def test_a_token_that_was_given_is_never_revoked(plugin, transit, relay):
    plugin.configure(transit.backend(address=relay.url)).start()
    plugin.run("key", "rotate", *transit.operator())
    plugin.reload(transit.backend(address=relay.url, timeout="4s"))
    assert plugin.stop() == 0 and not relay.count("/revoke")
    assert plugin.start().encrypt().key_id
