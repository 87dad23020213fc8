"""A table of ways to break a cluster. For each, `doctor` names the cause first, and the fix that it prints works.

Every row of docs/troubleshooting.md is among them. CI runs one, and `make test-rollout` runs the rest.
"""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import yaml

from tests.harness.hsm import PIN, SoftHsm
from tests.harness.pki import Authority
from tests.harness.plugin import COMMAND, cli, save_secret
from tests.harness.processes import ROOT, tool, wait_until
from tests.harness.relay import Relay
from tests.harness.vault import TransitKey, Vault
from tests.integration.backends.test_vault_login import approle
from tests.integration.rollout.conftest import old_file


class Scene:
    """One kubeadm node with one encrypted Secret, and what an operator has at hand."""

    def __init__(self, cluster, folder, backend):
        self.cluster, self.folder, self.fill, self.env, self.stop = cluster, folder, {}, {}, []
        public = cli("recovery-key", folder / "recovery.pem").stdout.strip()
        backends = [getattr(self, f"{backend}_backend")()] if backend != "local" else []
        self.node = node = cluster.add_encrypted(*backends, recovery_public_key=public)
        self.plugin, self.file = node.plugin, node.etc / "enc/encryption.yaml"
        node.kubectl("create", "secret", "generic", "one", "--from-literal=value=the-content")
        self.fill["RECOVERY_KEY"] = folder / "recovery.pem"
        if backend == "local":
            self.fill["BACKUP"] = shutil.copy(self.plugin.keyring, folder / "backup.json")

    def vault_backend(self):
        self.vault = Vault(self.folder / "vault")
        self.stop.append(self.vault.process.kill)
        self.transit, self.relay, self.env = TransitKey(self.vault), Relay(self.vault.port), self.vault.env
        self.fill["TOKEN_FILE"] = self.transit.operator()[1]
        return self.transit.backend(address=self.relay.url)

    def approle_backend(self):
        backend, self.fill["ROLE"] = self.vault_backend(), "node"
        self.auth = approle(self.transit, self.folder)
        return backend | {"auth": self.auth}

    def tls_backend(self):
        backend = self.vault_backend()
        self.fill["VAULTS_CA"], self.ca_file = self.vault.ca.file, shutil.copy(self.vault.ca.file, self.folder / "ca")
        return backend | {"address": self.vault.tls_url, "ca_file": self.ca_file}

    def pkcs11_backend(self):
        self.hsm, self.material = SoftHsm(self.folder / "hsm"), os.urandom(32)
        self.hsm.import_aes("kek", self.material, "--id", "01")
        return self.hsm.backend(fingerprint="id")

    def restart_daemon(self, *within):
        self.plugin.restart(command=(*self.node.inside, *within, COMMAND), healthy=False)

    def restart_apiserver(self):
        self.node.start_pod("kube-apiserver", wait=False)
        wait_until(lambda: self.node.alive() or self.node.processes["kube-apiserver"].popen.poll() is not None)

    def restart_both(self):
        self.restart_daemon()
        self.restart_apiserver()

    def edit_manifest(self, *drop):
        pod = yaml.safe_load(self.node.manifest.read_text())
        container = pod["spec"]["containers"][0]
        for name in ("command", "volumeMounts"):
            container[name] = [each for each in container[name] if not any(text in str(each) for text in drop)]
        self.node.manifest.write_text(yaml.safe_dump(pod))
        wait_until(lambda: self.node.restarts and self.node.alive())

    def load_file(self, text):
        self.file.write_text(text)
        self.restart_apiserver()

    def put(self, name, value):
        put = [tool("etcdctl"), "put", f"/registry/secrets/default/{name}"]
        subprocess.run(put, input=value, env=self.node.etcdctl_env, check=True, capture_output=True)

    def put_plaintext(self, name):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": "default"}}
        self.put(name, json.dumps(secret).encode())

    def follow(self, fix, containing):
        """There is no systemd here, so a function notes what it is asked, and the harness then does that."""
        asked = self.folder / "systemctl"
        prelude = f'systemctl() {{ echo "$@" >{asked}; }}'
        self.node.follow(fix, containing, fill=self.fill, env=self.env | self.node.etcdctl_env, prelude=prelude)
        if asked.exists() and asked.read_text() == "reload kmsplugin\n":
            self.plugin.hang_up()
        elif asked.exists():
            self.restart_daemon()  # A new journald is a new reader of the log, too.
        if "restart this node's apiserver" in fix:
            self.restart_apiserver()

    def reads(self):
        try:
            return self.node.ready() and "one" in self.node.kubectl("get", "secrets")
        except AssertionError:
            return False


