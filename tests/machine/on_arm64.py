"""arm64.sh runs this against the arm64 package. What it writes must open on this machine's processor too."""

import os
import sys
from pathlib import Path

import pytest

from tests.harness.plugin import DEK, cli


@pytest.mark.parametrize("kind", ["local", "vault", "pkcs11", "sealed"])
def test_a_round_trip(plugin, transit, vault, softhsm, new_swtpm, folder, kind):
    native = {
        "local": plugin.local,
        "sealed": plugin.local | {"tpm": new_swtpm().tcti},
        "vault": transit.backend(address=vault.tls_url, ca_file=vault.ca.file, timeout="30s"),
        "pkcs11": softhsm.backend(timeout="60s"),
    }[kind]
    emulated = native | ({"module": os.environ["ARM64_SOFTHSM"]} if kind == "pkcs11" else {})
    public = cli("recovery-key", folder / "key", "--post-quantum").stdout.strip()
    plugin.configure(emulated, recovery_public_key=public, cache={"size": 0})
    if kind != "vault":
        plugin.run("key", "init", *(["--tpm"] if kind == "sealed" else []))
    wrapped = plugin.start().encrypt()
    assert plugin.decrypt(wrapped) == DEK
    assert (
        plugin.configure(native).restart(command=[Path(sys.executable).with_name("kmsplugin")]).decrypt(wrapped) == DEK
    )
