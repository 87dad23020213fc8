"""kubectl is the judge of every kubeconfig: the same cluster and the same user, or an error that names the field."""

import base64
import contextlib
import json
import os
import random
import re
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.kube.client import Kube
from kmsplugin.tool.kube.kubeconfig import KubeAccess
from tests.harness.kubeadm import own_network
from tests.harness.pki import Authority
from tests.harness.processes import run, tool
from tests.integration.cluster.test_apiserver import config_for
from tests.integration.differential.cases import SCALE, WINDOWS

PLUGIN = """
import json, os, sys
info = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
server = info["spec"].get("cluster", {}).get("server", "")
status = {"token": "-".join(["exec", *sys.argv[1:], os.environ.get("OWN", ""), server])}
if "cert" in sys.argv:
    ends = {"clientCertificateData": ".crt", "clientKeyData": ".key"}
    status = {name: open(os.environ["PAIR"] + end).read() for name, end in ends.items()}
print(json.dumps({"apiVersion": info["apiVersion"], "kind": "ExecCredential", "status": status}))
sys.exit("fail" in sys.argv)
"""


class Mirror(BaseHTTPRequestHandler):
    """Answers with who it is, and who the client said that it was."""

    def do_GET(self):
        cert = self.connection.getpeercert() if isinstance(self.connection, ssl.SSLSocket) else None
        told = sorted((k.lower(), v) for k, v in self.headers.items() if k.lower().startswith(("author", "imperson")))
        self.server.heard.append((self.server.name, self.path.partition("?")[0], cert and cert["subject"], told))
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    def do_CONNECT(self):
        self.server.heard.append((self.server.name, self.path, self.headers["Proxy-Authorization"]))
        self.send_error(502)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mirror(name, heard, ca=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.name, server.heard, server.handle_error = name, heard, lambda *_: None
        if ca:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ca.file)
            context.verify_mode, context.verify_flags = ssl.CERT_OPTIONAL, ssl.VERIFY_X509_PARTIAL_CHAIN
            context.load_cert_chain(*ca.issue(name))
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http{'s' * bool(ca)}://127.0.0.1:{server.server_port}"
        server.shutdown()


def both(heard, folder, explicit=None, context=None):
    """What the servers heard from kubectl and from us, and our error if there was one."""
    flags = [*(["--kubeconfig", explicit] if explicit else []), *(["--context", context] if context else [])]
    heard.clear()
    # With no server named, kubectl would try localhost:8080, which is not ours. This one does not exist.
    env = os.environ | {"KUBERNETES_MASTER": "http://127.0.0.1:0"}
    command = [tool("kubectl"), *flags, "--cache-dir", folder / "cache", "--request-timeout=5s", "get", "--raw", "/x"]
    said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=env).stderr.decode()[-300:]
    theirs, error = heard[-1:], ""
    heard.clear()
    try:
        kube = Kube(KubeAccess(explicit, context))
        kube.at(kube.server).get("/x")  # Which does not pause and try again.
    except KmsError as problem:
        error = str(problem)
    return theirs, heard[-1:], error or said


