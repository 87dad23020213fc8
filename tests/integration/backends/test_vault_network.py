"""What lies between the daemon and a healthy Vault: balancers, firewalls, gateways and proxies."""

import contextlib
import itertools
import json
import os
import secrets
import socket
import subprocess
import time

import pytest

from tests.harness.gateways import haproxy, nginx, tinyproxy
from tests.harness.pki import Authority
from tests.harness.plugin import COMMAND, DEK, decrypt_request, healthz, save_secret
from tests.harness.processes import free_port, run, tool, unshare, wait_until
from tests.harness.vault import TransitKey
from tests.integration.backends.conftest import MOVED
from tests.integration.backends.test_vault_login import approle

pytestmark = pytest.mark.slow


def vault_command_works(transit, address, *flags):
    env = {"VAULT_ADDR": address, "VAULT_TOKEN": transit.token(), "VAULT_MAX_RETRIES": "0", "NO_PROXY": "*"}
    command = [tool("vault"), "read", *map(str, flags), transit.path]
    return subprocess.run(command, env=os.environ | env, capture_output=True).returncode == 0


def burst(plugin, count):
    """That many Decrypts at once, each with the apiserver's deadline."""
    requests = [decrypt_request(plugin.encrypt()) for _ in range(count)]
    return lambda: [call.result().plaintext for call in [plugin.stub.Decrypt.future(r, timeout=3) for r in requests]]


def test_behind_a_tcp_balancer_it_leaves_a_sealed_node(plugin, vault, own_vault, folder):
    # Two servers with one key and one token stand for two nodes of a cluster, with no election to wait for.
    first = TransitKey(own_vault, exportable=True, allow_plaintext_backup=True)
    vault.write(f"sys/mounts/{first.mount}", type="transit")
    vault.write(f"{first.mount}/restore", backup=own_vault.read(f"{first.mount}/backup/{first.name}")["backup"])
    token = save_secret(first.token_file, secrets.token_hex(16)).read_text().strip()
    for server in (vault, own_vault):
        server.write("auth/token/create-orphan", id=token)
    with haproxy(folder, own_vault.port, vault.port) as address:
        plugin.configure(first.backend(address=address), cache={"size": 0}, refresh_interval="1h").start()
        decrypts = burst(plugin, 16)
        assert decrypts() == [DEK] * 16
        own_vault.seal()
        wait_until(lambda: "is DOWN" in (folder / "haproxy.log").read_text())
        assert decrypts() == [DEK] * 16
    assert {line["state"] for line in plugin.logs("state")} == {"ok"}


def test_connections_that_a_firewall_has_forgotten_fail_no_call(plugin, transit, relay):
    plugin.configure(transit.backend(address=relay.url), cache={"size": 0}, refresh_interval="1h").start()
    decrypts, relay.round_trip = burst(plugin, 16), 0.1
    assert decrypts() == [DEK] * 16 and len(relay.connections) > 8
    relay.forget()
    assert decrypts() == [DEK] * 16
    relay.forget()
    assert plugin.encrypt(timeout=3).key_id


def test_no_connection_lies_idle_for_a_minute(plugin, transit, relay):
    plugin.configure(transit.backend(address=relay.url), cache={"size": 0}, refresh_interval=None).start()
    decrypts, relay.round_trip = burst(plugin, 16), 0.1
    decrypts()
    opened = relay.connections
    wait_until(lambda: opened and opened.isdisjoint(relay.connections), seconds=60)


