import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import requests


@pytest.fixture
def front(vault):
    """A proxy before Vault, for what this Vault cannot stage: Enterprise, old versions and balancers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            server.seen.append(dict(self.headers))
            if not (answer := server.intercept(self.path, body)):
                headers = {"X-Vault-Token": self.headers["X-Vault-Token"]}
                reply = session.request(self.command, vault.url + self.path, json=body, headers=headers)
                answer = reply.status_code, reply.content
            self.send_response(answer[0])
            if answer[0] == 307:
                self.send_header("Location", answer[1].decode())
            self.end_headers()
            self.wfile.write(answer[1])

        do_POST = do_GET

        def log_message(self, *_):
            pass

    session = requests.Session()
    session.trust_env = False
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen, server.intercept = f"http://127.0.0.1:{server.server_port}", [], lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
