"""What the process asks of Linux through the C library."""

import ctypes
import os
import resource
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_MFD_CLOEXEC = 1
_TMPFS_MAGIC, _RAMFS_MAGIC = 0x01021994, 0x858458F6


def forbid_core_dumps() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The limit does not stop a dump that is piped to a handler such as systemd-coredump. This does, and
    # it also keeps other processes of the same user from reading our memory.
    _prctl(_PR_SET_DUMPABLE, 0)


def signal_when_parent_ends(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def memory_file() -> int:
    """The descriptor of a file that is on no disk. The package's Python is built without `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kmsplugin", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def is_in_memory(path: Path) -> bool:
    """Whether it is on a tmpfs or a ramfs."""
    answer = (ctypes.c_ulong * 32)()  # Larger than any struct statfs, whose first field is the file system's type.
    failed = ctypes.CDLL(None).statfs(os.fsencode(path), answer)
    return not failed and answer[0] in (_TMPFS_MAGIC, _RAMFS_MAGIC)


def _prctl(option: int, value: int) -> None:
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    if prctl is not None:
        prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
