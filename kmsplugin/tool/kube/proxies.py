"""Which proxy the environment gives a server, by the rules of Go's HTTP client, which kubectl follows.

The rules of urllib and requests differ, so that our request could go through a proxy where kubectl's does not.
tests/unit/tool/test_proxies.py shows where.
"""

import contextlib
import ipaddress
import os
from urllib.parse import urlsplit

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def proxy_for(server: str) -> str | None:
    url = urlsplit(server)
    proxy = _variable(f"{url.scheme}_proxy")
    host = url.hostname or ""
    port = url.port or (443 if url.scheme == "https" else 80)
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        address = None
    if not proxy or host == "localhost" or (address and address.is_loopback):
        return None
    exemptions = [entry.strip() for entry in _variable("no_proxy").lower().split(",")]
    if any(_exempts(entry, host, address, port) for entry in exemptions if entry):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _exempts(entry: str, host: str, address: _Address | None, port: int) -> bool:
    with contextlib.suppress(ValueError):
        if entry == "*" or (address and address in ipaddress.ip_network(entry, strict=False)):
            return True
    name, _, only_port = entry.rpartition(":")
    if not only_port.isdecimal():
        name, only_port = entry, ""
    name = name.strip("[]").removeprefix("*")
    # A name stands for itself and its subdomains, and one with a leading dot for the subdomains alone.
    matches = host == name or (not address and host.endswith("." + name.removeprefix(".")))
    return matches and only_port in ("", str(port))


def _variable(name: str) -> str:
    return os.environ.get(name.upper()) or os.environ.get(name, "")
