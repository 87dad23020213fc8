"""A real three-node Vault cluster on raft, and a real Vault Proxy."""

import contextlib
import json

import requests

from tests.harness.processes import Process, free_port, tool, wait_until
from tests.harness.vault import Vault


class RaftVault(Vault):
    """As a `Vault`, it is whichever node leads."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.session, self.nodes = folder, requests.Session(), {}
        self.session.trust_env = False
        for number in range(3):
            self._start_node(number)
        first, *others = self.nodes
        self.url = first
        keys = self.write("sys/init", secret_shares=1, secret_threshold=1)
        self.unseal_key, self.root_token = keys["keys"][0], keys["root_token"]
        self.unseal()
        wait_until(self.leader, "a leader")
        for self.url in others:
            self.write("sys/storage/raft/join", leader_api_addr=first)
            self.unseal()
        self.url, self.session.headers["X-Vault-Token"] = first, self.root_token
        self.write("sys/storage/raft/autopilot/configuration", server_stabilization_time="1s")
        wait_until(lambda: sum(each["voter"] for each in self._members()) == 3, "three voters", seconds=90, pause=0.5)

    def leader(self):
        for url, process in self.nodes.items():
            with contextlib.suppress(requests.RequestException):
                if process.popen.poll() is None and self.session.get(f"{url}/v1/sys/health", timeout=1).ok:
                    return url
        return None

    def kill(self):
        for process in self.nodes.values():
            process.kill()

    def _members(self):
        return self.read("sys/storage/raft/configuration")["config"]["servers"]

    def _start_node(self, number):
        api, cluster, data = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}", self.folder / str(number)
        data.mkdir()
        config = {
            "storage": {"raft": {"path": str(data), "node_id": str(number), "performance_multiplier": "2"}},
            "listener": [{"tcp": {"address": api, "cluster_address": cluster, "tls_disable": True}}],
            "api_addr": f"http://{api}",
            "cluster_addr": f"https://{cluster}",
            "disable_mlock": True,
        }
        (data / "vault.json").write_text(json.dumps(config))
        self.url = f"http://{api}"
        self.nodes[self.url] = Process([tool("vault"), "server", f"-config={data / 'vault.json'}"], data / "log")
        self.nodes[self.url].wait_until(self._listens, "Vault listened")


@contextlib.contextmanager
def vault_proxy(folder, vault, approle=None, force=False):
    """Yields the address of a caching Proxy on a unix socket. With `approle`, it logs in by itself."""
    path = folder / "proxy.sock"
    config = f"""
        vault {{ address = "{vault.url}" }}
        cache {{}}
        listener "unix" {{
            address = "{path}"
            tls_disable = true
            require_request_header = true
        }}
        api_proxy {{ use_auto_auth_token = {json.dumps("force" if force else bool(approle))} }}
    """
    if approle:
        (folder / "role-id").write_text(approle["role_id"])
        config += f"""auto_auth {{ method "approle" {{
            mount_path = "auth/{approle["mount"]}"
            config = {{
                role_id_file_path = "{folder / "role-id"}"
                secret_id_file_path = "{approle["secret_id_file"]}"
                remove_secret_id_file_after_reading = false
            }}
        }} }}"""
    (folder / "proxy.hcl").write_text(config)
    path.unlink(missing_ok=True)
    process = Process([tool("vault"), "proxy", f"-config={folder / 'proxy.hcl'}"], folder / "proxy.log")
    try:
        process.wait_until(path.exists, "the Proxy listened")
        yield f"unix://{path}"
    finally:
        process.kill()
