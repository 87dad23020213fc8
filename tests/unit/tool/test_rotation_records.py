"""The records of a rotation on several nodes, which other nodes and other releases read."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from msgspec.structs import replace

from kmsplugin.daemon.backends.local import keyring
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats.recovery import PrivateKey
from kmsplugin.tool.kube import rotation_records as records
from kmsplugin.tool.kube.digest import digest
from tests.harness import decoder
from tests.harness.processes import ROOT
from tests.unit.test_properties import edits

VECTOR = json.loads((ROOT / "tests/vectors/rotation.json").read_text())
ANNOTATIONS, SEED = VECTOR["annotations"], bytes.fromhex(VECTOR["one_time_key"])
OLD, NEW = (keyring.decode(VECTOR[name].encode(), Path(name)) for name in ("keyring", "new_key"))
HOLDER, OFFER = (records.decode(name, text, OLD.by_id) for name, text in ANNOTATIONS.items())
COPY, KEY = HOLDER.copies[digest(OFFER.public_key)], PrivateKey(SEED, post_quantum=True)


def test_the_vector_opens_for_us_and_for_a_decoder_written_from_the_manual():
    assert records.open_copy(COPY, KEY, OFFER, HOLDER.new) == NEW.entries[0]
    holder, offer = (decoder.read_rotation_record(text, VECTOR["keyring"]) for text in ANNOTATIONS.values())
    assert decoder.open_rotation_copy(holder, offer, SEED) == VECTOR["new_key"]


def test_we_write_what_the_vector_has():
    written = {records.name_for(each.host): records.encode(each, OLD.entries[0]) for each in (HOLDER, OFFER)}
    assert written == ANNOTATIONS
    assert records.open_copy(records.seal_copy(NEW.entries[0], OFFER), KEY, OFFER, HOLDER.new) == NEW.entries[0]


@pytest.mark.parametrize("change", [{"cluster": "other"}, {"host": "cp-3"}, {"begun": 1}, {"old": HOLDER.new}], ids=str)
def test_a_copy_opens_only_for_its_own_cluster_node_and_rotation(change):
    with pytest.raises(KmsError):
        records.open_copy(COPY, KEY, replace(OFFER, **change), HOLDER.new)


def test_a_record_counts_only_in_its_own_place_and_for_its_own_keyring():
    name, text = next(iter(ANNOTATIONS.items()))
    with pytest.raises(records.NotAuthentic, match="another node's place"):
        records.decode(records.name_for("cp-3"), text, OLD.by_id)
    with pytest.raises(records.NotAuthentic, match="another keyring"):
        records.decode(name, text, NEW.by_id)


def test_no_key_is_sealed_to_a_key_that_is_not_post_quantum():
    classic = str(PrivateKey.generate(post_quantum=False).public)
    with pytest.raises(KmsError, match="no one-time key"):
        records.seal_copy(NEW.entries[0], replace(OFFER, public_key=classic))


@given(edits(ANNOTATIONS[records.name_for(OFFER.host)]))
def test_any_edit_is_refused_or_changes_nothing(text):
    try:
        assert records.decode(records.name_for(OFFER.host), text, OLD.by_id) == OFFER
    except records.NotAuthentic as error:
        assert str(error).isprintable()
