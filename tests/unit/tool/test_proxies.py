"""Why no library chooses the proxy. tests/integration/differential holds our own choice to kubectl's."""

import os

import pytest
import requests.utils

from kmsplugin.tool.kube.proxies import proxy_for


@pytest.mark.parametrize(
    ("server", "no_proxy"),
    [
        ("https://127.0.0.1:6443", "example.com"),
        ("https://[fd00::1]:6443", "fd00::/8"),
        ("https://api.example.com:6443", "*.example.com"),
    ],
)
def test_requests_and_urllib_would_use_a_proxy_where_kubectl_does_not(monkeypatch, server, no_proxy):
    monkeypatch.setattr(os, "environ", {"HTTPS_PROXY": "http://proxy.invalid", "NO_PROXY": no_proxy})
    assert proxy_for(server) is None and proxy_for("https://elsewhere.invalid") == "http://proxy.invalid"
    # This asks urllib too.
    assert not requests.utils.should_bypass_proxies(server, None)