@dataclass(frozen=True)
class Breakage:
    """`make` breaks the scene. It may return what the operator does by hand, where the fix asks for that."""

    make: Callable
    backend: str
    cause: str  # In the first finding.
    command: str | None  # In the command that its fix gives.
    rows: tuple[str, ...]  # In the rows of docs/troubleshooting.md that it stands for.


TABLE = {}


def breakage(backend, cause, command, *rows):
    return lambda make: TABLE.setdefault(make.__name__, Breakage(make, backend, cause, command, rows))


@breakage("local", "no daemon on", "systemctl start", "connection refused", "corrupt object")
def the_daemon_is_down(s):
    s.plugin.kill()
    s.restart_apiserver()


@breakage("local", "does not mount /run/kmsplugin", "kmsplugin enable")
def the_manifest_lost_the_sockets_mount(s):
    s.edit_manifest("/run/kmsplugin")


@breakage("local", "no --encryption-provider-config", "kmsplugin enable")
def the_manifest_lost_its_flag(s):
    s.edit_manifest("--encryption-provider-config")


@breakage("local", "permission denied", "systemctl restart", "permission denied")
def the_apiserver_may_not_use_the_socket(s):
    os.chown(s.plugin.socket, 1, 1)
    s.node.wrapper = [tool("setpriv"), "--bounding-set=-dac_override"]
    s.restart_apiserver()
    return lambda: s.plugin.configure(socket_group=0)


@breakage(
    "local", "has no kms:v2:kmsplugin for secrets", "encryption-config", "no matching prefix", "unable to transform"
)
def the_provider_was_renamed(s):
    s.load_file(s.file.read_text().replace("name: kmsplugin", "name: other"))


@breakage("vault", "has no kms:v2:kmsplugin for secrets", "encryption-config")
def the_old_aescbc_file_was_put_back(s):
    s.load_file(old_file())


@breakage("local", "has no aescbc:v1:old for secrets", "encryption-config")
def the_old_provider_was_dropped_too_early(s):
    ours, s.fill["OLD_FILE"] = s.file.read_text(), s.folder / "old.yaml"
    s.fill["OLD_FILE"].write_text(old_file(resources=["secrets"]))
    document = yaml.safe_load(ours)
    document["resources"][0]["providers"].insert(0, json.loads(old_file())["resources"][0]["providers"][0])
    s.load_file(json.dumps(document))
    s.node.kubectl("create", "secret", "generic", "old")
    s.load_file(ours)


@breakage("local", "stored in plaintext, but", "encryption-config")
def identity_was_dropped_too_early(s):
    s.put_plaintext("plain")
    s.load_file(s.node.run("encryption-config", "--no-identity").stdout)


@breakage("local", "another endpoint than this daemon's", "encryption-config")
def the_endpoint_has_a_typo(s):
    s.load_file(s.file.read_text().replace("kms.sock", "kms.socket"))


@breakage("pkcs11", "masked", "encryption-config", "masked by earlier rule")
def a_wildcard_hides_a_later_rule(s):
    document = yaml.safe_load(s.file.read_text())
    document["resources"].insert(0, {"resources": ["*.*"], "providers": [{"identity": {}}]})
    s.load_file(json.dumps(document))


@breakage("local", "No such file", "encryption-config")
def the_encryption_configuration_was_deleted(s):
    s.file.unlink()
    s.restart_apiserver()


@breakage("local", "cannot read etcd", "etcdctl endpoint health")
def etcd_is_down(s):
    s.node.processes["etcd"].kill()
    return lambda: s.node.start_pod("etcd")


@breakage("local", "does not answer", None)
def only_the_apiserver_is_down(s):
    s.node.processes["kube-apiserver"].kill()
    return s.restart_apiserver


@breakage("local", "default/zzz) cannot be decrypted", "etcdctl del", "the ciphertext does not open")
def one_object_beyond_the_sample_is_damaged(s):
    for number in range(210):
        s.put_plaintext(f"s{number}")
    assert "a sample of" in s.node.run("doctor").stdout
    value = bytearray(s.cluster.stored())
    at = value.index(s.plugin.status().key_id.encode()) + len(s.plugin.status().key_id) + 10
    value[at] ^= 1
    s.put("zzz", value)
    wait_until(lambda: not s.reads())


