"""Writes the log without ever waiting for whoever reads it."""

import os
import select
import threading
from collections import deque

_BACKLOG_BYTES = 1 << 20


class LogOutput:
    """A line that cannot be written now waits in a small backlog. Past that, or with no reader, it is dropped."""

    def __init__(self, descriptor: int) -> None:
        self.dropped = 0
        self._descriptor = descriptor
        self._writable = select.poll()
        self._writable.register(descriptor, select.POLLOUT)
        self._backlog: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._unreported = 0
        self._cause = ""
        self._lock = threading.RLock()

    @property
    def problem(self) -> str:
        return f"log lines are being dropped: {self._cause}" if self._cause else ""

    def write(self, line: str) -> None:
        data = line.encode()
        with self._lock:
            if self._backlog_bytes + len(data) > _BACKLOG_BYTES:
                self._drop(1, "nothing reads standard error")
            else:
                self._backlog.append(data)
                self._backlog_bytes += len(data)
            self.flush()

    def flush(self) -> None:
        with self._lock:
            # A pipe that polls as writable takes PIPE_BUF bytes without blocking. O_NONBLOCK is no option, since
            # it would also change the descriptor for every process that shares it.
            while self._backlog and self._writable.poll(0):
                try:
                    written = os.write(self._descriptor, self._backlog[0][: select.PIPE_BUF])
                except BlockingIOError:
                    return
                except OSError as error:
                    self._drop(len(self._backlog), f"cannot write to standard error ({error.strerror})")
                    self._backlog.clear()
                    self._backlog_bytes = 0
                    return
                self._backlog_bytes -= written
                if rest := self._backlog.popleft()[written:]:
                    self._backlog.appendleft(rest)
                elif not self._backlog:
                    self._cause = ""

    def take_unreported(self) -> int:
        """How many lines were dropped since this was last asked, once lines get through again."""
        with self._lock:
            count = 0 if self._cause else self._unreported
            self._unreported -= count
            return count

    def _drop(self, lines: int, cause: str) -> None:
        self.dropped += lines
        self._unreported += lines
        self._cause = cause
