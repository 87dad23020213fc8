"""Many DEKs at once, with Vault some way off: the commands that prove them, and bursts of Decrypts."""

import contextlib
import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from bench.client import Client
from bench.daemon import ROUND_TRIP, bare_decrypt
from bench.measure import Scores, duration, seconds
from tests.harness.kube import ApiServer, Etcd
from tests.harness.plugin import Plugin, decrypt_request
from tests.harness.processes import free_port
from tests.harness.relay import Relay
from tests.harness.vault import TransitKey, Vault

DEKS, CALLERS, FAR_ROUND_TRIP = 2000, 64, 0.050
# What a command asks whatever the number of DEKs: a refresh, and a new login that tries the key.
FIXED_DECRYPTS = 5


class ManyBench:
    def __init__(self, folder: Path, scores: Scores, stack: contextlib.ExitStack) -> None:
        self._folder, self._scores, self._stack = folder, scores, stack
        self._vault = Vault(folder / "vault")
        stack.callback(self._vault.process.kill)
        self._transit, self._relay = TransitKey(self._vault), Relay(self._vault.port)
        self._node = Plugin(folder / "node").configure(
            self._transit.backend(address=self._relay.url),
            refresh_interval="1h",
            metrics_address=f"127.0.0.1:{free_port()}",
        )
        stack.callback(self._node.kill)

    def run(self) -> None:
        self._proofs(self._wrapped(hierarchy=True), hierarchy=True)
        wrapped = self._wrapped(hierarchy=False)
        self._proofs(wrapped, hierarchy=False)
        self._callers([decrypt_request(each).SerializeToString() for each in wrapped[:1000]])
        self._burst(wrapped)

    def _wrapped(self, *, hierarchy: bool) -> list[Any]:
        self._relay.round_trip = 0
        self._node.configure(key_hierarchy=hierarchy).restart()
        return [self._node.encrypt() for _ in range(DEKS)]

    def _one_after_another(self, count: int, round_trip: float) -> float:
        """A tenth of the requests are made, since each takes as long as the last."""
        self._relay.round_trip, bare = round_trip, bare_decrypt(self._relay.url, self._transit)
        return 10 * sum(seconds(bare) for _ in range(count // 10))

    def _proofs(self, wrapped: list[Any], *, hierarchy: bool) -> None:
        etcd, snapshot = Etcd(self._folder / f"etcd-{hierarchy}"), self._folder / f"{hierarchy}.db"
        self._stack.callback(etcd.process.kill)
        for number, each in enumerate(wrapped):
            secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": f"s{number}", "namespace": "default"}}
            etcd.store(f"/registry/secrets/default/s{number}", each, json.dumps(secret).encode())
        etcd.ctl("snapshot", "save", snapshot)
        api = ApiServer(self._folder / f"api-{hierarchy}", etcd, self._node.run("encryption-config").stdout)
        self._stack.callback(api.kill)
        kubeconfig, serial = api.start().kubeconfig(), self._one_after_another(DEKS, ROUND_TRIP)
        most = (1 if hierarchy else DEKS) + FIXED_DECRYPTS
        for name, flags in (("check", kubeconfig), ("verify", kubeconfig), ("snapshot verify", [snapshot])):
            before = self._relay.count("/decrypt/")
            ours = seconds(partial(self._node.run, *name.split(), *flags))
            asked = self._relay.count("/decrypt/") - before
            self._scores.show(
                f"{name}, {DEKS} DEKs, hierarchy {'on' if hierarchy else 'off'}",
                f"{duration(ours)}; {serial / ours:.1f}x as fast as serial ({duration(serial)}), {asked} decrypts",
                target=f"8x, {most} decrypts",
                met=serial >= 8 * ours and asked <= most,
            )
        api.kill()
        etcd.process.kill()

    def _callers(self, requests: list[bytes]) -> None:
        serial = self._one_after_another(len(requests), FAR_ROUND_TRIP)
        self._node.restart()

        def call(at: int) -> None:
            Client(self._node.socket).time("Decrypt", requests[at::CALLERS])

        with ThreadPoolExecutor(CALLERS) as pool:
            ours = seconds(lambda: list(pool.map(call, range(CALLERS))))
        figure = f"{duration(ours)}; {serial / ours:.1f}x as fast as serial ({duration(serial)})"
        work = f"{len(requests)} first Decrypts, {CALLERS} callers, 50 ms"
        self._scores.show(work, figure, target="18x", met=serial >= 18 * ours)

    def _burst(self, wrapped: list[Any]) -> None:
        self._relay.round_trip = ROUND_TRIP
        node, uid = self._node.restart(), os.urandom(8).hex()
        calls = [node.stub.Decrypt.future(decrypt_request(each, uid=uid), timeout=3) for each in wrapped]
        codes = Counter(call.code().name for call in calls)
        node.run("status")
        logged = Counter(line["outcome"] for line in node.logs("call") if line["uid"] == uid)
        counted = {code: node.metrics().get(("kmsplugin_calls_total", code, "Decrypt"), 0) for code in codes}
        self._scores.show(
            f"{DEKS} Decrypts at once, 3 s deadline",
            f"{dict(codes)}; logged {dict(logged)}",
            target="none cancelled, all counted and logged",
            met=codes == logged == counted and "CANCELLED" not in codes,
        )
