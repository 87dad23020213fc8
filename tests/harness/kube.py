"""Real etcd, with mutual TLS, and real kube-apiservers."""

import base64
import contextlib
import functools
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import requests
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from kmsplugin.tool.rpc import etcd_pb2, stored_pb2
from tests.harness.pki import Authority
from tests.harness.plugin import DEK
from tests.harness.processes import Process, find, free_port, oldest_apiserver, run, tool, unshare, wait_until

USERS = {"admin": "system:masters", "auditor": "kmsplugin:checkers", "operator": "staff", "tenant": "staff"}
SECRETS = "/api/v1/namespaces/{}/secrets"
CONFIGMAPS = "/api/v1/namespaces/default/configmaps"
TOKENS = "/apis/example.com/v1/namespaces/default/tokens"


class Etcd:
    def __init__(self, folder, snapshot=None, beside=None, flags=(), joins=False, env=None, learner=False):
        """An apiserver has one certificate for all of its etcds, so a second one goes `beside` the first.

        One that `joins` is a further member of that one's cluster.
        """
        folder.mkdir()
        self.folder = folder
        # Its CA file holds only an intermediate CA, which etcdctl and kubectl take, so every test shows that we do.
        self.root_ca = beside.root_ca if beside else Authority(folder, "root")
        self.ca = beside.ca if beside else Authority(folder, parent=self.root_ca)
        self.cert, self.key = (beside.cert, beside.key) if beside else self.ca.issue("etcd")
        self.chain = folder / "chain.crt"
        self.chain.write_text(self.ca.file.read_text() + self.root_ca.file.read_text())
        self.url, peer = f"https://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self.flags = ("--etcd", self.url, "--cacert", self.ca.file, "--cert", self.cert, "--key", self.key)
        self.env = {
            "ETCDCTL_API": "3",
            "ETCDCTL_ENDPOINTS": self.url,
            "ETCDCTL_CACERT": str(self.ca.file),
            "ETCDCTL_CERT": str(self.cert),
            "ETCDCTL_KEY": str(self.key),
        }
        member = (f"--data-dir={folder / 'data'}", f"--initial-advertise-peer-urls={peer}")
        member += (f"--initial-cluster=default={peer}",)
        if joins:
            added = beside.ctl("member", "add", folder.name, f"--peer-urls={peer}", f"--learner={learner}")
            members = re.search(r'ETCD_INITIAL_CLUSTER="(.*)"', added)[1]
            member += (f"--name={folder.name}", f"--initial-cluster={members}", "--initial-cluster-state=existing")
        self._member, self._environment = member, env
        self._command = [
            *(tool("etcd"), *member, *flags, f"--listen-peer-urls={peer}", "--client-cert-auth", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"),
            *(f"--cert-file={self.cert}", f"--key-file={self.key}", f"--trusted-ca-file={self.ca.file}"),
        ]
        self._start(snapshot)

    def restore(self, snapshot):
        """At the same address."""
        self.process.kill()
        self.process.log.unlink()
        shutil.rmtree(self.folder / "data")
        self._start(snapshot)

    def _start(self, snapshot):
        if snapshot:
            run(find("etcdutl") or tool("etcdctl"), "snapshot", "restore", snapshot, *self._member, env=self.env)
        self.process = Process(self._command, self.folder / "etcd.log", self._environment)
        self.process.wait_until(lambda: "ready to serve client requests" in self.process.log.read_text(), "etcd served")

    @functools.cached_property
    def _put(self):
        credentials = grpc.ssl_channel_credentials(*(path.read_bytes() for path in (self.chain, self.key, self.cert)))
        channel = grpc.secure_channel(self.url.removeprefix("https://"), credentials, [("grpc.enable_http_proxy", 0)])
        return channel.unary_unary("/etcdserverpb.KV/Put")

    def ctl(self, *arguments):
        return run(tool("etcdctl"), *arguments, env=self.env)

    def values(self, prefix):
        pairs = json.loads(self.ctl("get", "--prefix", prefix, "-w", "json")).get("kvs", [])
        return {base64.b64decode(pair["key"]).decode(): base64.b64decode(pair.get("value", "")) for pair in pairs}

    def put(self, key, value):
        # A PutRequest has the key and the value as fields 1 and 2, as a RangeRequest has its two ends.
        self._put(etcd_pb2.RangeRequest(key=key.encode(), range_end=value).SerializeToString(), timeout=30)

    def store(self, key, wrapped, content=b"content", provider="kmsplugin", **changes):
        self.put(key, stored_value(key, wrapped, content, provider, **changes))

    def plant_secrets(self, names, namespace="default"):
        """Stores Secrets in plaintext behind the apiserver's back, as if from before encryption was on."""

        def plant(name):
            data = {"value": base64.b64encode(content(name).encode()).decode()}
            metadata = {"name": name, "namespace": namespace, "uid": f"uid-{name}"}
            secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data, "type": "Opaque"}
            self.put(f"/registry/secrets/{namespace}/{name}", json.dumps(secret).encode())

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(plant, names))

    def metric(self, name):
        with requests.Session() as session:
            session.trust_env = False
            text = session.get(f"{self.url}/metrics", verify=self.chain, cert=(self.cert, self.key), timeout=30).text
        return next(float(line.split()[1]) for line in text.splitlines() if line.startswith(f"{name} "))

    def compact(self):
        revision = json.loads(self.ctl("put", "/elsewhere", "x", "-w", "json"))["header"]["revision"]
        self.ctl("compact", revision)


