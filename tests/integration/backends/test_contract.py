"""What every backend promises, shown on each real one."""

import contextlib
import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kmsplugin.daemon.backends.pkcs11.pins import RejectedPins
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.errors import BadCiphertext, KmsError, UnknownKey
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.keys.opening import open_admin
from tests.harness.plugin import DEK, refusal
from tests.harness.vault import TransitKey

KINDS = ["local", "vault", "softhsm-aes", "nss-aes", "softhsm-rsa", "nss-rsa", "tpm-rsa"]
DERIVING = KINDS[:4]


@pytest.fixture
def configured(request, plugin):
    """A node whose backend has no key yet, and whose credentials may make one."""
    if request.param == "vault":
        vault = request.getfixturevalue("vault")
        root = {"method": "token", "token_file": vault.root_token_file}
        plugin.configure(TransitKey(vault, create=False).backend(auth=root))
    elif request.param != "local":
        token, _, key_type = request.param.replace("rsa", "rsa-2048").partition("-")
        plugin.configure(request.getfixturevalue(token).backend(key_type=key_type, timeout="60s"))
    return plugin


@pytest.fixture
def connect(configured):
    def connect():
        return contextlib.closing(open_admin(ConfigSource(configured.config).load().backend[0], RejectedPins()))

    return connect


@pytest.mark.parametrize("configured", KINDS, indirect=True)
def test_every_version_keeps_its_id_and_opens_for_another_client(connect):
    with connect() as backend:
        keks = [backend.init(), backend.rotate(stage=False), backend.rotate(stage=False)]
        wrapped = [backend.wrap(kek, DEK, b"context") for kek in keks]
        with pytest.raises(KmsError, match="key rotate"):
            backend.init()
    assert [keyid.parse(kek.id).version for kek in keks] == [1, 2, 3]
    assert all(kek.created and keyid.parse(kek.id).backend == backend.name for kek in keks)
    with connect() as backend:
        listing = backend.list_keys()
        assert (list(listing.keys), listing.active) == (keks, keks[2])
        assert [backend.unwrap(kek, blob, b"context") for kek, blob in zip(keks, wrapped, strict=True)] == [DEK] * 3


@pytest.mark.parametrize("configured", KINDS, indirect=True)
def test_a_ciphertext_opens_only_whole_with_its_own_key_and_context(connect):
    with connect() as backend:
        first, second = backend.init(), backend.rotate(stage=False)
        blob = backend.wrap(first, DEK, b"context")
        assert DEK not in blob and blob != backend.wrap(first, DEK, b"context")
        flipped = [0, 1, len(blob) - 1, *random.Random(1).sample(range(len(blob)), 4)]
        damaged = [blob[:at] + bytes([blob[at] ^ 1]) + blob[at + 1 :] for at in flipped]
        damaged += [b"", blob[:1], blob[:13], blob[:29], blob[:-1], blob + b"\0"]
        attempts = [(first, bad, b"context") for bad in damaged] + [(first, blob, b"other"), (second, blob, b"context")]
        for attempt in attempts:
            with pytest.raises(BadCiphertext):
                backend.unwrap(*attempt)
        assert backend.unwrap(first, blob, b"context") == DEK


@pytest.mark.parametrize("configured", KINDS, indirect=True)
def test_a_key_that_is_not_there_is_unknown_and_is_never_made(connect):
    with connect() as backend:
        kek = backend.init()
        blob = backend.wrap(kek, DEK, b"context")
        absent = replace(kek, id=kek.id.replace(":v1:", ":v7:"), version=7)
        remade = replace(kek, id=kek.id[:-16] + "0" * 16)
        for call in (
            lambda: backend.unwrap(absent, blob, b"context"),
            lambda: backend.wrap(absent, DEK, b"context"),
            lambda: backend.wrap(remade, DEK, b"context"),
        ):
            with pytest.raises(UnknownKey):
                call()
        assert backend.list_keys().keys == (kek,)


@pytest.mark.parametrize("configured", KINDS, indirect=True)
def test_many_threads_can_share_it(connect):
    with connect() as backend, ThreadPoolExecutor(8) as pool:
        kek, deks = backend.init(), [bytes([number]) * 32 for number in range(16)]
        assert list(pool.map(lambda dek: backend.unwrap(kek, backend.wrap(kek, dek, b"x"), b"x"), deks)) == deks


@pytest.mark.parametrize("configured", DERIVING, indirect=True)
def test_every_client_derives_one_secret_for_each_version(connect):
    with connect() as backend:
        keks = backend.init(), backend.rotate(stage=False)
        derived = [backend.derive(kek) for kek in keks]
    with connect() as backend:
        assert [backend.derive(kek) for kek in keks] == derived
    assert derived[0] != derived[1] and len(derived[0]) == 32


@pytest.mark.parametrize("configured", DERIVING, indirect=True)
def test_data_opens_whichever_way_the_hierarchy_is_set_later(configured):
    configured.run("key", "init")
    (configured.folder / "keyring.recovery.pem").unlink(missing_ok=True)
    plugin = configured.configure(cache={"size": 0}).start()
    deks = [b"x", DEK, bytes(512)]
    direct = [plugin.encrypt(dek) for dek in deks]
    plugin.reload(key_hierarchy=True)
    sealed = [plugin.encrypt(dek) for dek in deks]
    assert sealed[0].key_id == re.sub(r"(\+r\w+)?$", r"+h\1", direct[0].key_id, count=1) == plugin.status().key_id
    plugin.run("key", "rotate")
    for hierarchy in (True, False):
        plugin.configure(key_hierarchy=hierarchy).restart()
        assert [plugin.decrypt(wrapped) for wrapped in direct + sealed] == deks * 2
        assert refusal(plugin.decrypt, sealed[1], key_id=direct[1].key_id)[0] == "INVALID_ARGUMENT"
        for at in (1, 3, 20, -1):
            altered = bytearray(sealed[1].ciphertext)
            altered[at] ^= 1
            assert refusal(plugin.decrypt, sealed[1], ciphertext=bytes(altered))[0] == "INVALID_ARGUMENT"
