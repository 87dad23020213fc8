"""Real nginx, HAProxy and tinyproxy, each on a loopback port."""

import contextlib
import socket

from tests.harness.processes import Process, free_port, tool


@contextlib.contextmanager
def nginx(folder, upstream, settings="", host="127.0.0.1", tls=None):
    """Yields the port of a gateway to `upstream`. `tls` is its certificate and key."""
    port, config = free_port(), folder / "nginx.conf"
    paths = "".join(
        f"{kind}_temp_path {folder}/nginx;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    ssl = f"ssl; ssl_certificate {tls[0]}; ssl_certificate_key {tls[1]}" if tls else ""
    config.write_text(f"""
        daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
        http {{
            access_log off; {paths}
            server {{ listen {host}:{port} {ssl}; {settings} location / {{ proxy_pass {upstream}; }} }}
        }}
    """)
    with _serving([tool("nginx"), "-e", "stderr", "-c", config], folder / "nginx.log", host, port):
        yield port


@contextlib.contextmanager
def haproxy(folder, first_port, backup_port):
    """Yields the URL of a TCP balancer, which leaves open connections alone when it takes the first Vault out."""
    port, config = free_port(), folder / "haproxy.cfg"
    config.write_text(f"""
global
    maxconn 200
listen vault
    bind 127.0.0.1:{port}
    mode tcp
    timeout connect 5s
    timeout client 1h
    timeout server 1h
    option httpchk GET /v1/sys/health
    server first 127.0.0.1:{first_port} check inter 100ms fall 1
    server second 127.0.0.1:{backup_port} backup
""")
    with _serving([tool("haproxy"), "-db", "-f", config], folder / "haproxy.log", "127.0.0.1", port):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def tinyproxy(folder, user, password):
    """Yields the host and port of a forward proxy, which logs to tinyproxy.log."""
    port, config = free_port(), folder / "tinyproxy.conf"
    config.write_text(f"Port {port}\nListen 127.0.0.1\nTimeout 600\nLogLevel Connect\nBasicAuth {user} {password}\n")
    with _serving([tool("tinyproxy"), "-d", "-c", config], folder / "tinyproxy.log", "127.0.0.1", port):
        yield f"127.0.0.1:{port}"


@contextlib.contextmanager
def _serving(command, log, host, port):
    def listens():
        with socket.socket() as probe:
            return probe.connect_ex((host, port)) == 0

    process = Process(command, log)
    try:
        process.wait_until(listens, "it listened")
        yield
    finally:
        process.kill()
