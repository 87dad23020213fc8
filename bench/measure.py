"""Taking figures, and printing each beside its baseline."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def megabytes(pid: int, field: str = "VmRSS") -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0


def peak_megabytes(process: Any, field: str = "VmHWM") -> float:
    """Follows one of the harness's processes to its end."""
    peak = 0.0
    while process.popen.poll() is None:
        peak = max(peak, megabytes(process.pid, field))
        time.sleep(0.01)
    if process.popen.returncode:
        raise RuntimeError(process.tail())
    return peak


class Scores:
    def __init__(self) -> None:
        self.missed = 0

    def show(self, work: str, figure: str, *, target: str = "", met: bool = True) -> None:
        self.missed += not met
        verdict = f"  [{'met' if met else 'MISSED'}: {target}]" if target else ""
        print(f"{work:<46}{figure}{verdict}", flush=True)


def duration(value: float) -> str:
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.3g} ms"


def beside(ours: float, **baselines: float) -> str:
    ratios = (f"{ours / value:.3g}x {name} ({duration(value)})" for name, value in baselines.items())
    return f"{duration(ours)} = {', '.join(ratios)}"
