"""What users feel: the time from an apiserver's start until it has listed every Secret."""

import contextlib
import http.client
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import requests

from bench.daemon import NEAR_ROUND_TRIP
from bench.measure import Scores, beside, seconds
from tests.harness.kube import ApiServer, Etcd
from tests.harness.plugin import DEK, Plugin
from tests.harness.processes import Process, wait_until
from tests.harness.providers import document, kms
from tests.harness.relay import Relay
from tests.harness.vault import TransitKey, Vault

SECRETS, DEKS, RUNS = 10000, 200, 5
_FOLDER = "/registry/secrets/default/"
_PLAINTEXT = document(("secrets", {"identity": {}}))


class StartupBench:
    """The floor is the same start with a plugin that does no work, plus the requests that must reach Vault."""

    def __init__(self, folder: Path, scores: Scores, stack: contextlib.ExitStack) -> None:
        self._folder, self._scores, self._stack = folder, scores, stack
        vault = Vault(folder / "vault")
        stack.callback(vault.process.kill)
        self._relay = Relay(vault.port, round_trip=NEAR_ROUND_TRIP)
        backend = TransitKey(vault).backend(address=self._relay.url)
        self._node = Plugin(folder / "node").configure(backend, refresh_interval=None)
        stack.callback(self._node.kill)
        idle = Process([sys.executable, "-m", "bench.idle", folder / "idle.sock", DEK.hex()], folder / "idle.log")
        stack.callback(idle.kill)

    def run(self) -> None:
        plain = self._new_apiserver("plain")
        template = self._stored_secret(plain)
        self._fill(plain.etcd, template, None)
        direct, with_hierarchy = self._new_apiserver("direct"), self._new_apiserver("hierarchy")
        for api, hierarchy in ((direct, False), (with_hierarchy, True)):
            self._node.configure(key_hierarchy=hierarchy).restart()
            self._fill(api.etcd, template, [self._node.encrypt() for _ in range(DEKS)])
        ours = document(("secrets", kms("kmsplugin", self._node.socket)))
        idle = document(("secrets", kms("kmsplugin", self._folder / "idle.sock")))

        times: dict[str, list[float]] = {name: [] for name in ("plain", "idle", "hierarchy", "cold", "warm")}
        for _ in range(RUNS):  # In turns, so that a noisy moment falls on all of them.
            times["plain"].append(_start_and_list(plain, _PLAINTEXT))
            self._node.configure(key_hierarchy=True).restart()
            times["hierarchy"].append(_start_and_list(with_hierarchy, ours))
            self._node.configure(key_hierarchy=False).restart()
            times["cold"].append(_start_and_list(direct, ours))
            times["warm"].append(_start_and_list(direct, ours))
            times["idle"].append(_start_and_list(direct, idle))

        distance = self._one_request()
        for name, work, requests_needed in (
            ("warm", "the daemon kept running", 1),
            ("hierarchy", "reboot, hierarchy on", 1),
            ("cold", "reboot, hierarchy off", DEKS + 1),
        ):
            took, floor = median(times[name]), median(times["idle"]) + requests_needed * distance
            figure = beside(took, floor=floor, plaintext=median(times["plain"]))
            self._scores.show(f"Start and list, {work}", figure, target="1.1x floor", met=took <= 1.1 * floor)

    def _new_apiserver(self, name: str) -> ApiServer:
        etcd = Etcd(self._folder / f"etcd-{name}")
        self._stack.callback(etcd.process.kill)
        api = ApiServer(self._folder / f"api-{name}", etcd, _PLAINTEXT)
        self._stack.callback(api.kill)
        api.start().kill()  # The first start on an empty etcd does more than later ones.
        return api

    def _stored_secret(self, api: ApiServer) -> bytes:
        """The bytes that an apiserver stores for a Secret named s00000."""
        api.start().add_secret("s00000")
        api.kill()
        stored: bytes = api.etcd.values(_FOLDER)[f"{_FOLDER}s00000"]
        return stored

    def _fill(self, etcd: Etcd, template: bytes, wrapped: list[Any] | None) -> None:
        def store(number: int) -> None:
            name = f"s{number:05}"
            content = template.replace(b"s00000", name.encode())
            if wrapped:
                etcd.store(_FOLDER + name, wrapped[number % DEKS], content)
            else:
                etcd.put(_FOLDER + name, content)

        with ThreadPoolExecutor(32) as pool:
            list(pool.map(store, range(SECRETS)))

    def _one_request(self) -> float:
        """The least that a request to Vault takes, on a kept connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self._relay.port)

        def ask() -> None:
            connection.request("GET", "/v1/sys/seal-status")
            connection.getresponse().read()

        return median(seconds(ask) for _ in range(50))


def _start_and_list(api: ApiServer, encryption_config: str) -> float:
    def ready() -> bool:
        with contextlib.suppress(requests.ConnectionError):
            return bool(api.request("GET", "/readyz").ok)
        return False

    api.encryption_config.write_text(encryption_config)
    began = time.perf_counter()
    api.process = Process(api.command, api.folder / "apiserver.log")
    wait_until(ready, "the apiserver to be ready", seconds=120, pause=0.1)
    reply = api.request("GET", "/api/v1/namespaces/default/secrets")
    took = time.perf_counter() - began
    api.kill()
    if len(reply.json().get("items", ())) != SECRETS:
        raise RuntimeError(f"the apiserver did not list every Secret: {reply.text[:300]}")
    return took
