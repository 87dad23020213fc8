"""Each reason for which Vault refuses a login or a token is named by `doctor`, and the fix beside it works."""

import json
import shutil

import pytest

from tests.harness.cluster import follow
from tests.harness.gateways import nginx
from tests.harness.pki import Authority
from tests.harness.plugin import healthz, save_secret
from tests.harness.processes import wait_until
from tests.integration.backends.test_vault_login import approle, cert, jwt, userpass
from tests.integration.backends.test_vault_spending import log_in, role_of
from tests.integration.cluster.test_apiserver import config_for

pytestmark = pytest.mark.slow
ELSEWHERE = "192.0.2.0/24"


def first_failure(plugin, backend):
    assert healthz(plugin, backend) != "ok"
    first = plugin.json("doctor", code=1)["findings"][0]
    return first["message"], first["mend"]


def recovers(plugin):
    plugin.wait_for(lambda status: status.healthz == "ok")


@pytest.fixture
def run_fix(vault):
    return lambda fix, containing, **fill: follow(fix, containing, env=vault.env, fill={"ROLE": "node", **fill})


def test_a_role_that_is_bound_to_other_addresses(plugin, transit, folder, run_fix):
    cause, fix = first_failure(plugin, transit.backend(auth=approle(transit, folder, secret_id_bound_cidrs=ELSEWHERE)))
    assert "CIDR restrictions on the role" in cause
    run_fix(fix, "secret_id_bound_cidrs", CIDRS="127.0.0.0/8")
    recovers(plugin)


def test_a_secret_id_that_is_bound_to_other_addresses(plugin, transit, vault, folder, run_fix):
    auth = approle(transit, folder)
    save_secret(
        auth["secret_id_file"], vault.write(f"{role_of(auth)}/secret-id", cidr_list=ELSEWHERE)["data"]["secret_id"]
    )
    cause, fix = first_failure(plugin, transit.backend(auth=auth))
    assert "CIDR restrictions on the secret ID" in cause
    run_fix(fix, "secret-id")
    recovers(plugin)


def test_a_role_that_is_locked(plugin, transit, vault, folder, run_fix):
    auth = approle(transit, folder)
    wait_until(lambda: log_in(vault, auth, "wrong").status_code == 403)
    cause, fix = first_failure(plugin, transit.backend(auth=auth))
    assert "locked after failed logins" in cause and auth["role_id"] in run_fix(fix, "vault read")
    run_fix(fix, "unlock", ACCESSOR=vault.read("sys/auth")[f"{auth['mount']}/"]["accessor"], ALIAS=auth["role_id"])
    recovers(plugin)


def test_a_user_who_is_bound_to_other_addresses_and_a_mount_that_does_not_exist(plugin, transit, vault, folder):
    auth = userpass(transit, folder, token_bound_cidrs=ELSEWHERE)
    cause, fix = first_failure(plugin, transit.backend(auth=auth | {"mount": "absent"}))
    assert "no such mount" in cause and "`mount`" in fix
    cause, fix = first_failure(plugin, transit.backend(auth=auth))
    assert "bound to other addresses" in cause and "token_bound_cidrs" in fix
    vault.write(f"auth/{auth['mount']}/users/node", token_bound_cidrs="127.0.0.0/8")
    recovers(plugin)


def test_a_token_that_is_bound_to_other_addresses_or_has_a_disabled_entity(plugin, transit, vault, folder):
    auth = approle(transit, folder, token_bound_cidrs=ELSEWHERE)
    cause, fix = first_failure(plugin, transit.backend(auth=auth))
    assert "bound to other addresses" in cause and "token_bound_cidrs" in fix
    vault.write(role_of(auth), token_bound_cidrs="127.0.0.0/8")
    recovers(plugin)

    entity = f"identity/entity/id/{log_in(vault, auth).json()['auth']['entity_id']}"
    vault.write(entity, disabled=True)
    first = plugin.json("doctor", code=1)["findings"][0]
    assert "entity" in first["message"] and "entity" in first["mend"]
    vault.write(entity, disabled=False)
    plugin.wait_for_state("ok")


def test_a_token_file_whose_token_is_used_up(plugin, transit, run_fix):
    save_secret(transit.token_file, transit.token(num_uses=1))
    cause, fix = first_failure(plugin, transit.backend())
    assert "used up" in cause
    run_fix(fix, "token create", **{"-policy=kmsplugin": f"-policy={transit.policy}"})
    recovers(plugin)


