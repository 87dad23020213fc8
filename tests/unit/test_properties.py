"""Seeded property tests of the formats and their parsers."""

import contextlib
import json
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from hypothesis import given
from hypothesis import strategies as st

from kmsplugin.daemon.backends.local import keyring
from kmsplugin.daemon.backends.pkcs11 import mechanisms
from kmsplugin.daemon.config.schema import Duration
from kmsplugin.daemon.errors import BadCiphertext, Unavailable
from kmsplugin.daemon.formats import envelope, keyid
from kmsplugin.daemon.formats.recovery import PublicKey
from kmsplugin.tool.etcd import layout
from kmsplugin.tool.etcd.opening import Opener
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.etcd.values import Provider
from tests.harness.processes import ROOT

KEYRING = json.loads(((ROOT / "tests/vectors") / "local.json").read_text())["keyring"]
KEY = bytes(range(32))


def edits(whole):
    """One stretch of `whole`, replaced by something else."""
    filler = st.binary(max_size=3) if isinstance(whole, bytes) else st.text('01Aa{}[]",:= \\é', max_size=3)
    return (
        st.tuples(st.integers(0, len(whole)), st.integers(0, 40), filler)
        .map(lambda edit: whole[: edit[0]] + edit[2] + whole[edit[0] + edit[1] :])
        .filter(lambda edited: edited != whole)
    )


@given(st.text(min_size=1, max_size=64), st.integers(1, 10**9 - 1), st.booleans(), st.sampled_from([None, "0123abcd"]))
def test_a_key_id_parses_back_whatever_the_keys_name(name, version, hierarchy, recovery):
    backend = keyid.backend_name("pkcs11", name)
    kek = keyid.kek_id(backend, version, keyid.fingerprint("test", name.encode()))
    text = keyid.key_id(kek, hierarchy=hierarchy, recovery=recovery)
    assert keyid.parse(text) == keyid.KeyId(kek, backend, version, hierarchy, recovery)
    assert len(text) <= 1024 and text.isascii() and keyid.parse(text + "\n") is None


@given(st.binary(min_size=1, max_size=512), st.binary(min_size=1, max_size=300), st.data())
def test_a_hierarchy_ciphertext_opens_and_no_edit_of_it_does(dek, carried, data):
    whole = envelope.Hierarchical.seal(KEY, carried, "id", dek).encode()
    assert envelope.decode(whole).unseal(KEY, "id") == dek
    with pytest.raises(BadCiphertext):
        form = envelope.decode(data.draw(edits(whole)))
        if isinstance(form, envelope.Direct):
            raise BadCiphertext  # The backend judges these, with the mode in the associated data.
        form.unseal(KEY, "id")


@given(st.sampled_from([b"", b"\1\1", b"\1\2", b"\1\2\0"]), st.binary(max_size=80))
def test_any_bytes_are_refused_or_are_the_only_spelling_of_what_they_decode_to(head, tail):
    with contextlib.suppress(BadCiphertext):
        assert envelope.decode(head + tail).encode() == head + tail


def test_a_keyring_is_written_back_as_it_was_read():
    assert keyring.decode(KEYRING.encode(), Path("k")).encode().decode() == KEYRING


@given(edits(KEYRING))
def test_a_damaged_keyring_is_refused_without_showing_a_key_and_never_gives_a_wrong_one(text):
    whole = keyring.decode(KEYRING.encode(), Path("k"))
    try:
        ring = keyring.decode(text.encode(errors="surrogatepass"), Path("k"))
    except Unavailable as error:
        assert not any(key["key"][10:20] in str(error) for key in json.loads(KEYRING)["keys"])
    else:
        assert {i: entry.material for i, entry in ring.by_id.items()} == {i: e.material for i, e in whole.by_id.items()}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("keyring-v1", "keyring-v3", "newer kmsplugin"),
        ('"active": 2', '"active": 7', "active version, 7"),
        ('"active": 2', '"active": 2, "keys": []', "given twice"),
        ('"active": 2', '"active": 2, "spare": []', "unknown field"),
        ('"version": 3', '"version": 4', "version 4 does not match"),
    ],
)
def test_a_keyring_that_is_wrong_says_how(old, new, cause):
    with pytest.raises(Unavailable, match=cause):
        keyring.decode(KEYRING.replace(old, new).encode(), Path("k"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_keyring_opens_however_it_was_saved(encoding):
    saved = KEYRING.replace("\n", "\r\n").encode(encoding)
    assert keyring.decode(saved, Path("k")).encode().decode() == KEYRING


@given(st.binary(min_size=32, max_size=32), st.data())
def test_a_mistyped_recovery_public_key_is_refused(raw, data):
    text = str(PublicKey(raw))
    assert PublicKey.parse(text) == PublicKey(raw)
    with pytest.raises(ValueError):
        PublicKey.parse(data.draw(edits(text).filter(lambda edited: edited.strip() != text)))


@given(st.integers(0, 999), st.integers(0, 999), st.integers(0, 999))
def test_the_parts_of_a_duration_add_up(hours, minutes, milliseconds):
    expected = hours * 3600 + minutes * 60 + milliseconds / 1000
    assert Duration.parse(f"{hours}h{minutes}m{milliseconds}ms") == pytest.approx(expected)


HEADS = [b"", b"k8s\0", b"k8s:enc:", b"k8s:enc:kms:v2:", b"k8s:enc:kms:v2:p:\x12\x01i\x1a\x01c"]
HEADS += [b"k8s:enc:aescbc:v1:k:", b"k8s:enc:aesgcm:v1:k:", b"k8s:enc:secretbox:v1:k:"]


@given(st.sampled_from(HEADS), st.binary())
def test_no_etcd_value_breaks_the_opener_or_passes_for_an_object(head, tail):
    providers = [Provider(f"{kind}:v1:k", "print") for kind in ("aescbc", "aesgcm", "secretbox")]
    opener = Opener(lambda provider, wrapped: bytes(32), {"print": bytes(32)})
    protection, plain = opener.open(b"/registry/secrets/a/b", head + tail, providers)
    assert (protection.outcome == "opens") == (plain is not None) != (head + tail).startswith(b"k8s:enc:")


@given(st.from_regex(r"[a-z]{1,8}", fullmatch=True), st.from_regex(r"[a-z]{1,5}\.[a-z]{2,3}", fullmatch=True))
def test_a_custom_resource_is_found_in_its_folder_by_each_name_that_covers_it(plural, group):
    key = f"{group}/{plural}/space/name"
    name = layout.locate(key)
    assert (name.resource, name.namespace, name.name) == (Resource(plural, group), "space", "name")
    for chosen in map(Resource.parse, (f"{plural}.{group}", f"*.{group}", "*.*")):
        assert key.startswith(layout.folder_of(chosen)) and layout.chooses(chosen, name.resource)
    assert not layout.chooses(Resource.parse("*."), name.resource)


def test_oaep_with_sha256_is_as_documented():
    """SoftHSM cannot decrypt it, so no frozen vector has it."""
    private = rsa.generate_private_key(65537, 2048)
    blob = mechanisms.oaep_wrap(private.public_key(), KEY, b"context", mechanisms.OAEP_SHA256)
    digest = hashes.Hash(hashes.SHA256())
    digest.update(b"context")
    opened = private.decrypt(blob[1:], padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), None))
    assert (blob[0], opened) == (3, digest.finalize() + KEY)
