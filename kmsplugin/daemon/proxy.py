"""Forward proxies, for both Vault and the Kubernetes API."""

from typing import Any
from urllib.parse import unquote, urlsplit

import urllib3

SCHEMES = ("http", "https", "socks5")


def pool_manager(proxy: str | None, **options: Any) -> urllib3.PoolManager:
    """urllib3 takes nothing from the environment. `options` are those of its connection pools."""
    if proxy is None:
        return urllib3.PoolManager(**options)
    if proxy.startswith("socks5:"):
        from urllib3.contrib.socks import SOCKSProxyManager

        # As in Go, the proxy resolves the server's name.
        return SOCKSProxyManager(proxy.replace("socks5:", "socks5h:", 1), **options)
    login = unquote(urlsplit(proxy).netloc.rpartition("@")[0])
    return urllib3.ProxyManager(proxy, proxy_headers=urllib3.make_headers(proxy_basic_auth=login or None), **options)


def through(proxy: str | None) -> str:
    """Names the proxy in an error, without its password."""
    return f" through the proxy {urlsplit(proxy).netloc.rpartition('@')[2]}" if proxy else ""


def is_url(text: str, schemes: tuple[str, ...]) -> bool:
    try:
        url = urllib3.util.parse_url(text)
    except ValueError:
        return False
    return text.partition("://")[0] in schemes and bool(url.host)
