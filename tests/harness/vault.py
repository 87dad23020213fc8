"""A real Vault server, and transit keys under the policy that we ship."""

import contextlib
import json
import secrets

import requests

from tests.harness.pki import Authority
from tests.harness.plugin import save_secret
from tests.harness.processes import ROOT, Process, free_port, tool


class Vault:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        # The CA file holds only an intermediate CA, which the vault command takes.
        self.root_ca = Authority(folder, "root")
        self.ca = Authority(folder, parent=self.root_ca)
        cert, key = self.ca.issue("vault")
        self.port, tls_port = free_port(), free_port()
        self.url, self.tls_url = f"http://127.0.0.1:{self.port}", f"https://127.0.0.1:{tls_port}"
        listeners = [
            {"tcp": {"address": f"127.0.0.1:{self.port}", "tls_disable": True}},
            {"tcp": {"address": f"127.0.0.1:{tls_port}", "tls_cert_file": str(cert), "tls_key_file": str(key)}},
        ]
        config = folder / "vault.json"
        config.write_text(json.dumps({"storage": {"inmem": {}}, "listener": listeners, "disable_mlock": True}))
        self.session = requests.Session()
        self.session.trust_env = False
        self.process = Process([tool("vault"), "server", f"-config={config}"], folder / "vault.log")
        self.process.wait_until(self._listens, "Vault listened")
        keys = self.write("sys/init", secret_shares=1, secret_threshold=1)
        self.unseal_key, self.root_token = keys["keys"][0], keys["root_token"]
        self.session.headers["X-Vault-Token"] = self.root_token
        self.root_token_file = save_secret(folder / "root-token", self.root_token)
        self.env = {"VAULT_ADDR": self.url, "VAULT_TOKEN": self.root_token, "NO_PROXY": "*"}
        self.unseal()

    def request(self, method, path, body=None):
        reply = self.session.request(method, f"{self.url}/v1/{path}", json=body, timeout=30)
        assert reply.ok, f"{method} {path}: {reply.text}"
        return reply.json() if reply.content else None

    def write(self, path, /, **body):
        return self.request("POST", path, body)

    def read(self, path):
        return self.request("GET", path)["data"]

    def seal(self):
        self.write("sys/seal")

    def unseal(self):
        self.write("sys/unseal", key=self.unseal_key)

    def enable_auth(self, kind):
        mount = f"{kind}-{secrets.token_hex(4)}"
        self.write(f"sys/auth/{mount}", type=kind)
        return mount

    def _listens(self):
        with contextlib.suppress(requests.ConnectionError):
            return self.session.get(f"{self.url}/v1/sys/init", timeout=5).ok


class TransitKey:
    """A key in a mount of its own, with a token that has the daemon's policy and nothing else."""

    def __init__(self, vault, *, create=True, **options):
        self.vault = vault
        suffix = secrets.token_hex(4)
        self.mount, self.name, self.policy = f"team/transit-{suffix}", f"key-{suffix}", f"daemon-{suffix}"
        self.path = f"{self.mount}/keys/{self.name}"
        vault.write(f"sys/mounts/{self.mount}", type="transit")
        if create:
            vault.write(self.path, **options)
        self.grant()
        self.token_file = save_secret(vault.folder / f"token-{suffix}", self.token())

    def grant(self, *, deny=(), hierarchy=True, lookup=True):
        """Without `lookup`, it is the policy of release 0.2.0."""
        text = self._shipped("vault-policy.hcl") + self._shipped("vault-hierarchy-policy.hcl") * hierarchy
        text = text.replace("auth/approle/role/kmsplugin/", "auth/+/role/node/" if lookup else "nowhere/")
        text += "".join(f'path "{self.mount}/{part}/{self.name}" {{ capabilities = ["deny"] }}\n' for part in deny)
        self.vault.write(f"sys/policies/acl/{self.policy}", policy=text)

    def token(self, **options):
        options = {"policies": [self.policy], "no_default_policy": True, **options}
        return self.vault.write("auth/token/create-orphan", **options)["auth"]["client_token"]

    def operator(self):
        """The flag that gives a command the operator's policy that we ship."""
        name = f"{self.policy}-operator"
        self.vault.write(f"sys/policies/acl/{name}", policy=self._shipped("vault-operator-policy.hcl"))
        return "--token-file", save_secret(self.vault.folder / name, self.token(policies=[name]))

    def backend(self, **settings):
        auth = {"method": "token", "token_file": self.token_file}
        own = {"type": "vault", "address": self.vault.url, "mount": self.mount, "key": self.name, "auth": auth}
        return {name: value for name, value in (own | settings).items() if value is not None}

    def rotate(self):
        self.vault.write(f"{self.path}/rotate")

    def delete(self):
        self.vault.write(f"{self.path}/config", deletion_allowed=True)
        self.vault.request("DELETE", self.path)

    def _shipped(self, name):
        text = (ROOT / "deploy" / name).read_text()
        return text.replace('"transit/', f'"{self.mount}/').replace("/kubernetes", f"/{self.name}")