def test_a_names_second_address_serves_while_its_first_drops_packets(plugin, transit, vault, folder):
    (folder / "hosts").write_text("127.0.0.1 vault.test\n127.0.0.2 vault.test\n")
    within = [*unshare("--mount"), "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', folder / "hosts"]
    assert run(*within, "getent", "ahostsv4", "vault.test").split()[::3][0] == "127.0.0.1"
    with nginx(folder, vault.url, host="127.0.0.2") as port, contextlib.ExitStack() as stack:
        # The kernel drops what comes to a listener whose queue is full.
        stack.enter_context(socket.create_server(("127.0.0.1", port), backlog=0))
        stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        with pytest.raises(TimeoutError):
            socket.create_connection(("127.0.0.1", port), 0.2)
        plugin.configure(transit.backend(address=f"http://vault.test:{port}"), cache={"size": 0})
        assert burst(plugin.start(command=[*within, COMMAND]), 16)() == [DEK] * 16


@pytest.mark.parametrize("login", [False, True])
def test_a_demoted_disaster_recovery_cluster_is_passed_over(plugin, transit, vault, front, folder, login):
    demoted = {"errors": ["path disabled in replication DR secondary mode"]}
    front.intercept = lambda *_: (400, json.dumps(demoted).encode())
    backend = transit.backend(**{"auth": approle(transit, folder)} if login else {})
    assert healthz(plugin, backend | {"address": [front.url, vault.url]}) == "ok" and front.seen
    assert f"at {front.url}: path disabled" in healthz(plugin, backend | {"address": front.url})
    # It was not taken for a wrong credential, so it is tried again at once.
    front.intercept = lambda *_: None
    wait_until(lambda: plugin.status().healthz == "ok", seconds=20)


@pytest.mark.parametrize(("text", "rejected"), [("invalid connection", False), ("invalid role or secret ID", True)])
def test_a_500_counts_as_a_wrong_credential_only_if_it_says_so(plugin, transit, front, folder, text, rejected):
    front.intercept = lambda *_: (500, json.dumps({"errors": [text]}).encode())
    cause = healthz(plugin, transit.backend(address=front.url, auth=approle(transit, folder), timeout="1s"))
    assert text in cause and ("rejected the login" in cause) == rejected
    front.intercept = lambda *_: None
    if rejected:
        time.sleep(1)
        assert len(front.seen) == 1
    else:
        wait_until(lambda: plugin.status().healthz == "ok", seconds=20)


def test_a_gateway_that_wants_a_certificate_another_name_and_a_header(plugin, transit, vault, folder):
    ca = Authority(folder, "gateways")
    (cert, key), header = ca.issue("node"), save_secret(folder / "header", "s3cret")
    rules = f"ssl_client_certificate {ca.file}; ssl_verify_client on; if ($http_x_gate != s3cret) {{ return 403; }}"
    auth = approle(transit, folder)
    auth["role_id_file"] = save_secret(folder / "role-id", auth.pop("role_id"))
    needs = [
        ({"tls_server_name": "gate.test"}, ["-tls-server-name=gate.test"]),
        ({"client_cert_file": cert, "client_key_file": key}, [f"-client-cert={cert}", f"-client-key={key}"]),
        ({"header_files": {"X-Gate": header}}, ["-header=X-Gate=s3cret"]),
    ]
    with nginx(folder, vault.url, rules, tls=ca.issue("gate", "gate.test")) as port:
        address = f"https://127.0.0.1:{port}"
        backend, flags = transit.backend(address=address, ca_file=ca.file, auth=auth), [f"-ca-cert={ca.file}"]
        for settings, more in needs:
            cause = healthz(plugin, backend)
            assert address in cause and next(iter(settings)) in cause
            assert not vault_command_works(transit, address, *flags)
            backend, flags = backend | settings, flags + more
        assert vault_command_works(transit, address, *flags) and healthz(plugin, backend) == "ok"
        plugin.run("key", "rotate", *transit.operator())

        save_secret(header, "the-wrong-value")
        assert "HTTP 403 from nginx" in healthz(plugin)
        save_secret(header, "s3cret")
        plugin.wait_for(lambda status: status.healthz == "ok")
    assert "s3cret" not in plugin.process.log.read_text()


def test_a_gateway_that_cannot_reach_vault_is_named(plugin, transit, folder):
    with nginx(folder, f"http://127.0.0.1:{free_port()}") as port:
        cause = healthz(plugin, transit.backend(address=f"http://127.0.0.1:{port}", timeout="1s"))
    assert f":{port}: HTTP 502 from nginx" in cause and "cannot reach Vault" in cause


@pytest.mark.parametrize("tls", [False, True])
def test_a_forward_proxy_carries_the_calls_and_is_named_without_its_password(plugin, transit, vault, folder, tls):
    backend = transit.backend(address=vault.tls_url if tls else vault.url, ca_file=vault.ca.file)
    with tinyproxy(folder, "node", "s3cret") as proxy:
        assert healthz(plugin, backend | {"proxy": f"http://node:s3cret@{proxy}"}, cache={"size": 0}) == "ok"
        assert burst(plugin, 8)() == [DEK] * 8
        assert backend["address"].partition("//")[2] in (folder / "tinyproxy.log").read_text()
        cause = healthz(plugin, backend | {"proxy": f"http://{proxy}"})
        assert f"through the proxy {proxy}" in cause and "407" in cause
    cause = healthz(plugin, backend | {"proxy": f"http://node:s3cret@{proxy}"})
    assert f"through the proxy {proxy}: Connection refused" in cause
    assert "s3cret" not in plugin.process.log.read_text() + plugin.run("doctor", code=1).stdout


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"client_cert_file": "node.crt"}, "give both client_cert_file and client_key_file"),
        ({"header_files": {"X-Vault-Token": "token"}}, "kmsplugin sets X-Vault-Token itself"),
        ({"header_files": {'"X: y"': "token"}}, "is not a header's name"),
        ({"proxy": "proxy.example.com:3128"}, "must be an http://"),
        ({"auth": {"method": "approle", "secret_id_file": "id"}}, "either role_id or role_id_file"),
    ],
)
def test_a_wrong_setting_is_named(plugin, transit, settings, cause):
    assert cause in plugin.configure(transit.backend(**settings)).run("serve", code=2).stderr