def generate(dice, folder, servers, ca):
    def data(path):
        return base64.b64encode(path.read_bytes()).decode()

    cert, key = ca.folder / "user.crt", ca.folder / "user.key"
    trust = [
        *[{"certificate-authority": "../ca.crt"}, {"certificate-authority": str(ca.file)}] * 4,
        *[{"certificate-authority-data": data(ca.file)}, {"insecure-skip-tls-verify": True}] * 4,
        {"certificate-authority": "../ca.crt", "tls-server-name": "localhost", "disable-compression": True, "own": 1},
        {"certificate-authority": "../ca.crt", "tls-server-name": "another"},
        {"certificate-authority": "../ca.crt", "insecure-skip-tls-verify": True},
        {"certificate-authority": "../ca.crt", "certificate-authority-data": data(ca.file)},
        {"certificate-authority": "../root.crt"},
        {"certificate-authority": "absent"},
    ]
    beta = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "../plugin"}
    v1 = beta | {"apiVersion": "client.authentication.k8s.io/v1"}
    logins = [
        *({"token": token} for token in ("own", "0809", "12", "y")),
        *({"tokenFile": name} for name in ("token", "../token", "absent")),
        {"client-certificate": "../user.crt", "client-key": str(key)},
        {"client-certificate-data": data(cert), "client-key-data": data(key)},
        {"client-certificate-data": data(cert), "client-key": "../ca.key"},
        {"client-certificate": str(cert)},
        {"username": "name", "password": "pass:wörd"},
        {"exec": beta | {"args": None, "env": None}},
        {"exec": beta | {"args": ["a", "b"], "env": [{"name": "OWN", "value": "v"}], "provideClusterInfo": True}},
        {
            "exec": v1
            | {"interactiveMode": "Never", "args": ["cert"], "env": [{"name": "PAIR", "value": str(cert)[:-4]}]}
        },
        *({"exec": each} for each in (v1, beta | {"args": ["fail"]}, beta | {"command": "absent-plugin"})),
    ]
    extras = [
        *[{}] * 8,
        {"as": "team"},
        {"as": "tëam", "as-uid": "7", "as-groups": ["a", "b,c"], "as-user-extra": {"x.io/Scope": ["1", "2"]}},
        {"as-groups": ["a"]},
    ]

    def named(kind, make):
        names = dice.sample(["a", "b", "0809"], dice.choice([2, 3, 3, 3])) + ["a"] * (dice.random() < 0.01)
        return [{"name": name, kind: make()} for name in names]

    def user():
        return dice.choice(logins) | (dice.choice(logins) if dice.random() < 0.2 else {}) | dice.choice(extras)

    paths = []
    for name in ("one", "two", "three")[: dice.randint(1, 3)]:
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "token").write_text(f"token-of-{name}\n")
        config = {
            "clusters": named("cluster", lambda: {"server": dice.choice(servers)} | dice.choice(trust)),
            "users": named("user", user),
            "contexts": named("context", lambda: {"cluster": dice.choice("ab"), "user": dice.choice("ab")}),
            "current-context": dice.choice(["a", "a", "b", "b", "0809", "", None]),
        } | dice.choice([{"apiVersion": "v1", "kind": "Config", "preferences": {}}] * 3 + [{}])
        text = dice.choice([yaml.safe_dump(config), json.dumps(config, indent="\t")])
        text = re.sub(r"(?m): (0809|y)$", r': "\1"', text) if dice.random() < 0.95 else text
        text = text.replace("true", '"true"').replace("'12'", "12") if dice.random() < 0.03 else text
        save = dice.choice([str.encode] * 9 + [*WINDOWS.values(), lambda _: b""])
        paths.append(folder / name / "config")
        paths[-1].write_bytes(save(text))
    listed = [*map(str, paths), *dice.choice([[], [], [""], [str(folder / "absent")]])]
    dice.shuffle(listed)
    return listed, dice.choice([None] * 4 + paths[:1]), dice.choice([None] * 6 + ["a", "b", "unknown"])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_we_reach_the_cluster_that_kubectl_reaches_as_the_same_user(folder, monkeypatch, seed):
    ca, heard, dice = Authority(folder, parent=Authority(folder, "root")), [], random.Random(seed)
    ca.issue("user")
    (folder / "token").write_text("  shared-token\r\n")
    (folder / "plugin").write_text(f"#!{sys.executable} -IS{PLUGIN}")
    (folder / "plugin").chmod(0o700)
    reached, disagreements = 0, []
    with mirror("A", heard, ca) as one, mirror("B", heard, ca) as two, mirror("plain", heard) as plain:
        for _ in range(80 * SCALE):
            listed, explicit, context = generate(dice, folder, [one, two, one, f"{two}/", plain], ca)
            monkeypatch.setenv("KUBECONFIG", os.pathsep.join(listed))
            theirs, ours, error = both(heard, folder, explicit, context)
            reached += bool(ours)
            if ours != theirs:
                disagreements.append((theirs, ours, error))
            assert ours or re.search("context|cluster|user|certificate|client-key|token|exec|as-", error), error
    assert not disagreements and reached > 20 * SCALE


@pytest.mark.slow
def test_a_proxy_is_used_only_where_kubectl_uses_it(folder, monkeypatch):
    heard, file = [], folder / "config"
    with own_network(), mirror("proxy", heard) as proxy:
        # Nothing listens at these addresses, which are this namespace's own. The question is whether the proxy hears.
        run(tool("ip"), "address", "add", "192.0.2.7/32", "dev", "lo")
        exempt = ["", "*", "192.0.2.7", "192.0.2.0/24", "192.0.2.7:6443", "192.0.2.7:1", "a, 192.0.2.8", "2.7"]
        cases = [(host, "HTTPS_PROXY", "", {}) for host in ("127.0.0.1", "127.0.0.9", "localhost", "[::1]")]
        cases += [("192.0.2.7", "HTTPS_PROXY", each, {}) for each in exempt]
        cases += [("192.0.2.7", name, "", {}) for name in ("https_proxy", "HTTP_PROXY")]
        cases += [("127.0.0.1", "OTHER", "*", {"proxy-url": proxy.replace("//", "//name:p%40ss@")})]
        proxied = 0
        for host, variable, no_proxy, more in cases:
            for name in ("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "no_proxy"):
                monkeypatch.delenv(name, raising=False)
            monkeypatch.setenv(variable, proxy.removeprefix("http://") if no_proxy == "2.7" else proxy)
            monkeypatch.setenv("NO_PROXY", no_proxy)
            config = {
                "clusters": [{"name": "c", "cluster": {"server": f"https://{host}:6443", **more}}],
                "users": [{"name": "u", "user": {"token": "t"}}],
                "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            }
            file.write_text(json.dumps(config))
            theirs, ours, error = both(heard, folder, file, "c")
            assert ours == theirs and ("through the proxy 127.0.0.1" in error) == bool(ours), (host, variable, no_proxy)
            assert "p%40ss" not in error
            proxied += bool(ours)
    assert proxied == 6


@pytest.mark.slow
def test_a_rewrite_goes_to_the_first_files_cluster_as_its_user(daemon, new_apiserver, folder):
    api, heard = new_apiserver(config_for(daemon)), []
    api.add_secret("one")
    ours = json.loads(api.kubeconfig()[1].read_text())
    with mirror("another cluster", heard) as other:
        theirs = json.dumps(ours).replace("test", "other").replace(api.url, other)
        (folder / "other").write_text(theirs)
        env = {"KUBECONFIG": f"{api.kubeconfig()[1]}:{folder / 'other'}", "HTTPS_PROXY": other, "NO_PROXY": ""}
        assert daemon.json("reencrypt", env=env)["resources"][0]["objects"] == 1 and not heard
    assert "--context 'typo' is not in" in daemon.run("reencrypt", "--context", "typo", env=env, code=2).stderr
    ours["users"][0]["user"]["as"] = "team"
    (folder / "team").write_text(json.dumps(ours))
    assert "right to list secrets" in daemon.run("reencrypt", "--kubeconfig", folder / "team", code=1).stderr