class ApiServer:
    def __init__(self, folder, etcd, encryption_config, *flags, host=None, oldest=False):
        """An apiserver's identity is its host name, so each of several needs its own `host`."""
        folder.mkdir()
        self.folder, self.etcd, self.port, self.host = folder, etcd, free_port(), host
        self.url = f"https://127.0.0.1:{self.port}"
        self.encryption_config = folder / "encryption.yaml"
        self.encryption_config.write_text(encryption_config)
        users = "".join(f"{user}-token,{user},{user},{group}\n" for user, group in USERS.items())
        (folder / "tokens.csv").write_text(users)
        self.command = [
            *(_with_host_name(host) if host else ()),
            oldest_apiserver() if oldest else tool("kube-apiserver"),
            *(f"--etcd-servers={etcd.url}", f"--etcd-cafile={etcd.ca.file}"),
            *(f"--etcd-certfile={etcd.cert}", f"--etcd-keyfile={etcd.key}"),
            *(f"--tls-cert-file={etcd.cert}", f"--tls-private-key-file={etcd.key}", f"--secure-port={self.port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--token-auth-file={folder / 'tokens.csv'}", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={etcd.cert}", f"--service-account-signing-key-file={etcd.key}"),
            *("--service-account-issuer=https://127.0.0.1", "--service-cluster-ip-range=10.96.0.0/24"),
            f"--encryption-provider-config={self.encryption_config}",
            *flags,
        ]
        self.session = requests.Session()
        self.session.trust_env, self.session.verify = False, str(etcd.chain)
        self.session.headers["Authorization"] = "Bearer admin-token"
        self.process = None

    def start(self, encryption_config=None, ready=True):
        """Kills it first, if it runs."""
        self.kill()
        if encryption_config:
            self.encryption_config.write_text(encryption_config)
        # Memory is cheaper here than the time that collecting garbage takes.
        self.process = Process(self.command, self.folder / "apiserver.log", {"GOGC": "400"})
        self.process.wait_until(self.ready if ready else self._serves, "the apiserver was up", seconds=120, pause=0.25)
        wait_until(lambda: self.request("GET", "/api/v1/namespaces/default").ok, "the default namespace")
        return self

    def kill(self):
        if self.process:
            self.process.kill()

    def ready(self):
        with contextlib.suppress(requests.ConnectionError, requests.Timeout):
            return self.request("GET", "/readyz").ok

    def _serves(self):
        with contextlib.suppress(requests.ConnectionError, requests.Timeout):
            return self.request("GET", "/livez").ok

    def request(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        return self.session.request(method, self.url + path, json=body, headers={"Content-Type": kind}, timeout=60)

    def send(self, method, path, body=None):
        reply = self.request(method, path, body)
        assert reply.ok, f"{method} {path}: {reply.text}"
        return reply.json()

    def kubeconfig(self, user="admin", server=None):
        path = self.folder / f"{user}.kubeconfig"
        cluster = {"server": server or self.url, "certificate-authority": str(self.etcd.ca.file)}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": f"{user}-token"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        path.write_text(json.dumps(document))
        return "--kubeconfig", path

    def kubectl(self, *arguments, **options):
        return run(tool("kubectl"), *self.kubeconfig(), "--cache-dir", self.folder / "cache", *arguments, **options)

    def add_namespace(self, name):
        self.send("POST", "/api/v1/namespaces", {"metadata": {"name": name}})

    def add_secret(self, name, namespace="default", metadata=None, **fields):
        body = {"metadata": {"name": name, **(metadata or {})}, "stringData": {"value": content(name)}, **fields}
        return self.send("POST", SECRETS.format(namespace), body)

    def add_configmap(self, name):
        return self.send("POST", CONFIGMAPS, {"metadata": {"name": name}, "data": {"value": content(name)}})

    def add_secrets(self, names, namespace="default"):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: self.add_secret(name, namespace), names))

    def secrets(self, namespace="default"):
        items = self.send("GET", SECRETS.format(namespace))["items"]
        return {item["metadata"]["name"]: base64.b64decode(item["data"]["value"]).decode() for item in items}

    def add_token_crd(self):
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": "example.com",
            "scope": "Namespaced",
            "names": {"plural": "tokens", "kind": "Token"},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        }
        body = {"metadata": {"name": "tokens.example.com", "labels": {"encrypt": "yes"}}, "spec": spec}
        self.send("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body)
        wait_until(lambda: self.request("GET", TOKENS).ok, "the CRD")

    def add_token(self, name):
        body = {"apiVersion": "example.com/v1", "kind": "Token", "metadata": {"name": name}, "value": content(name)}
        return self.send("POST", TOKENS, body)

    def wait_for_key(self, key_id):
        """Writes until etcd shows the key id. Asking /readyz has the apiserver poll Status sooner."""

        def written():
            self.ready()
            name = self.send("POST", SECRETS.format("kube-system"), {"metadata": {"generateName": "probe-"}})
            key = f"/registry/secrets/kube-system/{name['metadata']['name']}"
            return b"\x12" + bytes([len(key_id)]) + key_id.encode() in self.etcd.values(key)[key]

        wait_until(written, f"a write under {key_id}", seconds=90, pause=1)


def stored_value(key, wrapped, content=b"content", provider="kmsplugin", **changes):
    """What an apiserver would store under `key`, had it been given `wrapped` for the harness's DEK."""
    info, nonce = os.urandom(32), os.urandom(12)
    data = info + nonce + AESGCM(HKDFExpand(SHA256(), 32, info).derive(DEK)).encrypt(nonce, content, key.encode())
    fields = {"key_id": wrapped.key_id, "wrapped_dek": wrapped.ciphertext, "annotations": wrapped.annotations}
    record = stored_pb2.EncryptedObject(data=data, dek_type=1, **fields | changes)
    return f"k8s:enc:kms:v2:{provider}:".encode() + record.SerializeToString()


def content(name):
    return f"the-plain-content-of-{name}"


def contents(*names):
    return {name: content(name) for name in names}


def _with_host_name(host):
    return [*unshare("--uts"), "sh", "-c", f'hostname {host} && exec "$@"', "sh"]
