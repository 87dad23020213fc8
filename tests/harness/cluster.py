"""Control-plane nodes, each a daemon and an apiserver, operated by the steps in the docs."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path

from tests.harness.kube import SECRETS
from tests.harness.memory import MemoryFolder
from tests.harness.plugin import COMMAND
from tests.harness.processes import Process, tool, unshare, wait_until


class Node:
    def __init__(self, plugin, api, others):
        self.plugin, self.api, self._others = plugin, api, others

    @property
    def reach(self):
        """Loopback is in no cluster's list of addresses, so the other apiservers need --server."""
        servers = [part for node in self._others if node is not self for part in ("--server", node.api.url)]
        return (*self.api.kubeconfig(), *servers)

    def run(self, *arguments, **options):
        return self.plugin.run(*arguments, *self.reach, **options)

    @functools.cached_property
    def memory(self):
        return MemoryFolder()

    @functools.cached_property
    def inside(self):
        """The start of a command that has this node's host name, and its own /run."""
        script = f'hostname {self.api.host} && mount -t tmpfs tmpfs /run && {self.memory.mount} && exec "$@"'
        return [*unshare("--mount", "--uts"), "sh", "-c", script, "sh"]

    def spawn(self, *arguments):
        (log := self.plugin.folder / f"{arguments[0]}.log").unlink(missing_ok=True)
        command = [*self.inside, COMMAND, *arguments, "--config", self.plugin.config, *self.reach]
        return Process(command, log, self.plugin.env)

    def check(self, *arguments, code=0):
        """The findings that are not proven, as text."""
        flag = "--encryption-config"
        loaded = () if flag in arguments else (flag, self.api.encryption_config)
        evidence = self.plugin.json("check", *arguments, *loaded, *self.reach, code=code)
        open_findings = [each for each in evidence["findings"] if each["status"] != "proven"]
        assert all(each["cure"] for each in open_findings)
        return "\n".join(f"{each['status']}: {each['evidence']}; {each['cure']}" for each in open_findings)

    def draft(self, *flags, existing=True):
        """Prints the next EncryptionConfiguration, and gives the flag that asks `check` about it."""
        source = ("--from", self.api.encryption_config) if existing else ()
        path = self.api.folder / "new.yaml"
        path.write_text(self.plugin.run("encryption-config", *source, *flags).stdout)
        return "--next-encryption-config", path

    def draft_config(self, *backends):
        return "--next-config", self.plugin.draft(*backends)

    def take(self, *flags):
        """One step of a rollout: print, check, put in place, restart."""
        asked = self.draft(*flags)
        self.check(*asked)
        self.api.start(asked[1].read_text())

    def follow(self, advice, containing, **options):
        env = self.api.etcd.env | {"KUBECONFIG": str(self.api.kubeconfig()[1]), "HOME": str(self.api.folder)}
        return follow(advice, containing, config=self.plugin.config, env=env, **options)

    def reads(self, name):
        return self.api.request("GET", f"{SECRETS.format('default')}/{name}").ok

    def wait_for_key(self):
        self.api.wait_for_key(self.plugin.status().key_id)


def build(count, new_plugin, new_apiserver, file_for, *flags, backend=None, **options):
    """`file_for` gives a daemon's first EncryptionConfiguration. Without a `backend`, all get one keyring."""
    nodes = []
    for number in range(1, count + 1):
        plugin = new_plugin()
        if backend:
            plugin.configure(backend)
        elif nodes:
            shutil.copy(nodes[0].plugin.keyring, plugin.keyring)
        plugin.start(*(() if backend else ("--init",)))
        nodes.append(Node(plugin, new_apiserver(file_for(plugin), *flags, host=f"cp-{number}", **options), nodes))
    leases = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases"
    wait_until(lambda: len(nodes[0].api.send("GET", leases)["items"]) == count, "every apiserver's Lease")
    return nodes


def follow(advice, containing, *, config=None, env=None, within=(), code=0, fill=(), prelude=""):
    """Runs the command that a message gives in backticks, as a shell would. kmsplugin gets the node's config.

    `fill` has the words that the operator would put in, and `prelude` is run first in the same shell.
    """
    (command, *_) = [each for each in re.findall(r"`([^`]*)`", advice) if containing in each]
    for word, value in dict(fill).items():
        command = command.replace(word, str(value))
    path = os.pathsep.join(
        [*(str(Path(each).parent) for each in (COMMAND, tool("kubectl"), tool("etcdctl"), tool("vault"))), os.defpath]
    )
    env = os.environ | {"PATH": path, "KMSPLUGIN_CONFIG": str(config or "")} | (env or {})
    done = subprocess.run(
        [*map(str, within), "sh", "-ec", f"{prelude}\n{command}"], env=env, capture_output=True, text=True
    )
    assert code is None or done.returncode == code, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout
