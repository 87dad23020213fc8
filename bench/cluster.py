"""`reencrypt` beside kubectl's usual recipe, and its memory."""

import contextlib
import shlex
from pathlib import Path
from statistics import median

from bench.measure import Scores, beside, peak_megabytes, seconds
from tests.harness.kube import ApiServer, Etcd
from tests.harness.plugin import COMMAND, Plugin
from tests.harness.processes import Process, run, tool

FEW, MANY = 2000, 20000


class ClusterBench:
    def __init__(self, folder: Path, scores: Scores, stack: contextlib.ExitStack) -> None:
        self._scores = scores
        self._node = Plugin(folder / "node").configure(refresh_interval=None)
        stack.callback(self._node.kill)
        self._etcd = Etcd(folder / "etcd")
        stack.callback(self._etcd.process.kill)
        self._api = ApiServer(folder / "api", self._etcd, self._node.start("--init").run("encryption-config").stdout)
        stack.callback(self._api.kill)
        self._api.start()

    def run(self) -> None:
        kubectl = shlex.join(map(str, (tool("kubectl"), *self._api.kubeconfig(), "--cache-dir", self._api.folder)))
        recipe = f"set -o pipefail; {kubectl} get secrets -A -o json | {kubectl} replace -f -"
        self._api.add_secrets([f"secret-{number}" for number in range(FEW)])
        ours, theirs = [], []
        for _ in range(3):
            self._rotate()
            theirs.append(seconds(lambda: run("bash", "-c", recipe)))
            self._rotate()
            ours.append(seconds(lambda: self._node.run("reencrypt", *self._api.kubeconfig())))
            self._node.run("verify", *self._etcd.flags)
        speed = median(theirs) / median(ours)
        figure = f"{beside(median(ours), kubectl=median(theirs))}; {speed:.2f}x as fast"
        self._scores.show(f"reencrypt, {FEW} Secrets", figure, target="1.5x as fast", met=speed >= 1.5)

        few = self._peak()
        self._api.add_secrets([f"secret-{number}" for number in range(FEW, MANY)])
        many = self._peak()
        figure = f"{many:.1f} MB = {many / few:.2f}x that of {FEW} ({few:.1f} MB)"
        self._scores.show(f"Peak memory of reencrypt, {MANY} Secrets", figure, target="1.1x", met=many <= 1.1 * few)

    def _rotate(self) -> None:
        """Makes every Secret stale, and waits until the apiserver knows it, so that neither side pays for that."""
        self._api.wait_for_key(self._node.json("key", "rotate", "--force")["key"]["id"])

    def _peak(self) -> float:
        self._rotate()
        command = [COMMAND, "reencrypt", "--config", self._node.config, *self._api.kubeconfig()]
        return peak_megabytes(Process(command, self._node.folder / "run.log"))
