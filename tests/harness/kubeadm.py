"""Control-plane nodes from the files that real kubeadm writes, in a network namespace of the test's own.

No kubelet runs. Each pod's command runs as a process, which sees its node's folder as /etc/kubernetes, and a thread
can start the apiserver again when its manifest changes.
"""

import contextlib
import ctypes
import functools
import json
import os
import re
import shutil
import threading
from pathlib import Path

import grpc
import yaml

from tests.harness.cluster import follow
from tests.harness.memory import MemoryFolder
from tests.harness.plugin import COMMAND, Plugin
from tests.harness.processes import Process, oldest_apiserver, require_root, run, tool, unshare

_CLONE_NEWNET = 0x40000000


@functools.cache
def _start_grpc_threads():
    """gRPC connects from a pool of threads, and a thread stays in the namespace that it was born in.

    Born in a test's own, they would reach no server of any later test. The pool lasts as long as this channel.
    """
    channel = grpc.insecure_channel("unix:/dev/null")
    with contextlib.suppress(grpc.RpcError):
        channel.unary_unary("/none/None")(b"", timeout=1)
    return channel


@functools.cache
def _version_of(kubeadm):
    return re.match(r"v\d+\.\d+", run(kubeadm, "version", "-o", "short"))[0] + ".0"


@contextlib.contextmanager
def own_network():
    """This thread, and each process that it starts, has a loopback interface of its own and nothing else."""
    require_root()
    unshare("--net")
    _start_grpc_threads()
    libc, before = ctypes.CDLL(None), os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    assert libc.unshare(_CLONE_NEWNET) == 0
    try:
        run(tool("ip"), "link", "set", "lo", "up")
        yield
    finally:
        assert libc.setns(before, _CLONE_NEWNET) == 0
        os.close(before)


