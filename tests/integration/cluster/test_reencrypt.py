"""`reencrypt` against a real apiserver that limits, refuses and forgets."""

import contextlib
import fcntl
import json
import os
import pty
import signal
import struct
import subprocess
import termios
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.resources import EVERYTHING, Selection
from kmsplugin.tool.kube import discovery
from kmsplugin.tool.kube.client import ApiError, Kube
from kmsplugin.tool.kube.kubeconfig import KubeAccess
from kmsplugin.tool.kube.records import annotate, read_records
from tests.harness.kube import SECRETS
from tests.harness.plugin import COMMAND
from tests.harness.processes import ROOT, Process, wait_until
from tests.integration.cluster.test_apiserver import config_for


def numbered(count):
    return [f"secret-{number:04}" for number in range(count)]


def encrypted(etcd, namespace):
    return sum(value.startswith(b"k8s:enc:") for value in etcd.values(f"/registry/secrets/{namespace}/").values())


@pytest.mark.slow
def test_a_tenant_needs_only_a_role_in_the_namespace(daemon, etcd, new_apiserver):
    api = new_apiserver(config_for(daemon), "--watch-cache=false")
    api.add_namespace("team")
    for namespace in ("team", "default"):
        etcd.plant_secrets(numbered(3), namespace)
    api.kubectl("apply", "-n", "team", "-f", ROOT / "deploy/rbac-namespace.yaml")
    api.kubectl("create", "rolebinding", "own", "-n", "team", "--role=kmsplugin-reencrypt", "--user=tenant")
    api.kubectl("create", "role", "lister", "--verb=list", "--resource=secrets")
    api.kubectl("create", "rolebinding", "lister", "--role=lister", "--user=tenant")
    tenant = ("reencrypt", *api.kubeconfig("tenant"))

    denied = daemon.run(*tenant, code=1).stderr
    assert "right to list secrets across the cluster" in denied and "--namespace" in denied
    assert "right to patch secrets in namespace default" in daemon.run(*tenant, "-n", "default", code=1).stderr
    done = daemon.run(*tenant, "--namespace", "team")
    assert "Cannot see which key the apiservers have" in done.stderr
    assert (encrypted(etcd, "team"), encrypted(etcd, "default")) == (3, 0)
    assert "no resource secret;" in daemon.run(*tenant, "--resource", "secret", code=1).stderr
    assert "not namespaced" in daemon.run(*tenant, "-n", "team", "--resource", "nodes", code=1).stderr
    refused = daemon.run("rotate-keys", *api.kubeconfig("tenant"), "-n", "team", code=1).stderr
    assert "nothing was changed: cannot watch the apiservers" in refused
    assert "not waiting" in daemon.run(*tenant, "-n", "team", "--socket", daemon.folder / "absent").stderr


@pytest.mark.slow
def test_it_outlasts_throttling_expired_tokens_interrupts_and_vanishing_objects(daemon, etcd, new_apiserver):
    throttle = ("--enable-priority-and-fairness=false", "--max-mutating-requests-inflight=1")
    api = new_apiserver(config_for(daemon), "--watch-cache=false", *throttle)
    api.kubectl("apply", "-f", ROOT / "deploy/rbac-cluster.yaml")
    api.kubectl("create", "clusterrolebinding", "operator", "--clusterrole=kmsplugin-operator", "--user=operator")
    for namespace, count in (("busy", 12), ("slow", 30), ("many", 1100)):
        api.add_namespace(namespace)
        etcd.plant_secrets(numbered(count), namespace)

    daemon.run("reencrypt", *api.kubeconfig("operator"), "-n", "busy")
    assert encrypted(etcd, "busy") == 12
    requests = [line for line in api.request("GET", "/metrics").text.splitlines() if 'code="429"' in line]
    assert any('resource="secrets"' in line for line in requests)

    pages = discovery.pages(Kube(KubeAccess(api.kubeconfig()[1])), SECRETS.format("many"))
    items = next(pages)["items"]
    etcd.compact()
    items += [item for page in pages for item in page["items"]]
    assert [item["metadata"]["name"] for item in items] == numbered(1100)
    assert not any("data" in item for item in items)

    slow = [COMMAND, "reencrypt", "--config", daemon.config, *api.kubeconfig(), "-n", "slow", "--qps", "5"]
    first = Process([*slow, "--parallel", "1"], daemon.folder / "first.log")
    first.wait_until(lambda: encrypted(etcd, "slow"), "it began")
    first.signal(signal.SIGTERM)
    assert first.popen.wait(30) == 1 and "run the same command again" in first.tail()
    done, started = encrypted(etcd, "slow"), time.monotonic()
    second = Process([*slow, "--json"], daemon.folder / "second.log")
    second.wait_until(lambda: encrypted(etcd, "slow") > done, "it went on")
    etcd.ctl("del", "/registry/secrets/slow/secret-0029")
    assert second.popen.wait(60) == 0 and time.monotonic() - started > 30 / 5
    (row,) = json.loads("{" + second.tail().partition("{")[2])["resources"]
    assert (row["unchanged"], row["rewritten"], row["vanished"]) == (done, 29 - done, 1)


