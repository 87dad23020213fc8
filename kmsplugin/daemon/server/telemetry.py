"""Turns metrics on and off with the config. While they are off, their library is not even imported."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from kmsplugin.daemon.config.schema import ListenAddress
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.server.logs import log

if TYPE_CHECKING:
    from kmsplugin.daemon.server.metrics import Metrics
    from kmsplugin.daemon.server.probes import ProbeServer


class Telemetry:
    def __init__(self, report: Callable[[], Report]) -> None:
        self._report = report
        self._metrics: Metrics | None = None
        self._server: ProbeServer | None = None
        self.problem: str | None = None

    def on_call(self, method: str, code: str, seconds: float) -> None:
        if self._metrics is not None:
            self._metrics.on_call(method, code, seconds)

    def on_backend_call(self, backend: str, operation: str, outcome: str, seconds: float) -> None:
        if self._metrics is not None:
            self._metrics.on_backend_call(backend, operation, outcome, seconds)

    async def listen(self, address: ListenAddress | None) -> None:
        if self._server is not None:
            if self._server.address == address:
                return
            server, self._server = self._server, None
            await asyncio.to_thread(server.stop)
        self.problem = None
        if address is None:
            return
        from kmsplugin.daemon.server.metrics import Metrics
        from kmsplugin.daemon.server.probes import ProbeServer

        self._metrics = self._metrics or Metrics()
        try:
            self._server = ProbeServer(address, self._report, self._metrics.render)
        except OSError as error:
            self.problem = f"no metrics: cannot listen on {address}: {error.strerror}; fix that, then reload the daemon"
            log.error(self.problem, extra={"event": "metrics"})
