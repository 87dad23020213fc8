"""`verify` and `snapshot verify` beside etcd's own tools, their memory, and what a scan costs etcd."""

import base64
import contextlib
import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from bench.measure import Scores, beside, megabytes, peak_megabytes, seconds
from tests.harness.kube import Etcd
from tests.harness.plugin import COMMAND, Plugin
from tests.harness.processes import Process, run, tool

FEW, MANY, SIZE = 5000, 50000, 3800
LARGE, LARGE_SIZE = 400, 1_000_000


class ScanBench:
    def __init__(self, folder: Path, scores: Scores, stack: contextlib.ExitStack) -> None:
        self._folder, self._scores, self._stack = folder, scores, stack
        self._node = Plugin(folder / "node").configure(refresh_interval=None)
        stack.callback(self._node.kill)
        self._wrapped = self._node.start("--init").encrypt()

    def run(self) -> None:
        etcd = self._new_etcd("small")
        self._fill(etcd, range(FEW), SIZE)
        few = self._peak(etcd)
        etcd.ctl("snapshot", "save", small := self._folder / "small.db")
        self._search(etcd, FEW)
        self._fill(etcd, range(FEW, MANY), SIZE)
        many = self._peak(etcd)
        figure = f"{many:.1f} MB = {many / few:.2f}x that of {FEW} ({few:.1f} MB)"
        self._scores.show(f"Peak memory of verify, {MANY} Secrets", figure, target="1.1x", met=many <= 1.1 * few)

        read = [tool("etcdctl"), "get", "--prefix", "/registry/secrets/", "-w", "protobuf", "--command-timeout=60s"]
        ours, theirs = [], []
        for _ in range(7):
            theirs.append(seconds(lambda: subprocess.run(read, env=etcd.env, stdout=subprocess.DEVNULL, check=True)))
            ours.append(seconds(lambda: self._node.run("verify", *etcd.flags)))
        figure, met = beside(median(ours), etcdctl=median(theirs)), median(ours) <= 1.5 * median(theirs)
        self._scores.show(f"verify, {MANY} Secrets of 4 KB", figure, target="1.5x etcdctl", met=met)
        etcd.ctl("snapshot", "save", large := self._folder / "large.db")
        self._search(etcd, MANY)
        etcd.process.kill()
        self._snapshots(small, large)
        self._get_all(small, large)
        self._compressed(large)
        self._gentleness(self._new_etcd("large"))

    def _snapshots(self, small: Path, large: Path) -> None:
        def verify(file: Path) -> list[str | Path]:
            return [COMMAND, "snapshot", "verify", file, "--keyring", self._node.keyring]

        def restore() -> None:
            Etcd(self._folder / "restored", large).process.kill()

        times: dict[str, list[float]] = {"small": [], "large": [], "restore": []}
        for _ in range(5):
            times["small"].append(seconds(lambda: run(*verify(small))))
            times["large"].append(seconds(lambda: run(*verify(large))))
            times["restore"].append(seconds(restore))
            shutil.rmtree(self._folder / "restored")
        few, ours, theirs = (median(each) for each in times.values())
        work = f"snapshot verify, {MANY} Secrets in {large.stat().st_size / 1e6:.0f} MB"
        self._scores.show(work, beside(ours, restore=theirs), target="1x restore and start", met=ours <= theirs)
        grown = large.stat().st_size / small.stat().st_size
        figure = f"{ours / few:.1f}x that of {FEW}, for {grown:.1f}x the file"
        self._scores.show("Its time", figure, target="no faster than the file", met=ours / few <= grown)
        peak = peak_megabytes(Process(verify(large), self._folder / "run.log"), "RssAnon")
        self._scores.show("Its anonymous memory", f"{peak:.1f} MB", target="100 MB", met=peak <= 100)

    def _get_all(self, small: Path, large: Path) -> None:
        def peak(file: Path) -> float:
            get = [COMMAND, "snapshot", "get", file, "secrets", "-A", "--keyring", self._node.keyring]
            return peak_megabytes(Process(get, self._folder / "run.log"))

        few, many = peak(small), peak(large)
        figure = f"{many:.1f} MB = {many / few:.2f}x that of {FEW} ({few:.1f} MB)"
        met = many <= min(150, 1.1 * few)
        self._scores.show(f"Peak memory of snapshot get, {MANY} Secrets", figure, target="150 MB, 1.1x", met=met)

    def _compressed(self, large: Path) -> None:
        run("gzip", "--keep", large)
        packed, verify = f"{large}.gz", [COMMAND, "snapshot", "verify", "--keyring", self._node.keyring]
        ours, theirs = [], []
        for _ in range(5):
            ours.append(seconds(lambda: run(*verify, packed)))
            unpacking = seconds(lambda: subprocess.run(["zcat", packed], stdout=subprocess.DEVNULL, check=True))
            theirs.append(unpacking + seconds(lambda: run(*verify, large)))
        figure, met = beside(median(ours), separately=median(theirs)), median(ours) <= median(theirs)
        self._scores.show("The same, gzipped", figure, target="1x zcat and verify", met=met)
        peak = peak_megabytes(Process([*verify, packed], self._folder / "run.log"), "RssAnon")
        self._scores.show("Its anonymous memory", f"{peak:.1f} MB", target="100 MB", met=peak <= 100)

    def _search(self, etcd: Etcd, secrets: int) -> None:
        (file := self._folder / "encryption.yaml").write_text(self._node.run("encryption-config").stdout)
        # Defragmenting removes etcd's free pages. One may hold part of a ciphertext that scrub cannot identify,
        # which makes scrub exit 3 and ends the benchmark.
        etcd.ctl("defrag", "--command-timeout=60s")
        data = etcd.folder / "data"
        scrub = [COMMAND, "scrub", "--dry-run", "--config", self._node.config, *etcd.flags, "--data-dir", data]
        scrub += ["--encryption-config", file]
        files = [path for path in data.rglob("*") if path.is_file()]
        ours = median(seconds(lambda: run(*scrub)) for _ in range(3))
        theirs = median(seconds(lambda: run("sha256sum", *files)) for _ in range(3))
        peak = peak_megabytes(Process(scrub, self._folder / "run.log"), "RssAnon")
        work = f"scrub's search, {secrets} Secrets in {sum(path.stat().st_size for path in files) / 1e6:.0f} MB"
        self._scores.show(work, f"{beside(ours, sha256sum=theirs)}; {peak:.1f} MB")

    def _gentleness(self, etcd: Etcd) -> None:
        self._fill(etcd, range(LARGE), LARGE_SIZE)
        data, sent = LARGE * LARGE_SIZE, "etcd_network_client_grpc_sent_bytes_total"
        before, resident = etcd.metric(sent), megabytes(etcd.process.pid, "RssAnon")
        with ThreadPoolExecutor() as pool:
            verifying, peak = pool.submit(self._node.run, "verify", *etcd.flags), resident
            while not verifying.done():
                peak = max(peak, megabytes(etcd.process.pid, "RssAnon"))
            verifying.result()
        built = (etcd.metric(sent) - before) / data
        figure = f"{built:.2f}x the data; its own memory went from {resident:.0f} to {peak:.0f} MB"
        self._scores.show(f"What etcd builds for verify, {LARGE} of 1 MB", figure, target="1.3x", met=built <= 1.3)

    def _new_etcd(self, name: str) -> Etcd:
        etcd = Etcd(self._folder / name)
        self._stack.callback(etcd.process.kill)
        return etcd

    def _fill(self, etcd: Etcd, numbers: range, size: int) -> None:
        def store(number: int) -> None:
            metadata = {"name": f"secret-{number}", "namespace": f"team-{number % 50}"}
            data = {"value": base64.b64encode(os.urandom((size - 130) * 3 // 4)).decode()}
            secret = json.dumps({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data})
            etcd.store("/registry/secrets/{namespace}/{name}".format(**metadata), self._wrapped, secret.encode())

        with ThreadPoolExecutor(32 if size == SIZE else 2) as pool:
            list(pool.map(store, numbers))

    def _peak(self, etcd: Etcd) -> float:
        command = [COMMAND, "verify", "--config", self._node.config, *etcd.flags]
        return peak_megabytes(Process(command, self._folder / "run.log"))
