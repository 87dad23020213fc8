"""Settings of the process itself."""

import ctypes
import resource

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4


def forbid_core_dumps() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The limit does not stop a dump that is piped to a handler such as systemd-coredump. This does, and
    # it also keeps other processes of the same user from reading our memory.
    _prctl(_PR_SET_DUMPABLE, 0)


def signal_when_parent_ends(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def _prctl(option: int, value: int) -> None:
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    if prctl is not None:
        prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