@pytest.mark.slow
def test_it_lists_what_it_could_not_rewrite_and_does_the_rest(daemon, etcd, new_apiserver):
    api = new_apiserver(config_for(daemon), "--watch-cache=false")
    etcd.plant_secrets(["frozen", "ordinary"])
    etcd.plant_secrets(["orphan"], "gone")
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["secrets"]}
    check = {"expression": "object.metadata.name != 'frozen'", "message": "it is frozen", "reason": "Forbidden"}
    policies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic"
    for path, spec in (
        (f"{policies}ies", {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]}),
        (f"{policies}ybindings", {"policyName": "freeze", "validationActions": ["Deny"]}),
    ):
        api.send("POST", path, {"metadata": {"name": "freeze"}, "spec": spec})
    wait_until(lambda: not api.request("PATCH", f"{SECRETS.format('default')}/frozen?dryRun=All", {}).ok)

    result = daemon.json("reencrypt", *api.kubeconfig(), code=1)
    problems = {failure["name"]: failure["problem"] for failure in result["failures"]}
    assert problems.keys() == {"default/frozen", "gone/orphan"} and "it is frozen" in problems["default/frozen"]
    assert result["resources"][0]["rewritten"] == encrypted(etcd, "default") == 1

    # One object that does not open fails every list, so the names must come from etcd.
    etcd.put("/registry/secrets/default/broken", b"k8s:enc:aescbc:v1:lost:" + bytes(32))
    etcd.plant_secrets(["late"])
    assert "try --etcd" in daemon.run("reencrypt", *api.kubeconfig(), code=1).stdout
    (row,) = daemon.json("reencrypt", *api.kubeconfig(), *etcd.flags, code=1)["resources"]
    assert (row["rewritten"], row["unchanged"], row["failed"]) == (1, 1, 3)

    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [COMMAND, "reencrypt", "--config", daemon.config, *api.kubeconfig(), *etcd.flags]
    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL)
    os.close(theirs)
    with os.fdopen(ours, "rb", 0) as terminal:
        assert b" objects/s]" in terminal.read(1 << 16)


def test_every_built_in_resource_is_looked_for_where_the_apiserver_stores_it(daemon, etcd, new_apiserver):
    api = new_apiserver(config_for(daemon))
    served = discovery.resolve(Kube(KubeAccess(api.kubeconfig()[1])), Selection((EVERYTHING,)))
    assert len(served) > 50
    assert all(layout.locate(f"{layout.folder_of(each.resource)}x").resource == each.resource for each in served)

    pod = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "c", "image": "i"}]}}
    backend = {"service": {"name": "s", "port": {"number": 80}}}
    bodies = {
        "nodes": {},
        "endpoints": {},
        "events": {"involvedObject": {"namespace": "default"}},
        "services": {"spec": {"ports": [{"port": 80}]}},
        "replicationcontrollers": {"spec": {"template": pod}},
        "ingresses.networking.k8s.io": {"spec": {"defaultBackend": backend}},
        "deployments.apps": {"spec": {"selector": {"matchLabels": {"a": "b"}}, "template": pod}},
        "poddisruptionbudgets.policy": {},
    }
    for each in served:
        if (body := bodies.get(str(each.resource))) is not None:
            api.send("POST", each.path("default" * each.namespaced), {"metadata": {"name": "sample"}, **body})
    chosen = [f"--resource={name}" for name in (*bodies, "events.events.k8s.io")]
    result = daemon.json("verify", *etcd.flags, *chosen, code=1)
    assert not result["unmatched"] and {row["resource"] for row in result["resources"]} == bodies.keys()
    places = {layout.locate(key.removeprefix("/registry/")).resource for key in etcd.values("/registry/")}
    assert places <= {each.resource for each in served} | layout.INTERNAL


@contextlib.contextmanager
def old_apiserver():
    """A stand-in, so that the suite needs no second Kubernetes release."""
    secrets = {"name": "secrets", "namespaced": True, "verbs": ["list", "patch"]}
    answer = {"gitVersion": "v1.28.9+k3s1", "groups": [], "resources": [secrets], "items": [], "metadata": {}}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_apiserver_older_than_1_29_stops_a_rotation_but_not_a_rewrite(daemon):
    kubeconfig, before = daemon.folder / "kubeconfig", daemon.keyring.read_bytes()
    assert "there is no such file" in daemon.run("reencrypt", "--kubeconfig", kubeconfig, code=2).stderr
    with old_apiserver() as url:
        clusters, contexts = [{"name": "c", "cluster": {"server": url}}], [{"name": "c", "context": {"cluster": "c"}}]
        kubeconfig.write_text(json.dumps({"clusters": clusters, "contexts": contexts, "current-context": "c"}))
        assert "is 1.28, and this needs 1.29" in daemon.run("rotate-keys", "--kubeconfig", kubeconfig, code=1).stderr
        assert "older than 1.29" in daemon.run("reencrypt", "--kubeconfig", kubeconfig).stderr
    assert daemon.keyring.read_bytes() == before


def test_a_change_that_names_an_old_version_is_sent_only_once(daemon, new_apiserver):
    api = new_apiserver(config_for(daemon))
    kube = Kube(KubeAccess(api.kubeconfig()[1]))
    annotate(kube, {})
    old = read_records(kube).version
    annotate(kube, {"note": "first"})
    with pytest.raises(ApiError, match="409"):
        annotate(kube, {"note": "second"}, unchanged_since=old)
    lines = api.request("GET", "/metrics").text.splitlines()
    conflicts = [line for line in lines if line.startswith('apiserver_request_total{code="409"') and "PATCH" in line]
    assert [line.split()[-1] for line in conflicts if 'resource="leases"' in line] == ["1"]
