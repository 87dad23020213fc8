"""Runs every part, or those that are named. Exits 1 if a target is missed."""

import compileall
import contextlib
import os
import platform
import sys
import tempfile
from pathlib import Path

from bench.cluster import ClusterBench
from bench.daemon import DaemonBench
from bench.many import ManyBench
from bench.measure import Scores
from bench.scan import ScanBench
from bench.startup import StartupBench
from tests.harness.processes import ROOT

PARTS: dict[str, type[DaemonBench | ManyBench | ClusterBench | ScanBench | StartupBench]] = {
    "daemon": DaemonBench,
    "many": ManyBench,
    "startup": StartupBench,
    "cluster": ClusterBench,
    "scan": ScanBench,
}

if not set(sys.argv[1:]) <= PARTS.keys():
    sys.exit(f"usage: make bench [ARGS={'|'.join(PARTS)}]")
print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
compileall.compile_dir(ROOT / "kmsplugin", quiet=1)  # As pip does when it installs.
scores = Scores()
for name in sys.argv[1:] or PARTS:
    with tempfile.TemporaryDirectory(prefix="kms") as folder, contextlib.ExitStack() as stack:
        PARTS[name](Path(folder), scores, stack).run()
sys.exit(1 if scores.missed else 0)
