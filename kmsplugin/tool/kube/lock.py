"""A lock for the whole cluster, so that a command can be started on every node at once, and twice on one.

The lock is an annotation on a Lease. It expires unless it is renewed, so a command that is killed holds the other
nodes up only for a short time.
"""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.kube.client import ApiError, Kube
from kmsplugin.tool.kube.records import LockRecord, Records, annotate, encode, name_of, read_records

# Longer than an apiserver takes to load a file that a killed command has left for it.
_LIFE, _RENEWAL = 90.0, 15.0
_TRIES = 20


class LockHeld(KmsError):
    """Another command holds the lock."""


class LockLost(KmsError):
    """This command held the lock, and another may hold it now."""


@dataclass(frozen=True)
class Turn:
    """What the lock is wanted for."""

    # Shown to the other nodes. Releases compare it to share the lock, so an existing text must not change.
    doing: str
    shared: bool = False  # Whether others may do the same thing at the same time.
    lasting: bool = False  # Whether it can go on after the command has ended, as an apiserver's restart does.
    optional: bool = False  # Whether it goes ahead if the API cannot be asked for the lock, or refuses.
    urgent: bool = False  # Whether it goes ahead then, and also if another command holds the lock.


def _interrupt() -> None:
    """Every command can be interrupted at any point, and takes SIGTERM for that."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


class ClusterLock:
    """The lock as this process sees it."""

    def __init__(self, kube: Kube, host: str | None = None, on_loss: Callable[[], None] = _interrupt) -> None:
        """`on_loss` is called on another thread, and must make the holder raise KeyboardInterrupt."""
        self._kube, self._host, self._on_loss = kube, host or socket.gethostname(), on_loss
        self._process = f"{_pid_space()}/{os.getpid()}"

    def other_holders(self, records: Records | None = None) -> list[LockRecord]:
        records = records or read_records(self._kube)
        return [lock for lock in records.locks if not self._is_ours(lock) and self._is_in_force(lock, records.now)]

    @contextlib.contextmanager
    def hold(self, turn: Turn) -> Iterator[None]:
        """Raises LockHeld, and LockLost. After an error in a turn that is lasting, the lock is left to expire."""
        name = self._write(turn, renewing=False)
        done, losses = threading.Event(), list[LockLost]()
        renewer = threading.Thread(target=self._renew, args=(turn, done, losses), daemon=True)
        renewer.start()
        release = not turn.lasting
        try:
            yield
            release = True
        except KeyboardInterrupt:
            if losses:
                raise losses[0] from None
            raise
        finally:
            done.set()
            if release:
                renewer.join()
                with contextlib.suppress(KmsError):
                    annotate(self._kube.impatient(), {name: None})

    def _renew(self, turn: Turn, done: threading.Event, losses: list[LockLost]) -> None:
        renewed = time.monotonic()
        while not done.wait(_RENEWAL):
            asked = time.monotonic()
            try:
                self._write(turn, renewing=True)
                renewed = asked
            except KmsError as error:
                # In a lasting turn the only apiserver may be restarting, and then nobody else can take the lock.
                expiring = not turn.lasting and time.monotonic() + _RENEWAL > renewed + _LIFE
                if (isinstance(error, LockLost) or expiring) and not done.is_set():
                    cause = f"stopped {turn.doing}, because this command has lost the cluster's lock: {error.cause}"
                    losses.append(LockLost(cause, "nothing is lost; run the same command again"))
                    self._on_loss()
                    return

    def _write(self, turn: Turn, *, renewing: bool) -> str:
        """Returns the name of the annotation that it has written."""
        for _ in range(_TRIES):
            records = read_records(self._kube)
            for lock in self.other_holders(records):
                if not (turn.shared and lock.shared and lock.doing == turn.doing):
                    raise (LockLost if renewing else LockHeld)(f"{lock.host} is {lock.doing}")
            if renewing and not any(map(self._is_ours, records.locks)):
                raise LockLost("it has expired, or the Lease was changed")
            ours = LockRecord(self._host, turn.doing, turn.shared, records.now + _LIFE, self._process)
            ended = [name_of(lock) for lock in records.locks if not self._is_in_force(lock, records.now)]
            try:
                if records.version is None:
                    annotate(self._kube, {})
                    continue
                annotate(self._kube, dict.fromkeys(ended) | encode(ours), unchanged_since=records.version)
                return name_of(ours)
            except ApiError as error:
                if error.status != 409:
                    raise
        raise LockHeld("other nodes keep changing the Lease kube-system/kmsplugin")

    def _is_ours(self, lock: LockRecord) -> bool:
        return (lock.host, lock.process) == (self._host, self._process)

    def _is_in_force(self, lock: LockRecord, now: float) -> bool:
        """The next command on a host takes over from one that has ended there, and goes on with its step."""
        space, _, pid = lock.process.rpartition("/")
        if lock.host == self._host and space == _pid_space() and pid.isdecimal() and not _is_running(int(pid)):
            return False
        return lock.until > now


def _pid_space() -> str:
    """The same for two processes only if a pid means the same to both."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
    return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        pass
    return True
