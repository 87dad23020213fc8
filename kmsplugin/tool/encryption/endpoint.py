"""The endpoint of a KMS provider, read as the apiserver reads it."""

import re
from pathlib import Path
from urllib.parse import unquote

from kmsplugin.daemon.address import SocketAddress

# What Go takes for a URL with the scheme unix: an opaque part, or a path with perhaps a host before it.
_ENDPOINT = re.compile(
    r"(?i:unix):(?:[^/?#][^?#]*|(?://[\w.~!$&'()*+,;=@-]*(?::[0-9]*)?(?=[/?#]|$)|(?!//))(?P<path>/[^?#]*)?)(?:[?#].*)?"
)


def endpoint_path(endpoint: str) -> str | None:
    """The path that the apiserver takes from a provider's endpoint, which may be empty. None if it refuses it."""
    found = _ENDPOINT.fullmatch(endpoint)
    if (
        found is None
        or re.search(r"[\x00-\x1f\x7f]", endpoint)
        or re.search("%(?![0-9a-fA-F]{2})", found["path"] or "")
    ):
        return None
    return unquote(found["path"] or "")


def socket_of(endpoint: str) -> SocketAddress | None:
    """The socket that an endpoint names, if it names one."""
    try:
        path = endpoint_path(endpoint)
        return SocketAddress.parse(f"unix://{path}", Path("/")) if path else None
    except ValueError:
        return None
