"""Three kubeadm nodes with one etcd and a Vault, and what can be done to them. It judges nothing."""

import base64
import contextlib
import json
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass

from tests.harness.plugin import COMMAND, cli
from tests.harness.processes import Process, run, tool, wait_until
from tests.harness.vault import TransitKey
from tests.integration.rollout.conftest import FILE
from tests.robustness.client import Client, value_of


@dataclass
class Command:
    """One that may still be running."""

    node: object
    words: tuple
    process: Process
    beside_disable: bool = False  # Whether a `disable` has run at any time since this began.


@dataclass
class Backup:
    path: object
    acknowledged: list
    encrypted: bool


class World:
    """`first` is the backend that the cluster begins with. Each node also has a config for the other one."""

    def __init__(self, cluster, vault, folder, first):
        self.vault, self.folder, self.commands, self.backups = vault, folder, [], []
        self.encrypted = False  # `enable` has exited with 0, and no `disable` has begun since.
        self.exits, self._numbers, self._began = [], 0, time.monotonic()
        self.nodes = [cluster.prepare() for _ in range(3)]
        self.recovery_key = folder / "recovery.pem"
        self._make_keys(first)
        self.first_export = self.export(self.nodes[0])
        self.configs = {node: [node.plugin.config.read_bytes()] for node in self.nodes}
        for node in self.nodes:
            self.start_daemon(node)
            (node.etc / "enc/encryption.yaml").write_text(node.run("encryption-config").stdout)
            flags = {"encryption-provider-config": FILE, "encryption-provider-config-automatic-reload": "true"}
            node.render(flags, ["/etc/kubernetes/enc", "/run/kmsplugin"])
            cluster.start_pods(node)
        self.client = Client(self.nodes, cluster.session())
        self._plant_plaintext()

    def _make_keys(self, first):
        one, transit = self.nodes[0], TransitKey(self.vault)
        if first == "local":
            # As the README has it: the keyring carries the recovery key, whose file is moved off the node.
            one.run("key", "init", "--force")
            shutil.move(one.plugin.folder / "keyring.recovery.pem", self.recovery_key)
            public_key = json.loads(one.plugin.keyring.read_text())["recovery_public_key"]
        else:
            one.run("key", "init", "--force", "--no-recovery-key")
            public_key = cli("recovery-key", self.recovery_key).stdout.strip()
        vault = transit.backend(operator_auth={"method": "token", "token_file": transit.operator()[1]})
        for node in self.nodes:
            plugin = node.plugin.configure(refresh_interval="5s")
            if node is not one:
                shutil.copy(one.plugin.keyring, plugin.keyring)
            carried = None if first == "local" else public_key
            plugin.draft(plugin.local, recovery_public_key=carried).rename(plugin.folder / "local.toml")
            plugin.draft(vault, recovery_public_key=public_key).rename(plugin.folder / "vault.toml")
            plugin.draft(vault, plugin.local, recovery_public_key=public_key).rename(plugin.folder / "vault-local.toml")
            plugin.draft(plugin.local, vault, recovery_public_key=public_key).rename(plugin.folder / "local-vault.toml")
            shutil.copy(plugin.folder / f"{first}.toml", plugin.config)

    def _plant_plaintext(self):
        """As from before encryption was turned on."""
        for name in ("early-1", "early-2"):
            metadata = {"name": name, "namespace": "default", "uid": name, "annotations": {"copy": value_of(name)}}
            data = {"value": base64.b64encode(value_of(name).encode()).decode()}
            secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data, "type": "Opaque"}
            self.etcdctl("put", f"/registry/secrets/default/{name}", json.dumps(secret))
            self.client.acknowledged.append(name)

    def note(self, text):
        print(f"{time.monotonic() - self._began:7.1f} {text}", flush=True)

    def etcdctl(self, *arguments):
        return run(tool("etcdctl"), *arguments, env=self.nodes[0].etcdctl_env)

    def export(self, node):
        """Returns the file, which is empty if the node has no keyring."""
        path = self.new_file("export")
        path.write_text(
            cli("key", "export", "--keyring", node.plugin.keyring, "--config", "/dev/null", code=None).stdout
        )
        return path

    def new_file(self, name):
        self._numbers += 1
        return self.folder / f"{self._numbers}-{name}"

    # Commands.

    def begin(self, node, *words):
        log = self.new_file(f"{node.name}-{words[0]}.log")
        line = [*node.inside, COMMAND, *words, "--config", node.plugin.config]
        process = Process(line, log, {"KUBECONFIG": "", "HOME": str(node.folder)})
        node.processes[f"command {process.pid}"] = process
        self.commands.append(Command(node, words, process))
        self._note_disable()

    def reap(self):
        """Notes what the commands that have ended did, and returns how many are left."""
        self._note_disable()
        for command in [each for each in self.commands if each.process.popen.poll() is not None]:
            self.commands.remove(command)
            code, said = command.process.popen.returncode, command.process.log.read_text()
            self.exits.append((command.words, code))
            last_lines = " | ".join(said.strip().splitlines()[-3 if code else -1 :])[-400:]
            self.note(f"    {command.node.name} {' '.join(map(str, command.words))} -> {code}: {last_lines}")
            assert "this is a bug" not in said, said
            self.encrypted |= command.words[0] == "enable" and code == 0 and not command.beside_disable
        for node in self.nodes:
            if (config := node.plugin.config.read_bytes()) != self.configs[node][-1]:
                self.configs[node].append(config)
        return len(self.commands)

    def await_commands(self, seconds, *, leaving=0):
        deadline = time.monotonic() + seconds
        while self.reap() > leaving and time.monotonic() < deadline:
            time.sleep(0.2)

    def interrupt_commands(self):
        """As with Ctrl-C."""
        for command in self.commands:
            command.process.signal(signal.SIGINT)
        self.await_commands(60)
        assert not self.commands, "a command does not end when it is interrupted"

    def _note_disable(self):
        if any(each.words[0] == "disable" for each in self.commands):
            self.encrypted = False
            for command in self.commands:
                command.beside_disable = True

    # Processes.

    def start_daemon(self, node):
        """It may not start, as with no keyring."""
        node.plugin.kill()
        with contextlib.suppress(AssertionError):
            node.plugin.start(command=(*node.inside, COMMAND), healthy=False)

    def bring_back(self, node):
        if node.plugin.process.popen.poll() is not None:
            self.start_daemon(node)
        if node.processes["kube-apiserver"].popen.poll() is not None:
            node.start_pod("kube-apiserver", wait=False)

    def switch_off(self, node):
        for command in self.commands:
            if command.node is node:
                command.process.kill()
        node.plugin.kill()
        node.processes["kube-apiserver"].kill()
        node.memory.clear()

    def restart_everything(self):
        for node in self.nodes:
            self.switch_off(node)
        for node in self.nodes:
            self.bring_back(node)
        self.await_apiservers()

    def await_apiservers(self):
        """Until each answers or has exited. One that cannot decrypt does not become ready."""

        def settled(node):
            return self.client.answers(node, "/livez") or node.processes["kube-apiserver"].popen.poll() is not None

        wait_until(lambda: all(map(settled, self.nodes)), "the apiservers to start", seconds=180, pause=0.5)

    def back_up(self):
        with self.client.turn:
            acknowledged, encrypted = list(self.client.acknowledged), self.encrypted
            self.etcdctl("snapshot", "save", path := self.new_file("snapshot.db"))
        self.backups.append(Backup(path, acknowledged, encrypted))
        return self.backups[-1]

    def restore(self, backup):
        """What was written since is given up, as in any restore."""
        one = self.nodes[0]
        with self.client.turn:
            for node in self.nodes:
                node.processes["kube-apiserver"].kill()
            one.processes["etcd"].kill()
            shutil.rmtree(one.lib / "etcd")
            self.etcdctl("snapshot", "restore", backup.path, "--data-dir", one.lib / "etcd")
            one.start_pod("etcd")
            self.client.acknowledged = list(backup.acknowledged)
            self.encrypted &= backup.encrypted
            for command in self.commands:
                command.beside_disable = True  # Its success would be about the etcd that is gone.
            health = [tool("etcdctl"), "endpoint", "health"]
            wait_until(lambda: not subprocess.run(health, env=one.etcdctl_env, capture_output=True).returncode)
            for node in self.nodes:
                node.start_pod("kube-apiserver", wait=False)
