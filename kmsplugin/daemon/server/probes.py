"""The HTTP port: /metrics, /livez and /readyz."""

import asyncio
import socket
import socketserver
import sys
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

from kmsplugin.daemon.config.schema import ListenAddress
from kmsplugin.daemon.core.report import Report
from kmsplugin.daemon.server.logs import crashed

_TIMEOUT = 3.0
# Anyone who reaches the port could otherwise use up the threads and files that the backends need.
_CONNECTIONS = 16


class ProbeServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True

    def __init__(self, address: ListenAddress, report: Callable[[], Report], render: Callable[[Report], bytes]) -> None:
        self.address = address
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self._report = report
        self._render = render
        self._loop = asyncio.get_running_loop()
        self._slots = threading.Semaphore(_CONNECTIONS)
        super().__init__((address.host, address.port), _Handler)
        threading.Thread(target=self.serve_forever, args=(0.2,), daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def answer(self, path: str) -> tuple[int, bytes]:
        if path not in ("/livez", "/readyz", "/metrics"):
            return 404, b"try /metrics, /livez or /readyz\n"
        try:
            # Going through the event loop shows that it runs, and keeps the core single-threaded.
            report = asyncio.run_coroutine_threadsafe(self._ask(), self._loop).result(_TIMEOUT)
        except (TimeoutError, RuntimeError):
            return 503, b"the daemon is stuck or stopping\n"
        if path == "/metrics":
            return 200, self._render(report)
        cause = report.socket_problem or report.healthz
        return (200, b"ok\n") if path == "/livez" or cause == "ok" else (503, f"{cause}\n".encode())

    async def _ask(self) -> Report:
        return self._report()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self._slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exception(), OSError):
            crashed(error)


class _Handler(BaseHTTPRequestHandler):
    server: ProbeServer
    timeout = _TIMEOUT

    def do_GET(self) -> None:
        status, body = self.server.answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
