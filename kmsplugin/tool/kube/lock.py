"""A lock for the whole cluster, so that a command can be started on every node at once.

The lock is an annotation on a Lease. It expires unless it is renewed, so a command that is killed holds the other
nodes up only for a short time.
"""

import contextlib
import socket
import threading
from collections.abc import Iterator, Mapping

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.kube.client import ApiError, Kube
from kmsplugin.tool.kube.records import LockRecord, Records, annotate, encode, read_records

# Longer than an apiserver takes to load a file that a killed command has left for it.
_LIFE, _RENEWAL = 90.0, 15.0
_TRIES = 20


class LockHeld(KmsError):
    """Another node holds the lock."""


class ClusterLock:
    """The lock as this node sees it. Nodes that are doing the same shared thing may hold it together."""

    def __init__(self, kube: Kube, host: str | None = None) -> None:
        self._kube, self._host = kube, host or socket.gethostname()

    def other_holders(self, records: Records | None = None) -> list[LockRecord]:
        records = records or read_records(self._kube)
        return [lock for lock in records.locks if lock.host != self._host and lock.until > records.now]

    @contextlib.contextmanager
    def hold(self, doing: str, *, shared: bool = False) -> Iterator[None]:
        """Raises LockHeld. After an error in the block the lock is left to expire: the change may be under way."""
        names = self._take(doing, shared)
        done = threading.Event()

        def renew() -> None:
            while not done.wait(_RENEWAL):
                with contextlib.suppress(KmsError):  # The only apiserver may be restarting.
                    self._take(doing, shared)

        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
        renewer.join()
        with contextlib.suppress(KmsError):
            annotate(self._kube, dict.fromkeys(names))

    def _take(self, doing: str, shared: bool) -> Mapping[str, str]:
        """Returns the annotation that it has written."""
        for _ in range(_TRIES):
            records = read_records(self._kube)
            for lock in self.other_holders(records):
                if not (shared and lock.shared and lock.doing == doing):
                    raise LockHeld(f"{lock.host} is {lock.doing}")
            try:
                if records.version is None:
                    annotate(self._kube, {})
                    continue
                annotation = encode(LockRecord(self._host, doing, shared, records.now + _LIFE))
                annotate(self._kube, annotation, unchanged_since=records.version)
                return annotation
            except ApiError as error:
                if error.status != 409:
                    raise
        raise LockHeld("other nodes keep changing the Lease kube-system/kmsplugin")
