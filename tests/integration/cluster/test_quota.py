"""A rewrite knows etcd's quota even where the client port does not show it, as under k3s."""

import pytest

from kmsplugin.tool.etcd.client import Etcd
from kmsplugin.tool.etcd.dialer import Dialer, EtcdLogin
from tests.harness.kubeadm import own_network
from tests.harness.processes import Process, tool


@pytest.mark.parametrize(
    ("flags", "quota"), [((), 2 << 30), (("--listen-metrics-urls=http://127.0.0.1:2381",), 1 << 26)]
)
def test_the_quota_comes_from_the_metrics_port_or_is_etcds_default(folder, monkeypatch, flags, quota):
    # This etcd always serves metrics on its client port, so that one answer is withheld.
    metrics = Dialer.metrics
    monkeypatch.setattr(Dialer, "metrics", lambda dialer, port=None: metrics(dialer, port) if port else "")
    urls = [f"--{kind}-client-urls=unix://client:0" for kind in ("listen", "advertise")]
    with own_network():
        command = [tool("etcd"), f"--quota-backend-bytes={1 << 26}", *urls, *flags]
        server = Process(command, folder / "etcd.log", cwd=folder)
        try:
            server.wait_until(lambda: "ready to serve client" in server.log.read_text(), "etcd served")
            etcd = Etcd(f"unix://{folder}/client:0", EtcdLogin(), "/registry")
            # gRPC's threads are outside this network namespace, so the connection is made over a file.
            etcd._dialer = Dialer("http://127.0.0.1:2379", EtcdLogin())
            assert etcd.quota == quota
        finally:
            server.kill()
