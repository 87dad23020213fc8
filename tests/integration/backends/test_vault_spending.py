"""Nothing of ours spends a secret id's uses, locks a role, or revokes a token that is not its own."""

import threading

import pytest

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.rpc import kms_pb2
from kmsplugin.tool.client import DaemonClient
from kmsplugin.tool.keys.opening import opened_admin
from tests.harness.cluster import follow
from tests.harness.plugin import DEK, decrypt_request, save_secret
from tests.harness.processes import free_port, wait_until
from tests.harness.raft import vault_proxy
from tests.integration.backends.test_vault_login import approle, live_tokens


def role_of(auth):
    return f"auth/{auth['mount']}/role/node"


def uses_left(vault, auth):
    found = vault.write(f"{role_of(auth)}/secret-id/lookup", secret_id=auth["secret_id_file"].read_text().strip())
    return found["data"]["secret_id_num_uses"]


def new_secret_id(vault, auth):
    save_secret(auth["secret_id_file"], vault.write(f"{role_of(auth)}/secret-id")["data"]["secret_id"])


def log_in(vault, auth, secret_id=None):
    body = {"role_id": auth["role_id"], "secret_id": secret_id or auth["secret_id_file"].read_text().strip()}
    return vault.session.post(f"{vault.url}/v1/auth/{auth['mount']}/login", json=body)


def check(plugin, etcd, *flags):
    """With no apiserver it cannot pass, and still makes the trial of a restart."""
    return plugin.run("check", *etcd.flags, *flags, code=1, off_node=True).stdout


def test_no_command_spends_a_use_and_the_last_ones_are_announced(plugin, transit, vault, etcd, folder):
    auth = approle(transit, folder, secret_id_num_uses=3)
    plugin.configure(
        transit.backend(auth=auth), restart_check_interval="200ms", metrics_address=f"127.0.0.1:{free_port()}"
    )
    etcd.store("/registry/secrets/a/one", plugin.start().encrypt())
    etcd.ctl("snapshot", "save", folder / "backup.db")
    for command in (
        ("key", "list"),
        ("verify", *etcd.flags),
        ("status",),
        ("snapshot", "verify", folder / "backup.db"),
        ("package", "may-restart"),
    ):
        plugin.run(*command)
    assert "--token-file" in plugin.run("key", "rotate", code=1).stderr
    doctor = plugin.run("doctor").stdout
    assert "only 2 of its uses left" in doctor and "only 2 of its uses left" in check(plugin, etcd)
    assert plugin.metrics()["kmsplugin_credential_running_out", f"vault:{transit.name}"] == 1
    assert uses_left(vault, auth) == 2

    assert log_in(vault, auth).ok and log_in(vault, auth).ok
    doctor = plugin.run("doctor", code=1).stdout
    assert "is used up" in doctor and "is used up" in check(plugin, etcd)
    vault.write(role_of(auth), secret_id_num_uses=0)
    follow(doctor, "secret-id", env=vault.env, fill={"ROLE": "node"})
    assert "secret id" not in plugin.run("doctor").stdout
    wait_until(lambda: not plugin.metrics()["kmsplugin_credential_running_out", f"vault:{transit.name}"])


@pytest.mark.slow
def test_a_secret_id_that_is_near_its_expiry_is_announced_before_it_ends(plugin, transit, folder):
    plugin.configure(transit.backend(auth=approle(transit, folder, secret_id_ttl="12s"))).start()
    wait_until(
        lambda: any(
            "secret id expires at" in line for line in DaemonClient(SocketAddress(str(plugin.socket))).report().warnings
        ),
        pause=0.2,
    )
    wait_until(lambda: "has expired" in plugin.run("doctor", code=None).stdout)


@pytest.mark.slow
def test_under_the_earlier_policy_only_a_persons_proof_logs_in(plugin, transit, vault, etcd, folder):
    transit.grant(lookup=False)
    auth = approle(transit, folder, secret_id_num_uses=9)
    plugin.configure(transit.backend(auth=auth), restart_check_interval="200ms")
    etcd.store("/registry/secrets/a/one", plugin.start().encrypt())
    assert "may not look up its secret id" in plugin.run("doctor").stdout
    assert "after a restart" not in check(plugin, etcd, "--metrics-file", folder / "timer.prom")
    assert uses_left(vault, auth) == 8
    plugin.run("verify", *etcd.flags)
    assert uses_left(vault, auth) == 7

    new_secret_id(vault, auth)
    assert "run `kmsplugin check`" in check(plugin, etcd, "--metrics-file", folder / "timer.prom")
    assert "after a restart" not in check(plugin, etcd) + check(plugin, etcd, "--metrics-file", folder / "timer.prom")
    assert uses_left(vault, auth) == 8


def test_three_nodes_with_an_expired_secret_id_do_not_lock_the_role(new_plugin, transit, vault, relay, folder):
    auth = approle(transit, folder)
    vault.write(f"{role_of(auth)}/secret-id/destroy", secret_id=auth["secret_id_file"].read_text().strip())
    backend = transit.backend(address=relay.url, auth=auth)
    nodes = [new_plugin().configure(backend, refresh_interval=None).start(healthy=False) for _ in range(3)]
    for _ in range(4):
        doctor = nodes[0].run("doctor", code=1).stdout
    nodes[1].run("key", "list", code=1)
    assert relay.count("/login") == 3 and "has expired, is used up or was destroyed" in doctor
    follow(doctor, "secret-id", env=vault.env, fill={"ROLE": "node"})
    wait_until(lambda: all(node.status().healthz == "ok" for node in nodes), seconds=15)


