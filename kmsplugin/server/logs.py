"""One JSON object a line, on standard error."""

import functools
import json
import logging
import sys
import threading
import time
from typing import Any

from pythonjsonlogger.json import JsonFormatter

from kmsplugin.core.errors import unexpected
from kmsplugin.server.output import LogOutput

log = logging.getLogger("kmsplugin")
output = LogOutput(2)


class _Formatter(JsonFormatter):
    """JSON escapes every control and non-ASCII character, so no text can end a line or start one."""

    def add_fields(self, log_data: dict[str, Any], record: logging.LogRecord, message_dict: dict[str, Any]) -> None:
        log_data |= {"time": _stamp(record.created), "level": record.levelname.lower(), "event": "library"}
        super().add_fields(log_data, record, message_dict)

    def formatException(self, ei: Any) -> str:
        return unexpected(ei[1]) if ei[1] else ""


_ENCODER = json.JSONEncoder(default=str, check_circular=False)
_FORMATTER = _Formatter(json_serializer=lambda fields, **_: _ENCODER.encode(fields))


def log_call(level: str, message: str, fields: dict[str, object]) -> None:
    """Writes a call's line before the call is answered. A LogRecord would cost more than a cached Decrypt."""
    line = _FORMATTER.serialize_log_record(
        {"time": _stamp(time.time()), "level": level, "event": "call", "message": message, **fields}
    )
    output.write(line + "\n")


def catch_up() -> None:
    """Writes what has been waiting for the log's reader, and then says how much was lost."""
    output.flush()
    if lines := output.take_unreported():
        log.warning(f"{lines} log line(s) were dropped", extra={"event": "log_dropped", "lines": lines})


def _stamp(seconds: float) -> str:
    return f"{_whole_second(int(seconds))}.{int(seconds % 1 * 1000):03}Z"


@functools.lru_cache(1)
def _whole_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def configure() -> None:
    handler = logging.StreamHandler(output)
    handler.setFormatter(_FORMATTER)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    log.setLevel(logging.INFO)
    logging.captureWarnings(True)
    logging.raiseExceptions = False
    sys.excepthook = lambda _, error, __: crashed(error)
    threading.excepthook = lambda info: crashed(info.exc_value)
    sys.unraisablehook = lambda info: crashed(info.exc_value)


def crashed(error: BaseException | None) -> None:
    if error is not None:
        log.error(unexpected(error), extra={"event": "bug"})