@breakage("local", "no configured backend has key id", "key import", "NotFound", "recently asked")
def the_keyring_is_another_one(s):
    s.plugin.kill()
    s.plugin.keyring.unlink()
    refusal = s.node.run("key", "init", code=1).stderr
    assert "`kmsplugin key import" in refusal and "`kmsplugin migrate`" in refusal and not s.plugin.keyring.exists()
    s.node.run("key", "init", "--force")
    s.restart_both()


@breakage("local", "no configured backend has key id 'local:v2", "key import", "no longer has")
def an_older_keyring_was_put_back(s):
    older = s.plugin.keyring.read_bytes()
    s.node.run("rotate-keys")
    shutil.copy(s.plugin.keyring, s.fill["BACKUP"])
    s.plugin.keyring.write_bytes(older)
    s.restart_apiserver()


@breakage("local", "no configured backend has key id 'local:v1", "migrate --keyring")
def an_object_came_back_under_a_retired_key(s):
    value = s.cluster.stored()
    s.node.run("rotate-keys")
    s.node.run("key", "retire", "1")
    s.put("one", value)
    s.restart_apiserver()


@breakage("local", "is damaged", "key import", "is damaged")
def the_keyring_is_damaged(s):
    s.plugin.keyring.write_text(s.plugin.keyring.read_text()[:-20])
    s.restart_both()


@breakage("local", "No such file", "key import")
def the_keyring_was_deleted(s):
    s.plugin.keyring.unlink()


@breakage("local", "Permission denied", "chown")
def the_daemon_may_not_read_its_keyring(s):
    os.chown(s.plugin.keyring, 1, 1)
    s.restart_daemon(tool("setpriv"), "--bounding-set=-dac_override,-dac_read_search")
    s.fill["chown kmsplugin:"] = "chown root:"


@breakage("local", "unknown setting 'sokcet'", "systemctl reload")
def the_config_has_a_typo(s):
    s.plugin.reload(sokcet="x", event="reload_problem")
    return lambda: s.plugin.configure(sokcet=None)


@breakage("vault", "the old config stays", "systemctl reload", "the old config stays")
def a_reload_is_waiting_for_a_key_that_does_not_exist(s):
    right = s.plugin.settings["backend"]
    s.plugin.reload(s.transit.backend(key="other"), event="reload_problem")
    s.plugin.configure(*right)


@breakage("local", "log lines are being dropped", "systemd-journald", "log lines")
def nothing_reads_the_log(s):
    s.restart_daemon("sh", "-c", 'exec "$@" 2>/dev/full', "sh")


@breakage("vault", "Vault is sealed", "vault operator unseal", "Vault is sealed", "nil transformer", "is not healthy")
def vault_is_sealed(s):
    s.vault.seal()
    s.restart_both()
    s.fill["operator unseal"] = f"operator unseal {s.vault.unseal_key}"  # The command asks for it on a terminal.
    failed = [
        each for each in json.loads(s.node.run("check", "--json", code=1).stdout)["findings"] if not each["follows"]
    ]
    assert ["Vault is sealed" in each["evidence"] for each in failed if each["status"] != "proven"] == [True]
    assert not re.search("old key|reencrypt", s.node.run("check", code=1).stdout)


@breakage("vault", "cannot reach", "vault status")
def vault_cannot_be_reached(s):
    s.relay.refuse()
    return s.relay.restore


@breakage("tls", "untrusted certificate", "cp ", "untrusted certificate")
def the_ca_file_is_another_cas(s):
    shutil.copy(Authority(s.folder, "other").file, s.ca_file)
    s.restart_both()


@breakage("approle", "rejected the login", "secret-id", "rejected the login")
def the_secret_id_was_destroyed(s):
    secret = s.auth["secret_id_file"].read_text().strip()
    s.vault.write(f"auth/{s.auth['mount']}/role/node/secret-id/destroy", secret_id=secret)
    s.restart_both()


@breakage("vault", "expired, revoked", "vault token create")
def the_token_was_revoked(s):
    s.vault.write("auth/token/revoke", token=s.transit.token_file.read_text().strip())
    s.fill["-policy=kmsplugin"] = f"-policy={s.transit.policy}"


