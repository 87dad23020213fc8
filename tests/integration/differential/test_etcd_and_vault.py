"""etcdctl and the vault command are the judges of addresses, certificates and logins."""

import os
import random
import re
import socket
import subprocess

import pytest

from kmsplugin.daemon.backends.vault.backend import VaultBackend
from kmsplugin.daemon.config.schema import TokenAuth, VaultConfig
from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.checks.etcds import EtcdFlags, open_stores
from tests.harness.kubeadm import own_network
from tests.harness.pki import Authority
from tests.harness.plugin import save_secret
from tests.harness.processes import Process, run, tool, unshare
from tests.harness.vault import TransitKey
from tests.integration.differential.cases import SCALE, UTF_8


def works(*command, env):
    return (
        subprocess.run(list(map(str, command)), capture_output=True, env=os.environ | env, timeout=60).returncode == 0
    )


def problem_of(attempt):
    try:
        attempt()
    except KmsError as error:
        assert not re.search("TSI_|handshaker|Unparsable|UNAVAILABLE|FAILED_PRECONDITION", str(error)), error
        return str(error)
    return ""


def resaved(folder, path):
    """A PEM file in the forms in which people have it. Go takes some of them, and we must take them all."""
    text = path.read_text()
    forms = {name: save(text) for name, save in UTF_8.items()}
    forms |= {"commented": f"Bag Attributes\n  friendlyName: é\n{text}\n\n".encode(), "unended": text.rstrip().encode()}
    for name, data in forms.items():
        (folder / f"{name} {path.name}").write_bytes(data)
    return [folder / f"{name} {path.name}" for name in forms]


@pytest.mark.slow
def test_we_reach_etcd_wherever_etcdctl_does_and_else_say_why(etcd, folder):
    etcd.put("/registry/a/b", b"c")
    port, stranger = etcd.url.rpartition(":")[2], Authority(folder, "stranger")
    foreign, both, locked = stranger.issue("foreign"), folder / "both.pem", folder / "locked.key"
    both.write_text(etcd.key.read_text() + etcd.cert.read_text())
    run(tool("openssl"), "pkey", "-in", etcd.key, "-aes256", "-passout", "pass:secret", "-out", locked)
    run(tool("openssl"), "ec", "-in", etcd.key, "-out", folder / "traditional.key")
    forms = ("https://127.0.0.1:{}", "https://[127.0.0.1]:{}", "127.0.0.1:{}", "[127.0.0.1]:{}", "https://localhost:{}")
    endpoints = {form.format(port): "" for form in (*forms, "https://127.0.0.1:{}/", "localhost:{}")}
    endpoints |= {f"http://127.0.0.1:{port}": "it speaks TLS", f"unix://{folder}/absent": "No such file"}
    authorities = dict.fromkeys([etcd.ca.file, etcd.chain, *resaved(folder, etcd.ca.file)], "")
    authorities |= {stranger.file: "--cacert must be etcd's own CA", None: "not trusted|speaks TLS"}
    authorities |= {etcd.key: "holds no certificate", folder / "absent": "cannot read --cacert"}
    pairs = dict.fromkeys(zip(resaved(folder, etcd.cert), resaved(folder, etcd.key), strict=True), "")
    pairs |= dict.fromkeys([(etcd.cert, etcd.key), (both, both), (etcd.cert, folder / "traditional.key")], "")
    pairs |= {
        (None, None): "asks for a client certificate",
        (etcd.cert, foreign[1]): "is not the key of --cert",
        foreign: "rejects the certificate",
        (etcd.key, etcd.cert): "holds no certificate",
        (etcd.cert, locked): "has a passphrase",
    }
    dice, plain = random.Random(1), (etcd.url, etcd.ca.file, (etcd.cert, etcd.key))
    tables = (endpoints, authorities, pairs)
    cases = [(*plain[:at], each, *plain[at + 1 :]) for at, table in enumerate(tables) for each in table]
    cases += [tuple(dice.choice(list(table)) for table in tables) for _ in range(15 * SCALE)]
    for endpoint, ca, (cert, key) in cases:
        flags = [f"--{name}={value}" for name, value in (("cacert", ca), ("cert", cert), ("key", key)) if value]
        problem = problem_of(lambda: open_stores(EtcdFlags(endpoint, ca, cert, key), None))  # noqa: B023
        causes = list(filter(None, (endpoints[endpoint], authorities[ca], pairs[cert, key])))
        assert re.search("|".join(causes), problem) if causes else not problem, (endpoint, ca, cert, key, problem)
        if problem:
            get = (
                tool("etcdctl"),
                f"--endpoints={endpoint}",
                *flags,
                "--dial-timeout=1s",
                "--command-timeout=1s",
                "get",
                "a",
            )
            assert not works(*get, env={"ETCDCTL_API": "3"}), problem


