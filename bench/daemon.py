"""The daemon, with logs and metrics on, beside bare backend calls and an empty handler."""

import base64
import contextlib
import http.client
import json
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import hvac
import pkcs11

from bench.client import Client
from bench.measure import Scores, beside, megabytes, seconds
from tests.harness.hsm import PIN, SoftHsm
from tests.harness.plugin import Plugin, decrypt_request
from tests.harness.processes import Process, free_port
from tests.harness.relay import Relay
from tests.harness.vault import TransitKey, Vault

DEKS = 1000
CACHE = 10000
ROUND_TRIP, NEAR_ROUND_TRIP = 0.020, 0.010
# The empty handler runs on asyncio, as the daemon does. The threaded one is shown beside it.
STYLES = ("empty", "threaded")


class DaemonBench:
    def __init__(self, folder: Path, scores: Scores, stack: contextlib.ExitStack) -> None:
        self._folder, self._scores = folder, scores
        self._vault = Vault(folder / "vault")
        stack.callback(self._vault.process.kill)
        self._transit = TransitKey(self._vault)
        self._relay = Relay(self._vault.port, round_trip=ROUND_TRIP)
        self._remote = self._transit.backend(address=self._relay.url)
        self._node = Plugin(folder / "node")
        self._node.configure(self._remote, refresh_interval=None, metrics_address=f"127.0.0.1:{free_port()}")
        self._empties = {style: Plugin(folder / style) for style in STYLES}
        for each in (self._node, *self._empties.values()):
            stack.callback(each.kill)

    def run(self) -> None:
        self._start()
        bare = bare_decrypt(self._relay.url, self._transit)
        self._warm(median(seconds(bare) for _ in range(50)))
        self._miss()
        self._cold("Vault", self._remote, bare)
        hsm = SoftHsm(self._folder / "hsm")
        self._node.configure(hsm.backend()).run("key", "init")
        self._cold("SoftHSM", hsm.backend(), _bare_hsm(hsm))
        self._memory()

    def _start(self) -> None:
        times: dict[str, list[float]] = {name: [] for name in (*STYLES, "off", "on")}
        for _ in range(9):
            for style, empty in self._empties.items():
                times[style].append(_time_to_healthy(empty, _empty_starter(empty, style)))
            for name in ("on", "off"):
                self._node.configure(key_hierarchy=name == "on")
                times[name].append(_time_to_healthy(self._node, self._node.spawn))
        floors = {style: median(times[style]) for style in STYLES}
        for name in ("off", "on"):
            ours, work = median(times[name]), f"Start to healthy, Vault, hierarchy {name}"
            self._scores.show(work, beside(ours, **floors), target="4.5x empty", met=ours <= 4.5 * floors["empty"])

    def _warm(self, bare: float) -> None:
        request = decrypt_request(self._node.encrypt(), uid="6f1c2e0a-8a54-4d0e-9d53-0b7e5a3f9c11").SerializeToString()
        clients = {name: Client(server.socket) for name, server in {"ours": self._node, **self._empties}.items()}
        for method, payload in (("Decrypt", request), ("Status", b"")):
            times: dict[str, list[float]] = {name: [] for name in clients}
            for _ in range(30):  # In turns, so that a noisy moment falls on all of them.
                for name, client in clients.items():
                    times[name] += client.time(method, [payload] * 200)
            ours, floors = median(times["ours"]), {style: median(times[style]) for style in STYLES}
            work, met = "Cached Decrypt, median" if payload else "Status, median", ours <= 1.4 * floors["empty"]
            self._scores.show(work, beside(ours, **floors, bare=bare), target="1.4x empty", met=met)

    def _miss(self) -> None:
        """A first Decrypt, beside the least that any plugin pays: its own gRPC call, and one request to Vault."""
        relay = Relay(self._vault.port, round_trip=NEAR_ROUND_TRIP)
        requests = self._stored(self._remote, hierarchy=False)[:600]
        self._node.configure(self._transit.backend(address=relay.url)).restart()
        client, connection = Client(self._node.socket), http.client.HTTPConnection("127.0.0.1", relay.port)
        path, plaintext = f"{self._transit.mount}/%s/{self._transit.name}", base64.b64encode(os.urandom(32)).decode()
        body = json.dumps(
            {"ciphertext": self._vault.write(path % "encrypt", plaintext=plaintext)["data"]["ciphertext"]}
        )
        headers = {"X-Vault-Token": self._transit.token()}

        def bare() -> None:
            connection.request("POST", f"/v1/{path % 'decrypt'}", body, headers)
            json.loads(connection.getresponse().read())["data"]["plaintext"]

        times: dict[str, list[float]] = {"ours": [], "status": [], "bare": []}
        for at in range(0, len(requests), 20):  # In turns, so that a noisy moment falls on all of them.
            times["ours"] += client.time("Decrypt", requests[at : at + 20])
            times["status"] += client.time("Status", [b""] * 20)
            times["bare"] += [seconds(bare) for _ in range(20)]
        ours, floor = median(times["ours"]), median(times["status"]) + median(times["bare"])
        work, met = "First Decrypt, Vault 10 ms away, median", ours <= 1.3 * floor
        self._scores.show(work, beside(ours, floor=floor), target="1.3x Status + http.client", met=met)

    def _cold(self, name: str, backend: dict[str, Any], bare_call: Callable[[], object]) -> None:
        for hierarchy in (True, False):
            requests = self._stored(backend, hierarchy)
            self._node.configure(backend).kill()
            before = len(self._relay.requests)
            _time_to_healthy(self._node, self._node.spawn)
            ours = sum(Client(self._node.socket).time("Decrypt", requests))
            asked = len(self._relay.requests) - before
            bare = sum(seconds(bare_call) for _ in requests)
            floor = sum(Client(self._empties["empty"].socket).time("Decrypt", requests))
            work = f"{DEKS} cold DEKs, {name}, hierarchy {'on' if hierarchy else 'off'}"
            figure = beside(ours, bare=bare, empty=floor)
            if name != "Vault":
                self._scores.show(work, figure)
            elif hierarchy:
                figure += f"; {bare / ours:.0f}x faster, {asked} requests"
                self._scores.show(work, figure, target="25x faster, 20 requests", met=bare >= 25 * ours and asked <= 20)
            else:
                self._scores.show(work, figure, target="1.2x bare", met=ours <= 1.2 * bare)

    def _stored(self, backend: dict[str, Any], hierarchy: bool) -> list[bytes]:
        """DEKs under two versions of the key, as a cluster piles them up."""
        vault = backend is self._remote
        self._node.configure(self._transit.backend() if vault else backend, key_hierarchy=hierarchy).restart()
        wrapped = [self._node.encrypt(os.urandom(32)) for _ in range(DEKS // 2)]
        self._node.run("key", "rotate", *(self._transit.operator() if vault else ()))
        wrapped += [self._node.encrypt(os.urandom(32)) for _ in range(DEKS // 2)]
        return [decrypt_request(each).SerializeToString() for each in wrapped]

    def _memory(self) -> None:
        node, sizes = self._node, []
        node.configure(self._transit.backend(), key_hierarchy=False).restart()
        # The cache is filled through Vault. The hierarchy then makes ten times as many affordable.
        for count in (CACHE, 10 * CACHE):
            for _ in range(count):
                node.encrypt(os.urandom(32))
            sizes.append(megabytes(node.process.pid))
            node.reload(key_hierarchy=True)
        floor = megabytes(self._empties["empty"].process.pid)
        figure = f"{sizes[0]:.1f} MB = {sizes[0] / floor:.2f}x empty ({floor:.1f} MB)"
        self._scores.show(f"Memory, Vault, {CACHE} DEKs", figure, target="90 MB", met=sizes[0] <= 90)
        figure = f"{sizes[1]:.1f} MB = {sizes[1] / sizes[0]:.2f}x the full cache"
        flat = sizes[1] <= min(90, 1.1 * sizes[0])
        self._scores.show(f"Memory after {10 * CACHE} more", figure, target="90 MB, 1.1x", met=flat)


def bare_decrypt(url: str, key: Any) -> Callable[[], object]:
    client = hvac.Client(url, token=key.vault.root_token)
    client.session.trust_env = False
    which, transit = {"name": key.name, "mount_point": key.mount}, client.secrets.transit
    stored = transit.encrypt_data(plaintext=base64.b64encode(os.urandom(32)).decode(), **which)["data"]
    return lambda: transit.decrypt_data(ciphertext=stored["ciphertext"], **which)


def _empty_starter(empty: Any, style: str) -> Callable[[], None]:
    def start() -> None:
        command = [sys.executable, Path(__file__).with_name("empty.py"), empty.socket, style]
        empty.process = Process(command, empty.folder / "empty.log")

    return start


def _time_to_healthy(server: Any, start: Callable[[], object]) -> float:
    server.kill()
    started = time.perf_counter()
    start()
    server.process.wait_until(lambda: _listens(server.socket), "it listened", pause=0.002)
    server.connect(f"unix:{server.socket}")
    server.process.wait_until(lambda: server.status().healthz == "ok", "it was healthy", pause=0.002)
    return time.perf_counter() - started


def _listens(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def _bare_hsm(hsm: Any) -> Callable[[], object]:
    os.environ.update(hsm.env)
    key: Any = pkcs11.lib(hsm.module).get_token(token_label=hsm.label).open(user_pin=PIN).get_key(label="kek")
    mode = {"mechanism": pkcs11.Mechanism.AES_GCM, "mechanism_param": pkcs11.GCMParams(os.urandom(12))}
    stored = key.encrypt(os.urandom(32), **mode)
    return lambda: key.decrypt(stored, **mode)