@breakage("vault", "the token may not", "vault policy write", "the token may not")
def the_policy_lost_a_right(s):
    (s.folder / "policy.hcl").write_text(s.vault.read(f"sys/policies/acl/{s.transit.policy}")["policy"])
    s.fill["kmsplugin deploy/vault-policy.hcl"] = f"{s.transit.policy} {s.folder}/policy.hcl"
    s.transit.grant(deny=["decrypt"])


@breakage("vault", "no such key", "migrate --recovery-key", "no such key")
def the_transit_key_was_deleted(s):
    s.transit.delete()
    s.restart_both()


@breakage("vault", "no configured backend has key id", "migrate --recovery-key")
def the_transit_key_was_deleted_and_made_again(s):
    s.transit.delete()
    s.plugin.wait_for(lambda status: "no such key" in status.healthz)
    assert "a new key would not open" in s.node.run("key", "init", *s.transit.operator(), code=1).stderr
    assert "a new key opens nothing" in s.node.run("key", "init", "--force", *s.transit.operator()).stderr
    s.restart_both()


@breakage("vault", "version 1 is retired", "vault write")
def a_version_in_use_was_retired_in_vault(s):
    s.transit.rotate()
    s.vault.write(f"{s.transit.path}/config", min_decryption_version=2)
    s.restart_both()


@breakage("pkcs11", "wrong PIN", "cat >", "wrong PIN")
def the_pin_file_is_wrong(s):
    save_secret(s.hsm.pin_file, "wrong")
    s.restart_both()
    s.fill["cat >"] = f"echo {PIN} | cat >"


@breakage("pkcs11", "no longer decrypts what it encrypted", None, "no longer decrypts")
def other_material_has_the_keys_label_and_id(s):
    def put(material):
        s.hsm.delete("kek")
        s.hsm.import_aes("kek", material, "--id", "01")

    put(os.urandom(32))
    s.plugin.wait_for_state("degraded")
    return lambda: put(s.material)


@breakage("pkcs11", "no such key", "migrate --recovery-key")
def the_key_was_deleted_from_the_token(s):
    s.hsm.delete("kek")
    s.restart_both()


IN_CI = ("the_keyring_is_another_one",)
# Here the apiserver can read its data, and nothing that a restart needs is missing.
ONLY_A_WARNING = ("nothing_reads_the_log",)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.rollout) for name in TABLE]
)
def test_doctor_names_the_cause_first_and_its_fix_works(cluster, folder, request, name):
    case = TABLE[name]
    scene = Scene(cluster, folder, case.backend)
    for stop in scene.stop:
        request.addfinalizer(stop)
    by_hand = case.make(scene)

    first, *others = json.loads(scene.node.run("doctor", "--json", code=0 if name in ONLY_A_WARNING else 1).stdout)[
        "findings"
    ]
    print(json.dumps(first, indent=1))
    assert case.cause in first["message"]
    assert [each["message"] for each in others if each["level"] == "failure" and not each["follows"]] == []
    if "no daemon" in case.cause or "no such key" in case.cause:
        assert "do not restart" in first["caution"] and "force-delete" in first["caution"]

    if by_hand:
        by_hand()
    if case.command:
        scene.follow(first["mend"], case.command)
    wait_until(scene.reads, "the apiserver to read its Secrets", seconds=120, pause=1)
    assert "dGhlLWNvbnRlbnQ=" in scene.node.kubectl("get", "secret", "one", "-o", "json")
    wait_until(
        lambda: scene.node.run("doctor", code=None).returncode == 0,
        lambda: scene.node.run("doctor", code=None).stdout,
        pause=1,
    )


def test_every_row_of_the_troubleshooting_page_is_in_the_table():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    covered = [text for case in TABLE.values() for text in case.rows]
    assert len(rows) > 15 and [row for row in rows if not any(text in row for text in covered)] == []


def test_a_healthy_cluster_that_is_not_encrypted_yet_is_pointed_to_enable(cluster):
    node = cluster.add()
    node.kubectl("create", "secret", "generic", "one")
    for said in (node.run("doctor").stdout, node.run("check", code=1).stdout):
        assert "`kmsplugin enable`" in said and not re.search("encryption-config|reencrypt", said)