@pytest.mark.slow
def test_etcds_password_login_is_taken_as_etcdctl_takes_it(daemon, etcd, folder):
    etcd.store("/registry/secrets/a/one", daemon.encrypt())
    daemon.run("verify", *etcd.flags, env={"ETCDCTL_USER": "root:not yet asked for"})
    etcd.ctl("user", "add", "root", "--new-user-password", "pass:wörd")
    etcd.ctl("user", "grant-role", "root", "root")
    etcd.ctl("auth", "enable")
    for env, cause in (
        ({"ETCDCTL_USER": "root:pass:wörd"}, ""),
        ({"ETCDCTL_USER": "root", "ETCDCTL_PASSWORD": "pass:wörd"}, ""),
        ({"ETCDCTL_USER": "root:wrong"}, "rejects the user name or the password"),
        ({}, "may not read all of the apiserver's keys; log in"),
    ):
        assert works(tool("etcdctl"), "get", "a", env=etcd.env | env) == (not cause)
        assert cause in daemon.run("verify", env=etcd.env | env, code=1 if cause else 0).stderr
    for save in UTF_8.values():
        (folder / "password").write_bytes(save("pass:wörd\n"))
        daemon.run("verify", *etcd.flags, "--etcd-user", "root", "--etcd-password-file", folder / "password")
    assert "wörd" not in daemon.run("verify", *etcd.flags, "--etcd-user", "root:wörd", code=2).stderr


@pytest.mark.slow
def test_we_reach_vault_wherever_its_command_does_and_else_point_at_the_cause(vault, folder):
    transit, dice = TransitKey(vault), random.Random(1)
    token, url = transit.token(), vault.tls_url
    addresses = dict.fromkeys([url, f"{url}/", f"{url}/v1", f"{url}/v1/", url.replace("127.0.0.1", "localhost")], "")
    addresses |= {url.replace("https", "HTTPS"): "", url.replace("https", "http"): "wants https://"}
    addresses |= {url.removeprefix("https://"): "`address` must look like", f"{url}/ui/vault": "check the address"}
    addresses |= {vault.url.replace("http", "https"): "check the scheme"}
    authorities = dict.fromkeys([vault.ca.file, *resaved(folder, vault.ca.file)], "")
    authorities |= {vault.root_ca.file: "check ca_file", vault.root_token_file: "holds no certificate"}
    tokens = {token: "", f" {token}\r\n": "", f'"{token}"': "no quotes", f"'{token}'": "no quotes"}
    tokens |= {f"VAULT_TOKEN={token}": "bare token", token[:-2]: "unknown to Vault"}
    tables = (addresses, authorities, tokens)
    plain = (url, vault.ca.file, token)
    cases = [(*plain[:at], each, *plain[at + 1 :]) for at, table in enumerate(tables) for each in table]
    cases += [tuple(dice.choice(list(table)) for table in tables) for _ in range(10 * SCALE)]
    for address, ca, text in cases:
        auth = TokenAuth(save_secret(folder / ".vault-token", text))
        config = VaultConfig(transit.name, auth, address=address, mount=transit.mount, ca_file=ca)
        problem = problem_of(lambda: VaultBackend(config).list_keys().require_active())  # noqa: B023
        causes = list(filter(None, (addresses[address], authorities[ca], tokens[text])))
        assert re.search("|".join(causes), problem) if causes else not problem, (address, ca, problem)
        if problem:
            env = {"VAULT_ADDR": address, "VAULT_CACERT": str(ca), "HOME": str(folder), "VAULT_MAX_RETRIES": "0"}
            assert not works(tool("vault"), "read", transit.path, env=env | {"NO_PROXY": "*"}), problem


def test_a_name_in_etc_hosts_reaches_etcd_while_the_dns_server_is_silent(daemon, folder):
    (folder / "hosts").write_text("127.0.0.1 etcd-1\n")
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    mounts = "".join(f"mount --bind {folder / name} /etc/{name}; " for name in ("hosts", "resolv.conf"))
    within = [*unshare("--mount"), "sh", "-ec", mounts + 'exec "$@"', "sh"]
    with own_network(), socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 53))
        plain = Process([tool("etcd"), "--data-dir", folder / "plain"], folder / "plain.log")
        try:
            plain.wait_until(lambda: "ready to serve" in plain.log.read_text(), "etcd served")
            said = daemon.run("verify", "--etcd", "http://etcd-1:2379", within=within, code=1).stderr
        finally:
            plain.kill()
    assert "holds nothing under /registry/" in said
