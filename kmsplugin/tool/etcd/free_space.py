"""Keeps a rewrite from filling etcd, which would make every write in the cluster fail.

A rewritten object takes its room twice until the apiserver has etcd compacted, which it does every five minutes.
"""

import time
from collections.abc import Callable, Iterable

from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.etcd.client import Etcd
from kmsplugin.tool.progress import wait_while

# The share of the quota that a rewrite may fill. The rest is left for the cluster's own writes.
_USABLE, _LEAST_ROOM = 0.85, 0.03
# etcd stores a value in whole pages, and with its key.
_OVERHEAD, _PAGE = 1.5, 4096
_COMPACTION_TIMEOUT = 15 * 60.0


class FreeSpace:
    """The free space of one etcd whose quota is known."""

    def __init__(self, etcd: Etcd, quota: int, sizes: Callable[[], Iterable[int]]) -> None:
        """`sizes` gives the size of each object to be rewritten. Raises if there is too little room even to begin."""
        self._etcd, self._quota, self._allowance = etcd, quota, 0
        status = etcd.status()
        self.paced, self._largest, needed = False, _PAGE, 0
        # If everything in etcd would fit a second time, there is no need to read the sizes.
        if status.db_size_in_use * _OVERHEAD > self._free():
            for size in sizes():
                needed, self._largest = needed + int(size * _OVERHEAD), max(self._largest, int(size * _OVERHEAD))
            self.paced = needed > self._free()
        self.summary = (
            f"etcd at {etcd.endpoint} uses {status.db_size_in_use / quota:.0%} of its quota of {quota / 2**20:,.0f} MiB"
        )
        if self.paced and self._free() < max(_LEAST_ROOM * quota, self._largest):
            raise KmsError(
                f"{self.summary}, which leaves no room to rewrite objects",
                "wait ten minutes for a compaction, delete what is not needed, or raise etcd's --quota-backend-bytes. "
                "If it is larger already, have etcd show it with --listen-metrics-urls=http://127.0.0.1:2381",
            )

    def take(self, finish_writes: Callable[[], None]) -> None:
        """Returns once there is room for one more object. `finish_writes` waits for those that are under way."""
        if self.paced and self._allowance <= 0:
            finish_writes()
            time.sleep(0.2)  # etcd counts a write once it has committed it, which it does every 100 ms.
            wait_while(
                self._lack_of_room,
                _COMPACTION_TIMEOUT,
                "check the apiserver's --etcd-compaction-interval, and run this command again",
            )
            self._allowance = self._free() // self._largest
        self._allowance -= 1

    def _lack_of_room(self) -> list[str]:
        if self._free() >= self._largest:
            return []
        return [f"etcd at {self._etcd.endpoint} has no room for more until its next compaction"]

    def _free(self) -> int:
        return int(_USABLE * self._quota) - self._etcd.status().db_size_in_use
