import base64
import contextlib
import itertools
import json
import threading

import pytest
import requests

from tests.harness.kubeadm import KubeadmNode, own_network
from tests.harness.plugin import COMMAND
from tests.harness.processes import run, tool, wait_until

FILE = "/etc/kubernetes/enc/encryption.yaml"
OLD_KEY = base64.b64encode(b"an old key of thirty-two bytes..").decode()


def old_file(kind="aescbc", resources=("secrets", "configmaps")):
    providers = [{kind: {"keys": [{"name": "old", "secret": OLD_KEY}]}}, {"identity": {}}]
    rules = [{"resources": list(resources), "providers": providers}]
    return json.dumps(
        {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": rules}
    )


class Cluster:
    """kubeadm nodes that share the first one's etcd."""

    def __init__(self, new_folder):
        self.nodes, self._new_folder = [], new_folder

    def prepare(self, oldest=False):
        """A node with its certificates, and nothing running."""
        first = self.nodes[0] if self.nodes else None
        self.nodes.append(node := KubeadmNode(self._new_folder("node"), len(self.nodes) + 1, first, oldest=oldest))
        return node

    def add(self, file=None, oldest=False, key="shared"):
        """`key` is "shared" with the first node, its "own", or None for no daemon."""
        node = self.prepare(oldest)
        if file:
            (node.etc / "enc/encryption.yaml").write_text(file)
            node.render({"encryption-provider-config": FILE}, ["/etc/kubernetes/enc"])
        self.start_pods(node)
        if key:
            self.start_daemon(node, key)
        return node

    def add_encrypted(self, *backends, reloads=False, **settings):
        """A node that has used kmsplugin from its first start. With no backend, it has the first node's keyring."""
        node = self.prepare()
        node.plugin.configure(*backends, **settings)
        if backends:
            node.plugin.start(command=(*node.inside, COMMAND))
        else:
            self.start_daemon(node)
        (node.etc / "enc/encryption.yaml").write_text(node.run("encryption-config").stdout)
        flags = {"encryption-provider-config-automatic-reload": "true"} if reloads else {}
        node.render({"encryption-provider-config": FILE, **flags}, ["/etc/kubernetes/enc", "/run/kmsplugin"])
        self.start_pods(node)
        return node

    def start_pods(self, node):
        if node.first is node:
            node.start_pod("etcd")
        node.start_pod("kube-apiserver")
        node.watch_manifest()
        if node.first is node:
            node.upload_config()
        wait_until(lambda: node.address in node.kubectl("get", "endpointslice", "kubernetes", "-o", "json"))
        wait_until(lambda: node.name in node.kubectl("get", "lease", "-n", "kube-system", "--show-labels"))

    def start_daemon(self, node, key="shared"):
        if key == "shared" and node.first is not node:
            node.run("key", "import", input=node.first.run("key", "export").stdout)
        node.plugin.start("--init", command=(*node.inside, COMMAND))

    def stored(self, resource="secrets", name="one"):
        pki = self.nodes[0].etc / "pki/etcd"
        login = (f"--cacert={pki}/ca.crt", f"--cert={pki}/peer.crt", f"--key={pki}/peer.key")
        key = f"/registry/{resource}/default/{name}"
        found = run(tool("etcdctl"), *login, "--endpoints=https://127.0.0.1:2379", "get", key, "-w", "json")
        return base64.b64decode(json.loads(found)["kvs"][0]["value"])

    @contextlib.contextmanager
    def traffic(self):
        """Writes a Secret through each apiserver in turn, and reads it through all. No request may fail."""
        nodes, done, failures, names = list(self.nodes), threading.Event(), [], []
        session = self.session()

        def work():
            for number, writer in enumerate(itertools.cycle(nodes)):
                if done.wait(0.5):
                    return
                names.append(name := f"load-{id(names)}-{number}")
                asked = [("POST", writer, "", {"metadata": {"name": name}, "stringData": {"value": name}})]
                asked += [("GET", node, f"/{each}", None) for node in nodes for each in (name, names[number // 2])]
                for method, node, path, body in asked:
                    url = f"https://{node.address}:6443/api/v1/namespaces/default/secrets{path}"
                    try:
                        session.request(method, url, json=body, timeout=30).raise_for_status()
                    except requests.RequestException as error:
                        failures.append(f"{method} through {node.name}: {error}")

        thread = threading.Thread(target=work)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
        print(f"{len(names) * (1 + 2 * len(nodes))} requests through {len(nodes)} apiservers, {len(failures)} failed")
        assert names and not failures, failures[:5]

    def session(self):
        first, session = self.nodes[0], requests.Session()
        user = json.loads(first.kubectl("config", "view", "--raw", "-o", "json"))["users"][0]["user"]
        pair = b"".join(base64.b64decode(user[f"client-{part}-data"]) for part in ("certificate", "key"))
        (first.folder / "admin.pem").write_bytes(pair)
        session.trust_env, session.verify, session.cert = (
            False,
            first.etc / "pki/ca.crt",
            str(first.folder / "admin.pem"),
        )
        return session


@pytest.fixture
def cluster(new_folder):
    with own_network():
        yield (made := Cluster(new_folder))
        for node in made.nodes:
            node.kill()