class KubeadmNode:
    def __init__(self, folder, number, first=None, own_etcd=False, oldest=False):
        """The first node has the etcd. Later ones get its CAs, as `kubeadm join` would hand them over."""
        self.folder, self.name, self.address = folder, f"cp-{number}", f"192.0.2.{number}"
        self.etc = folder / "etc/kubernetes"
        self.manifest = self.etc / "manifests/kube-apiserver.yaml"
        self.processes, self.first, self.oldest = {}, first or self, oldest
        self.restarts, self.refuses, self._ended, self._watcher = 0, None, threading.Event(), None
        self.started_for = 0  # The number of the last of those restarts whose apiserver has been started.
        self._starting = threading.Lock()
        self.wrapper = []  # A command that each pod is started through.
        self.lib, self.memory = folder / "lib", MemoryFolder()
        for each in (self.etc / "enc", self.etc.with_name("kmsplugin"), self.lib / "kmsplugin"):
            each.mkdir(parents=True)
        run(tool("ip"), "address", "add", f"{self.address}/32", "dev", "lo")
        if first:
            for name in ("ca.crt", "ca.key", "sa.key", "sa.pub", "etcd/ca.crt", "etcd/ca.key"):
                (self.etc / "pki/etcd").mkdir(parents=True, exist_ok=True)
                shutil.copy(first.etc / "pki" / name, self.etc / "pki" / name)
        self.plugin = Plugin(folder / "run")
        # The same path on every node, as on real ones.
        self.plugin.configure(socket="/run/kmsplugin/kms.sock")
        self.render()
        for phase in ("certs all", "kubeconfig all", *([] if first and not own_etcd else ["etcd local"])):
            self._kubeadm(phase)

    def render(self, arguments=None, volumes=()):
        arguments = {"bind-address": self.address, **(arguments or {})}
        api = f"kubeadm.k8s.io/v1beta{3 if self.oldest else 4}"
        listed = arguments if self.oldest else [{"name": name, "value": value} for name, value in arguments.items()]
        init = {
            "localAPIEndpoint": {"advertiseAddress": self.address},
            "nodeRegistration": {"name": self.name, "criSocket": "unix:///none.sock"},
        }
        cluster = {
            "kubernetesVersion": _version_of(self._tool("kubeadm")),
            **({"featureGates": {"PublicKeysECDSA": True}} if self.oldest else {"encryptionAlgorithm": "ECDSA-P256"}),
            "apiServer": {
                "extraArgs": listed,
                "extraVolumes": [
                    {"name": f"v{n}", "hostPath": path, "mountPath": path} for n, path in enumerate(volumes)
                ],
            },
        }
        kinds = {"InitConfiguration": init, "ClusterConfiguration": cluster}
        documents = [{"apiVersion": api, "kind": kind, **body} for kind, body in kinds.items()]
        (self.folder / "kubeadm.yaml").write_text(yaml.safe_dump_all(documents))
        self._kubeadm("control-plane apiserver")

    def upload_config(self):
        """As at the end of `kubeadm init`. It also gives admin.conf its rights."""
        self._kubeadm("upload-config kubeadm")

    def manifest_from_cluster(self):
        """What `kubeadm upgrade` and `kubeadm join` would write here, from the ConfigMap kubeadm-config."""
        found = self.first.kubectl("get", "configmap", "-n", "kube-system", "kubeadm-config", "-o", "json")
        return self.manifest_from(
            json.loads(found)["data"]["ClusterConfiguration"].replace(self.first.address, self.address)
        )

    def manifest_from(self, text):
        (scratch := self.folder / "scratch").mkdir(exist_ok=True)
        init = next(yaml.safe_load_all((self.folder / "kubeadm.yaml").read_text()))
        (scratch / "kubeadm.yaml").write_text(f"{yaml.safe_dump(init)}---\n{text}")
        self._kubeadm("control-plane apiserver", scratch)
        return (scratch / self.manifest.relative_to(self.folder)).read_text()

    def watch_manifest(self):
        """Stands in for the kubelet. It starts no pod whose manifest has the text `refuses`."""

        def watch(running):
            while not self._ended.wait(0.3):
                if (text := self.manifest.read_text()) != running:
                    running, self.restarts = text, self.restarts + 1
                    self.processes["kube-apiserver"].kill()
                    if not (self.refuses and self.refuses in text):
                        self.start_pod("kube-apiserver", wait=False)
                    self.started_for = self.restarts

        self._watcher = threading.Thread(target=watch, args=[self.manifest.read_text()])
        self._watcher.start()

    def spawn(self, *arguments):
        command = [*self.inside, COMMAND, *arguments, "--config", self.plugin.config]
        (log := self.folder / f"{arguments[0]}.log").unlink(missing_ok=True)
        process = Process(command, log, {"KUBECONFIG": "", "HOME": str(self.folder)})
        self.processes[f"command {process.pid}"] = process
        return process

    @property
    def inside(self):
        """The start of a command that runs on this node."""
        layers = f"lowerdir={self.folder}/etc:/etc"
        script = (
            f"hostname {self.name} && mount -t overlay -o {layers} overlay /etc"
            f" && mount --bind {self.etc} /etc/kubernetes && mount --bind {self.folder}/etc/kmsplugin /etc/kmsplugin"
            f" && if [ -d /etc/rancher ]; then mount --bind {self.folder}/etc/rancher /etc/rancher; fi"
            f" && mount --bind {self.lib} /var/lib"
            f" && mount -t tmpfs tmpfs /run && mkdir /run/kmsplugin && mount --bind {self.plugin.folder} /run/kmsplugin"
            f' && {self.memory.mount} && exec "$@"'
        )
        return [*unshare("--mount", "--uts"), "sh", "-c", script, "sh"]

    def run(self, *arguments, **options):
        return self.plugin.run(
            *arguments, within=self.inside, env={"KUBECONFIG": "", "HOME": str(self.folder)}, **options
        )

    def follow(self, advice, containing, env=(), **options):
        env = {"KUBECONFIG": "/etc/kubernetes/admin.conf", "HOME": str(self.folder), **dict(env)}
        return follow(advice, containing, config=self.plugin.config, env=env, within=self.inside, **options)

    @property
    def etcdctl_env(self):
        files = {"CACERT": "etcd/ca.crt", "CERT": "apiserver-etcd-client.crt", "KEY": "apiserver-etcd-client.key"}
        return {f"ETCDCTL_{name}": str(self.etc / "pki" / path) for name, path in files.items()} | {"ETCDCTL_API": "3"}

    def kubectl(self, *arguments):
        own = ("--kubeconfig", self.etc / "super-admin.conf", "--cache-dir", self.folder / "cache")
        return run(tool("kubectl"), *own, *arguments)

    def start_pod(self, name, wait=True):
        (container,) = yaml.safe_load((self.etc / f"manifests/{name}.yaml").read_text())["spec"]["containers"]
        program, *flags = container["command"] + container.get("args", [])
        if name == "etcd":
            # The etcd here is older than kubeadm's, and lacks two of its flags.
            flags = [flag for flag in flags if not flag.startswith(("--feature-gates", "--watch-progress"))]
            flags.append("--unsafe-no-fsync")
        if program == "/go-runner":
            program, flags = "kube-log-runner", [flag.removeprefix("/usr/local/bin/") for flag in flags]
        program = tool(program) if name == "etcd" else self._tool(program)
        env = {"GOGC": "400", "PATH": f"{os.environ['PATH']}:{Path(self._tool('kube-apiserver')).parent}"}
        with self._starting:
            if name in self.processes:
                self.processes[name].kill_with_children()
            command = [*self.inside, *self.wrapper, program, *flags]
            self.processes[name] = Process(command, self.folder / f"{name}.log", env)
        if name != "etcd" and wait:
            self.processes[name].wait_until(self.ready, "the apiserver was ready", seconds=120, pause=0.5)

    def kill(self):
        self._ended.set()
        if self._watcher:
            self._watcher.join()
        for process in (self.plugin, *self.processes.values()):
            process.kill()

    def ready(self):
        with contextlib.suppress(AssertionError):
            return self.kubectl("get", "--raw", "/readyz")

    def alive(self):
        with contextlib.suppress(AssertionError):
            return self.kubectl("get", "namespace", "default")

    def _tool(self, name):
        return Path(oldest_apiserver()).with_name(name) if self.oldest else tool(name)

    def _kubeadm(self, phase, root=None):
        where = ("--rootfs", root or self.folder)
        run(self._tool("kubeadm"), *where, "init", "phase", *phase.split(), "--config", "/kubeadm.yaml")
