"""One JSON object a line, on standard error, written without ever waiting for whoever reads it."""

import json
import logging
import os
import select
import sys
import threading
import time
from collections import deque
from typing import Any

from pythonjsonlogger.json import JsonFormatter

from kmsplugin.daemon.errors import unexpected

_BACKLOG_BYTES = 1 << 20


class LogOutput:
    """A line that cannot be written now waits in a small backlog. Past that, or with no reader, it is dropped.

    logging's QueueHandler would write every line later, on a thread. A DEK could then leave the daemon, and a kill
    take away the line that says so.
    """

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

    def write_call(self, level: str, message: str, fields: dict[str, object]) -> None:
        """Writes a call's line before the call is answered. A LogRecord would cost more than a cached Decrypt."""
        if log.isEnabledFor(logging.INFO if level == "info" else logging.WARNING):
            head = {"time": _stamp(time.time()), "level": level, "event": "call", "message": message}
            self.write(_FORMATTER.serialize_log_record(head | fields) + "\n")

    def catch_up(self) -> None:
        """Writes what has been waiting for the log's reader. Once lines get through, it says how many were lost."""
        with self._lock:
            self.flush()
            lines = 0 if self._cause else self._unreported
            self._unreported -= lines
        if lines:
            log.warning(f"{lines} log line(s) were dropped", extra={"event": "log_dropped", "lines": lines})

    def _drop(self, lines: int, cause: str) -> None:
        self.dropped += lines
        self._unreported += lines
        self._cause = cause


log = logging.getLogger("kmsplugin")


class _Formatter(JsonFormatter):
    """JSON escapes every control and non-ASCII character, so no text can end a line or start one."""

    def add_fields(self, log_data: dict[str, Any], record: logging.LogRecord, message_dict: dict[str, Any]) -> None:
        log_data |= {"time": _stamp(record.created), "level": record.levelname.lower(), "event": "library"}
        super().add_fields(log_data, record, message_dict)

    def formatException(self, ei: Any) -> str:
        return unexpected(ei[1]) if ei[1] else ""


_ENCODER = json.JSONEncoder(default=str, check_circular=False)
_FORMATTER = _Formatter(json_serializer=lambda fields, **_: _ENCODER.encode(fields))


def _stamp(seconds: float) -> str:
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{int(seconds % 1 * 1000):03}Z"


def configure() -> LogOutput:
    output = LogOutput(2)
    handler = logging.StreamHandler(output)
    handler.setFormatter(_FORMATTER)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    log.setLevel(logging.INFO)
    logging.getLogger("urllib3").setLevel(logging.CRITICAL)  # Its warnings quote parts of a reply.
    logging.captureWarnings(True)
    logging.raiseExceptions = False
    sys.excepthook = lambda _, error, __: crashed(error)
    threading.excepthook = lambda info: crashed(info.exc_value)
    sys.unraisablehook = lambda info: crashed(info.exc_value)
    return output


def crashed(error: BaseException | None) -> None:
    if error is not None:
        log.error(unexpected(error), extra={"event": "bug"})
