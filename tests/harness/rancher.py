"""Stands in for k3s and RKE2, which are not packaged here. It lays out their files, and runs a real apiserver."""

import shutil
from pathlib import Path

import yaml

from tests.harness.processes import Process, tool


class Rancher:
    """Turns a prepared kubeadm node into a server of k3s on SQLite, or of RKE2, with a data folder of its own."""

    def __init__(self, node, name, own_file=None):
        self.node, self.name = node, name
        self.config, self.server = node.folder / "etc/rancher" / name, node.folder / "data/server"
        self.pod = yaml.safe_load(node.manifest.read_text())
        node.manifest.unlink()
        for folder in (self.config, *(self.server / each for each in ("tls", "cred", "db/etcd"))):
            folder.mkdir(parents=True)
        (self.server / "db/etcd/name").write_text(node.name)
        (self.config / "config.yaml").write_text(f"data-dir: {self.server.parent}\nkube-apiserver-arg: [v=1]\n")
        shutil.copy(node.etc / "super-admin.conf", self.config / f"{name}.yaml")
        if own_file:
            (self.server / "cred/encryption-config.json").write_text(own_file)

    def start_store(self):
        if self.name == "rke2":
            return self.node.start_pod("etcd")
        # In place of kine, an etcd answers on its socket. etcd wants a port in the socket's name.
        urls = [f"--{kind}-client-urls=unix://kine.sock:0" for kind in ("listen", "advertise")]
        command = [tool("etcd"), "--unsafe-no-fsync", *urls]
        self.node.processes["etcd"] = Process(command, self.node.folder / "etcd.log", cwd=self.server)
        (self.server / "kine.sock").symlink_to("kine.sock:0")
        return None

    def restart(self):
        """As `systemctl restart` of its unit."""
        node, options = self.node, {}
        for path in (self.config / "config.yaml", *sorted(self.config.glob("config.yaml.d/*"))):
            for name, value in yaml.safe_load(path.read_text()).items():
                options[name.rstrip("+")] = options.get(name[:-1], []) + value if name.endswith("+") else value
        flags = dict(word[2:].split("=", 1) for word in self.pod["spec"]["containers"][0]["command"][1:])
        if (own := self.server / "cred/encryption-config.json").exists():
            flags["encryption-provider-config"] = str(own)
        flags |= dict(each.split("=") for each in options["kube-apiserver-arg"])
        command = self._k3s(flags) if self.name == "k3s" else self._rke2(flags, options)
        if old := node.processes.get("kube-apiserver"):
            old.kill()
        process = node.processes["kube-apiserver"] = Process([*node.inside, *command], node.folder / "api.log")
        process.wait_until(node.ready, "the apiserver was ready", seconds=120, pause=0.5)

    def _k3s(self, flags):
        if not (program := self.node.folder / "k3s-server").exists():
            program.symlink_to(tool("kube-apiserver"))
        flags = {name: value for name, value in flags.items() if not name.startswith("etcd-")}
        return [program, f"--etcd-servers=unix://{self.server}/kine.sock", *_words(flags)]

    def _rke2(self, flags, options):
        mounts = [(str(self.server),) * 2, ("/etc/kubernetes/pki",) * 2]
        mounts += [each.split(":")[:2] for each in options.get("kube-apiserver-extra-mount", ())]
        # RKE2 mounts on its own each file of the node that a flag names.
        file = flags["encryption-provider-config"]
        if Path(file).is_file() or (self.node.folder / file.lstrip("/")).is_file():
            mounts.append((file, file))
        container = {
            "command": ["kube-apiserver"],
            "args": _words(flags),
            "volumeMounts": [{"name": f"v{n}", "mountPath": inside} for n, (_, inside) in enumerate(mounts)],
        }
        volumes = [{"name": f"v{n}", "hostPath": {"path": host}} for n, (host, _) in enumerate(mounts)]
        (manifests := self.server.with_name("agent") / "pod-manifests").mkdir(parents=True, exist_ok=True)
        pod = {**self.pod, "spec": {"containers": [container], "volumes": volumes}}
        (manifests / "kube-apiserver.yaml").write_text(yaml.safe_dump(pod))
        for host, inside in mounts:
            if host != inside:
                (self.node.folder / inside.lstrip("/")).mkdir(exist_ok=True)
        script = "".join(f"mount --bind {host} {inside}; " for host, inside in mounts)
        return ["sh", "-ec", script + 'exec "$@"', "sh", tool("kube-apiserver"), *_words(flags)]


def _words(flags):
    return [f"--{name}={value}" for name, value in flags.items()]