def test_a_trial_that_a_lockout_refused_is_neither_repeated_nor_held_against_the_secret_id(
    plugin, transit, vault, relay, etcd, folder
):
    transit.grant(lookup=False)
    auth = approle(transit, folder)
    plugin.configure(transit.backend(address=relay.url, auth=auth), restart_check_interval="200ms")
    etcd.store("/registry/secrets/a/one", plugin.start().encrypt())
    wait_until(lambda: log_in(vault, auth, "wrong").status_code == 403)
    assert "is locked after failed logins" in plugin.run("verify", *etcd.flags, code=1).stdout
    wait_until(lambda: not plugin.json("status")["restart_problem"])
    assert relay.count("/login") == 2
    vault.write(f"sys/locked-users/{vault.read('sys/auth')[auth['mount'] + '/']['accessor']}/unlock/{auth['role_id']}")
    plugin.run("verify", *etcd.flags)


def test_no_call_waits_for_a_slow_renewal(plugin, transit, front, folder):
    asked, release = threading.Event(), threading.Event()
    front.intercept = lambda path, _: "/renew-self" in path and (asked.set() or release.wait(30)) and None
    auth = approle(transit, folder, token_ttl="10s")
    plugin.configure(transit.backend(address=front.url, auth=auth), cache={"size": 0}).start()
    assert asked.wait(30)
    try:
        assert plugin.decrypt(plugin.encrypt(timeout=2), timeout=2) == DEK
    finally:
        release.set()


@pytest.mark.parametrize("uses", [1, 7])
@pytest.mark.slow
def test_no_call_fails_when_tokens_have_few_uses(plugin, transit, folder, uses):
    auth = approle(transit, folder, token_num_uses=uses)
    plugin.configure(transit.backend(auth=auth, timeout="20s"), cache={"size": 0}, refresh_interval="1h").start()
    encrypt = kms_pb2.EncryptRequest(plaintext=DEK)
    wrapped = [call.result() for call in [plugin.stub.Encrypt.future(encrypt, timeout=30) for _ in range(200)]]
    calls = [plugin.stub.Decrypt.future(decrypt_request(each), timeout=30) for each in wrapped]
    assert [call.result().plaintext for call in calls] == [DEK] * 200


def test_a_denial_by_policy_spends_no_use_of_a_limited_secret_id(plugin, transit, vault, relay, folder):
    auth = approle(transit, folder, secret_id_num_uses=9)
    plugin.configure(transit.backend(address=relay.url, auth=auth)).start()
    transit.grant(deny=["decrypt"])
    wait_until(lambda: relay.count("/lookup-self") >= 2)
    assert uses_left(vault, auth) == 8


def test_the_token_of_a_proxy_that_forces_its_own_is_not_revoked(plugin, transit, vault, folder):
    (folder / "proxy").mkdir()
    proxys = approle(transit, folder / "proxy")
    with vault_proxy(folder, vault, proxys, force=True) as address:
        wait_until(lambda: live_tokens(vault, proxys))
        plugin.configure(transit.backend(address=address, auth=approle(transit, folder))).start()
        lease = vault.request("LIST", f"sys/leases/lookup/auth/{proxys['mount']}/login")["data"]["keys"]
        assert plugin.stop() == 0
        assert vault.request("LIST", f"sys/leases/lookup/auth/{proxys['mount']}/login")["data"]["keys"] == lease


def test_a_token_that_a_cache_has_handed_out_is_not_revoked(plugin, transit, vault, front, folder):
    auth = approle(transit, folder)
    earlier = log_in(vault, auth).content
    front.intercept = lambda path, _: path.endswith("/login") and (200, earlier, {"X-Cache": "HIT"})
    assert plugin.configure(transit.backend(address=front.url, auth=auth)).start().stop() == 0
    assert live_tokens(vault, auth) == 1


@pytest.mark.parametrize(
    ("rule", "token", "cause"),
    [
        ('required_parameters = ["x"]', {}, "required_parameters"),
        ('min_wrapping_ttl = "1s"', {}, "min_wrapping_ttl"),
        ("", {"num_uses": 6}, "too few uses"),
    ],
)
def test_the_proof_of_a_rotation_fails_wherever_vault_would_deny_the_real_one(
    plugin, transit, vault, rule, token, cause
):
    def admin(token_file):
        return opened_admin(ConfigSource(plugin.configure(transit.backend()).config).load(), token_file)

    with admin(transit.operator()[1]) as allowed:
        allowed.prove_rotation(0)
    policy = f'path "{transit.path}/rotate" {{\ncapabilities = ["update"]\n{rule}\n}}'
    vault.write(f"sys/policies/acl/{transit.policy}-more", policy=policy)
    policies = [f"{transit.policy}-operator", f"{transit.policy}-more"]
    with admin(save_secret(plugin.folder / "token", transit.token(policies=policies, **token))) as denied:
        with pytest.raises(KmsError, match=cause):
            denied.prove_rotation(0)
        with pytest.raises(KmsError, match="denied"):
            denied.rotate(stage=False)
