"""The connection by which the cause of a failure to reach etcd is found."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

from kmsplugin.tool.etcd.dialer import Dialer, EtcdLogin
from tests.harness.pki import Authority


def test_it_asks_for_http_2_as_grpc_does(folder):
    ca = Authority(folder)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*ca.issue("etcd"))
    context.set_alpn_protocols(["http/1.1", "h2"])
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        dialer = Dialer(f"https://127.0.0.1:{server.getsockname()[1]}", EtcdLogin(ca.file))
        diagnosis = pool.submit(dialer.diagnose)
        with context.wrap_socket(server.accept()[0], server_side=True) as connection:
            connection.send(b"x")
            assert connection.selected_alpn_protocol() == "h2" and diagnosis.result() is None
