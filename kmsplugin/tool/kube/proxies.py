"""Which proxy the environment gives a server, by the rules of Go's HTTP client, which kubectl follows."""

import contextlib
import ipaddress
import os
from urllib.parse import urlsplit


def proxy_for(server: str) -> str | None:
    url = urlsplit(server)
    proxy, host, port = (
        _variable(f"{url.scheme}_proxy"),
        url.hostname or "",
        url.port or (443 if url.scheme == "https" else 80),
    )
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        address = None
    if not proxy or host == "localhost" or (address and address.is_loopback):
        return None
    for entry in filter(None, (each.strip() for each in _variable("no_proxy").lower().split(","))):
        with contextlib.suppress(ValueError):
            if entry == "*" or (address and address in ipaddress.ip_network(entry, strict=False)):
                return None
        name, _, only_port = entry.rpartition(":") if entry.rpartition(":")[2].isdecimal() else (entry, "", "")
        name = name.strip("[]").removeprefix("*")
        # A name stands for itself and its subdomains, and one with a leading dot for the subdomains alone.
        matches = host == name or (not address and host.endswith("." + name.removeprefix(".")))
        if matches and only_port in ("", str(port)):
            return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _variable(name: str) -> str:
    return os.environ.get(name.upper()) or os.environ.get(name, "")
