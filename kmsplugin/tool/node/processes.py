"""The processes on this machine: its apiservers, and the files that any process has open."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kmsplugin.tool.node.settings import ApiserverSettings, Mount, parse_flags

_PROC = Path("/proc")


@dataclass(frozen=True)
class Process:
    """A running kube-apiserver, or a k3s server with one inside."""

    pid: int
    program: str
    started: float  # As its metric process_start_time_seconds gives it.
    settings: ApiserverSettings
    on_this_network: bool  # If not, it may be another node's, as where nodes are containers.


def running() -> Iterator[Process]:
    for folder in _PROC.glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended, or is hidden from this user.
            words = os.fsdecode((folder / "cmdline").read_bytes()).rstrip("\0").split("\0")
            program = " ".join(words[:2]).partition(" --")[0].rpartition("/")[2].replace("k3s server", "k3s-server")
            program = "kube-apiserver" if Path(words[0]).name == "kube-apiserver" else program.strip()
            # Any user can start a process by such a name, and so would choose the etcd that vouches for a key.
            if program in ("kube-apiserver", "k3s-server") and folder.stat().st_uid in (0, os.geteuid()):
                ticks = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[19])
                started = int(_boot_time()) + ticks / os.sysconf("SC_CLK_TCK")
                yield Process(int(folder.name), program, started, _settings(folder, words), _shares(folder, "net"))


@dataclass(frozen=True)
class OpenFile:
    pid: int
    descriptor: Path  # In /proc. It leads to the file, whatever the process has mounted.
    name: str  # As the process sees it.

    @property
    def path(self) -> Path:
        """The same name if it leads to that file from here too, and otherwise one through the process's root."""
        with contextlib.suppress(OSError):
            if self.descriptor.samefile(self.name):
                return Path(self.name)
        return Path(f"{_PROC}/{self.pid}/root{self.name}")

    @property
    def on_this_network(self) -> bool:
        with contextlib.suppress(OSError):
            return _shares(_PROC / str(self.pid), "net")
        return False


def open_files() -> Iterator[OpenFile]:
    """Those of every process that this user may look at."""
    for descriptor in _PROC.glob("[0-9]*/fd"):
        with contextlib.suppress(OSError):  # It has ended, or is hidden from this user.
            for each in list(descriptor.iterdir()):
                with contextlib.suppress(OSError):
                    if (name := str(each.readlink())).startswith("/"):
                        yield OpenFile(int(descriptor.parent.name), each, name)


def same_start(one: float, other: float) -> bool:
    """Start times count from the boot time in whole seconds, which moves by one as the clock is adjusted."""
    gap = abs(one - other)
    return gap < 0.005 or abs(gap - 1) < 0.005


def exact_start(started: float) -> float:
    """Gives back the part of a second that a start time of this machine leaves out."""
    return started + _boot_time() % 1


def _boot_time() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def _shares(folder: Path, namespace: str) -> bool:
    return (folder / "ns" / namespace).readlink() == (_PROC / "thread-self/ns" / namespace).readlink()


def _settings(folder: Path, words: list[str]) -> ApiserverSettings:
    mounts = None if _shares(folder, "mnt") else (Mount(Path("/"), folder / "root"),)
    source = f"the command line of process {folder.name}"
    return ApiserverSettings(source, parse_flags(words[1:]), mounts, (folder / "cwd").readlink())