def test_a_redirect_whose_location_is_relative_is_followed(plugin, transit, front):
    front.intercept = lambda path, _: not path.startswith(MOVED) and (307, f"{MOVED}{path}".encode())
    assert vault_command_works(transit, front.url) and healthz(plugin, transit.backend(address=front.url)) == "ok"


def test_a_gateway_that_fails_every_second_request_fails_no_call(plugin, transit, front, folder):
    numbers = itertools.count()
    front.intercept = lambda *_: next(numbers) % 2 == 0 and (503, b"<html>no healthy upstream</html>")
    backend = transit.backend(address=front.url, auth=approle(transit, folder))
    plugin.configure(backend, cache={"size": 0}, refresh_interval="1h").start()
    assert [plugin.decrypt(plugin.encrypt(timeout=3), timeout=3) for _ in range(5)] == [DEK] * 5
    assert {line["state"] for line in plugin.logs("state")} == {"ok"}
    assert plugin.json("key", "rotate", *transit.operator())["key"]["version"] == 2


@pytest.mark.parametrize(
    "answer", [(403, ["permission denied"]), (403, ["invalid token"]), (412, ["index not present"])]
)
def test_a_standby_that_does_not_know_a_new_token_yet_costs_no_second_login(plugin, transit, front, folder, answer):
    logins, refusals = [], [(answer[0], json.dumps({"errors": answer[1]}).encode())] * 4
    front.intercept = lambda path, _: logins.append(path) if path.endswith("/login") else refusals and refusals.pop()
    plugin.configure(transit.backend(address=front.url, auth=approle(transit, folder))).run("key", "list")
    assert len(logins) == 1 and not refusals


def test_the_login_and_the_key_may_be_in_different_namespaces(plugin, transit, front, folder):
    namespaces = {}
    front.intercept = lambda path, _: namespaces.update({path: front.request.headers["X-Vault-Namespace"]})
    auth = approle(transit, folder) | {"namespace": "admin"}
    assert plugin.configure(transit.backend(address=front.url, namespace="admin/team", auth=auth)).start().stop() == 0
    assert {(path.startswith("/v1/auth/"), each) for path, each in namespaces.items()} == {
        (True, "admin"),
        (False, "admin/team"),
    }
    assert "/v1/auth/token/revoke-self" in namespaces
