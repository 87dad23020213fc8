"""Control-plane nodes from the files that real kubeadm writes, in a network namespace of the test's own.

No kubelet runs. Each pod's command runs as a process, which sees its node's folder as /etc/kubernetes.
"""

import contextlib
import ctypes
import os
import shutil

import yaml

from tests.harness.plugin import Plugin
from tests.harness.processes import Process, require_root, run, tool, unshare

_CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def own_network():
    """This thread, and each process that it starts, has a loopback interface of its own and nothing else."""
    require_root()
    unshare("--net")
    libc, before = ctypes.CDLL(None), os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    assert libc.unshare(_CLONE_NEWNET) == 0
    try:
        run(tool("ip"), "link", "set", "lo", "up")
        yield
    finally:
        assert libc.setns(before, _CLONE_NEWNET) == 0
        os.close(before)


class KubeadmNode:
    def __init__(self, folder, number, first=None, own_etcd=False):
        """The first node has the etcd. Later ones get its CAs, as `kubeadm join` would hand them over."""
        self.folder, self.name, self.address = folder, f"cp-{number}", f"192.0.2.{number}"
        self.etc = folder / "etc/kubernetes"
        self.manifest = self.etc / "manifests/kube-apiserver.yaml"
        self.processes = {}
        self.lib = folder / "lib"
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
        api = "kubeadm.k8s.io/v1beta4"
        init = {
            "localAPIEndpoint": {"advertiseAddress": self.address},
            "nodeRegistration": {"name": self.name, "criSocket": "unix:///none.sock"},
        }
        cluster = {
            "kubernetesVersion": "v1.34.0",
            "encryptionAlgorithm": "ECDSA-P256",
            "apiServer": {
                "extraArgs": [{"name": name, "value": value} for name, value in arguments.items()],
                "extraVolumes": [
                    {"name": f"v{n}", "hostPath": path, "mountPath": path} for n, path in enumerate(volumes)
                ],
            },
        }
        kinds = {"InitConfiguration": init, "ClusterConfiguration": cluster}
        documents = [{"apiVersion": api, "kind": kind, **body} for kind, body in kinds.items()]
        (self.folder / "kubeadm.yaml").write_text(yaml.safe_dump_all(documents))
        self._kubeadm("control-plane apiserver")

    @property
    def inside(self):
        """The start of a command that runs on this node."""
        layers = f"lowerdir={self.folder}/etc:/etc"
        script = (
            f"hostname {self.name} && mount -t overlay -o {layers} overlay /etc"
            f" && mount --bind {self.etc} /etc/kubernetes && mount --bind {self.folder}/etc/kmsplugin /etc/kmsplugin"
            f" && mount --bind {self.lib} /var/lib"
            f" && mount -t tmpfs tmpfs /run && mkdir /run/kmsplugin && mount --bind {self.plugin.folder} /run/kmsplugin"
            ' && exec "$@"'
        )
        return [*unshare("--mount", "--uts"), "sh", "-c", script, "sh"]

    def run(self, *arguments, **options):
        return self.plugin.run(
            *arguments, within=self.inside, env={"KUBECONFIG": "", "HOME": str(self.folder)}, **options
        )

    def kubectl(self, *arguments):
        own = ("--kubeconfig", self.etc / "super-admin.conf", "--cache-dir", self.folder / "cache")
        return run(tool("kubectl"), *own, *arguments)

    def start_pod(self, name):
        program, *flags = yaml.safe_load((self.etc / f"manifests/{name}.yaml").read_text())["spec"]["containers"][0][
            "command"
        ]
        if name == "etcd":
            # The etcd here is older than kubeadm's, and lacks two of its flags.
            flags = [flag for flag in flags if not flag.startswith(("--feature-gates", "--watch-progress"))]
        if name in self.processes:
            self.processes[name].kill()
        self.processes[name] = Process([*self.inside, tool(program), *flags], self.folder / f"{name}.log")
        if name != "etcd":
            self.processes[name].wait_until(self._ready, "the apiserver was ready", seconds=120, pause=0.5)

    def kill(self):
        for process in (self.plugin, *self.processes.values()):
            process.kill()

    def _ready(self):
        with contextlib.suppress(AssertionError):
            return self.kubectl("get", "--raw", "/readyz")

    def _kubeadm(self, phase):
        run(tool("kubeadm"), "--rootfs", self.folder, "init", "phase", *phase.split(), "--config", "/kubeadm.yaml")