def test_a_jwt_whose_claims_the_role_does_not_take(plugin, transit, vault, folder, run_fix):
    auth = jwt(transit, folder)
    vault.write(role_of(auth), role_type="jwt", bound_subject="another")
    cause, fix = first_failure(plugin, transit.backend(auth=auth))
    assert "subject" in cause and "another" in run_fix(fix, "vault read")
    vault.write(role_of(auth), role_type="jwt", bound_subject="node")
    recovers(plugin)


def test_a_login_certificate_that_has_expired_or_is_from_another_ca(plugin, transit, vault, folder, run_fix):
    auth, issuer = cert(transit, folder), Authority(folder, "renewing")
    vault.write(f"auth/{auth['mount']}/certs/node", certificate=issuer.file.read_text())
    backend = transit.backend(address=vault.tls_url, ca_file=vault.ca.file, auth=auth)
    assert "BEGIN CERTIFICATE" in run_fix(first_failure(plugin, backend)[1], "vault read")
    issuer.issue("node", expired=True)
    cause, fix = first_failure(plugin, backend)
    assert "has expired" in cause
    renewed, key = issuer.issue("renewed")
    shutil.copy(key, auth["key_file"])
    run_fix(fix, "cp ", NEW_CERTIFICATE=renewed)
    recovers(plugin)


def test_a_gateways_client_certificate_that_has_expired_and_its_own(plugin, transit, vault, folder, run_fix):
    ca = Authority(folder, "gateways")
    certificate, key = ca.issue("node", expired=True)
    rules = f"ssl_client_certificate {ca.file}; ssl_verify_client on;"
    backend = transit.backend(ca_file=ca.file, client_cert_file=certificate, client_key_file=key)
    with nginx(folder, vault.url, rules, tls=ca.issue("gate", expired=True)) as port:
        cause, fix = first_failure(plugin, backend | {"address": f"https://127.0.0.1:{port}"})
        assert "is out of date" in cause and "the server's own certificate" in fix
    with nginx(folder, vault.url, rules, tls=ca.issue("gate")) as port:
        cause, fix = first_failure(plugin, backend | {"address": f"https://127.0.0.1:{port}"})
        assert f"{certificate} has expired" in cause
        renewed, new_key = ca.issue("renewed")
        shutil.copy(new_key, key)
        run_fix(fix, "cp ", NEW_CERTIFICATE=renewed)
        recovers(plugin)


def test_a_response_wrapped_secret_id_is_refused_unopened_with_the_way_that_works(
    plugin, transit, vault, folder, run_fix
):
    auth = approle(transit, folder)
    wrapped = vault.session.post(f"{vault.url}/v1/{role_of(auth)}/secret-id", headers={"X-Vault-Wrap-TTL": "5m"})
    save_secret(auth["secret_id_file"], wrapped.json()["wrap_info"]["token"])
    cause, fix = first_failure(plugin, transit.backend(auth=auth))
    assert "response-wrapped" in cause and "Vault Agent" in fix
    run_fix(fix, "vault unwrap")
    recovers(plugin)
    assert healthz(plugin) == "ok"


def test_a_role_with_no_secret_id_logs_in_and_one_that_needs_it_says_so(plugin, transit, vault, folder):
    auth = approle(transit, folder)
    del auth["secret_id_file"]
    assert "set secret_id_file" in first_failure(plugin, transit.backend(auth=auth))[1]
    vault.write(role_of(auth), bind_secret_id=False, secret_id_bound_cidrs="127.0.0.0/8")
    assert healthz(plugin) == "ok"
    plugin.run("package", "may-restart")


def test_an_expired_certificate_for_etcd_or_in_a_kubeconfig_gets_its_own_fix(daemon, etcd, new_apiserver):
    certificate, key = etcd.ca.issue("admin", expired=True)
    first = daemon.json("doctor", *etcd.flags[:4], "--cert", certificate, "--key", key, code=1)["findings"][0]
    assert "has expired" in first["message"] and "certs renew apiserver-etcd-client" in first["mend"]

    api = new_apiserver(config_for(daemon), f"--client-ca-file={etcd.chain}")
    document = json.loads((path := api.kubeconfig()[1]).read_text())
    document["users"][0]["user"] = {"client-certificate": str(certificate), "client-key": str(key)}
    path.write_text(json.dumps(document))
    for said in (
        daemon.run("check", "--kubeconfig", path, code=1).stdout,
        daemon.run("doctor", "--kubeconfig", path).stdout,
    ):
        assert "has expired" in said and "certs renew admin.conf" in said and "rbac" not in said
