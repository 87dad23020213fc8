"""Metrics and probes, and the alert rules that use them."""

import json
import math
import re
import socket
import time

import pytest
import requests

from kmsplugin.tool.checks.metrics import write_metrics
from kmsplugin.tool.checks.rows import Row
from tests.harness.plugin import refusal, save_secret
from tests.harness.processes import ROOT, Process, free_port, run, tool, wait_until


@pytest.fixture
def measured(plugin, transit, relay):
    save_secret(transit.token_file, transit.token(ttl="1h"))
    return plugin.configure(transit.backend(address=relay.url), metrics_address=f"127.0.0.1:{free_port()}").start()


def test_metrics_count_calls_and_take_no_label_from_a_request(measured, transit):
    wrapped, backend = measured.encrypt(uid="from-the-request"), f"vault:{transit.name}"
    measured.decrypt(wrapped)
    refusal(measured.decrypt, wrapped, key_id="from-the-request")
    values = measured.metrics()
    for code, method in (("OK", "Encrypt"), ("OK", "Decrypt"), ("NOT_FOUND", "Decrypt")):
        assert values["kmsplugin_calls_total", code, method] == 1
        assert values["kmsplugin_call_duration_seconds_count", code, method] == 1
    assert values["kmsplugin_backend_calls_total", backend, "wrap", "ok"] == 2
    assert values["kmsplugin_active_key_info", wrapped.key_id] == values["kmsplugin_state", "ok"] == 1
    assert values["kmsplugin_cache_hits_total",] == values["kmsplugin_cache_entries",] == 1
    assert 0 <= values["kmsplugin_active_key_age_seconds",] < 400
    assert 3000 < values["kmsplugin_credential_expiry_timestamp_seconds", backend] - time.time() <= 3600
    assert "from-the-request" not in measured.get("/metrics").text


def test_livez_never_depends_on_the_backend_and_readyz_follows_healthz(measured, relay, transit):
    relay.refuse()
    measured.wait_for_state("degraded")
    assert 3400 < measured.metrics()["kmsplugin_grace_left_seconds", f"vault:{transit.name}"] < 3600
    assert [measured.get(path).status_code for path in ("/livez", "/readyz", "/other")] == [200, 200, 404]
    measured.reload(outage_grace="0s")
    assert [measured.get(path).status_code for path in ("/livez", "/readyz")] == [200, 503]
    assert measured.metrics()["kmsplugin_state", "failed"] == 1


def test_a_taken_port_is_logged_and_a_reload_tries_again(plugin):
    with socket.create_server(("127.0.0.1", free_port())) as other:
        plugin.configure(metrics_address=f"127.0.0.1:{other.getsockname()[1]}").start("--init")
        assert "Address already in use" in plugin.logs("metrics")[0]["message"]
        assert "no metrics" in plugin.json("status")["warnings"][0]
    plugin.hang_up()
    assert plugin.get("/livez").ok and not plugin.json("status")["warnings"]


@pytest.fixture
def check_metrics(folder):
    (folder / "textfiles").mkdir()
    write_metrics(file := folder / "textfiles/kmsplugin.prom", [Row("secrets")], ok=True)
    return file


def test_the_docs_and_the_alerts_name_the_metrics_that_there_are(measured, check_metrics):
    served = set(re.findall(r"# TYPE (\w+)", measured.get("/metrics").text + check_metrics.read_text()))
    own = {name for name in served if not name.startswith("kmsplugin_process_")}
    assert set(re.findall(r"^\| `(kmsplugin_\w+)`", (ROOT / "docs/daemon.md").read_text(), re.M)) == own
    assert set(re.findall(r"kmsplugin_\w+", (ROOT / "deploy/alerts.yaml").read_text())) <= served


def test_the_alerts_fire_when_they_should():
    assert "SUCCESS" in run(tool("promtool"), "test", "rules", ROOT / "tests/integration/daemon/alerts.test.yaml")


def test_every_panel_of_the_dashboard_shows_a_number_from_a_real_prometheus(measured, relay, folder, check_metrics):
    targets = {"kmsplugin": measured.settings["metrics_address"], "node": f"127.0.0.1:{free_port()}"}
    jobs = [{"job_name": name, "static_configs": [{"targets": [target]}]} for name, target in targets.items()]
    textfiles = (
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={check_metrics.parent}",
    )
    exporter = [tool("prometheus-node-exporter"), *textfiles, f"--web.listen-address={targets['node']}"]
    (folder / "prometheus.json").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}))
    address = f"127.0.0.1:{free_port()}"
    flags = ("--config.file=prometheus.json", "--storage.tsdb.path=data", f"--web.listen-address={address}")
    panels = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]
    wrapped, session, shown = measured.encrypt(), requests.Session(), {}
    session.trust_env = False
    relay.refuse()  # One panel is empty unless a backend fails.
    measured.wait_for_state("degraded")

    def empty_panels():
        measured.decrypt(wrapped)
        for panel in panels:
            (target,) = panel["targets"]
            query = target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")
            reply = session.get(f"http://{address}/api/v1/query", params={"query": query}, timeout=10).json()
            for series in reply["data"]["result"]:
                assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= series["metric"].keys()
                if math.isfinite(value := float(series["value"][1])):
                    shown[panel["title"]] = value
        return [panel["title"] for panel in panels if panel["title"] not in shown]

    server = Process([tool("prometheus"), *flags], folder / "prometheus.log", cwd=folder)
    exporter = Process(exporter, folder / "exporter.log")
    try:
        server.wait_until(lambda: "ready to receive web requests" in server.log.read_text(), "it was ready")
        wait_until(lambda: not empty_panels(), empty_panels, pause=1)
    finally:
        server.kill()
        exporter.kill()
    assert [shown[title] for title in ("Daemons down", "Daemons not ok", "Key ids that write")] == [0, 1, 1]
