import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

MOVED = "/moved"  # The proxy leads to Vault under this prefix too.


@pytest.fixture
def front(vault):
    """A proxy before Vault, for what this Vault cannot stage: Enterprise, old versions and balancers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            server.seen.append(dict(self.headers))
            server.request.headers = self.headers
            if not (answer := server.intercept(self.path, body)):
                headers = {"X-Vault-Token": self.headers["X-Vault-Token"]}
                url = vault.url + self.path.removeprefix(MOVED)
                reply = session.request(self.command, url, json=body, headers=headers)
                answer = reply.status_code, reply.content
            self.send_response(answer[0])
            if answer[0] == 307:
                self.send_header("Location", answer[1].decode())
            for name, value in (answer[2] if answer[2:] else {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer[1])

        do_POST = do_GET

        def log_message(self, *_):
            pass

    session = requests.Session()
    session.trust_env = False
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.seen, server.intercept = f"http://127.0.0.1:{server.server_port}", [], lambda *_: None
        server.request = threading.local()  # For `intercept`, which runs in the request's thread.
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
