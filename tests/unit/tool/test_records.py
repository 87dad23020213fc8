"""The records in the Lease, which other nodes and other releases read."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given

from kmsplugin.tool.checks.facts import DaemonKeys
from kmsplugin.tool.checks.identify import LocalKnowledge, record_of, recorded_keys, recorded_rules
from kmsplugin.tool.encryption.rules import Rules
from kmsplugin.tool.etcd.values import Provider
from kmsplugin.tool.kube import records
from kmsplugin.tool.kube.apiservers import Observation
from kmsplugin.tool.kube.digest import digest
from tests.harness.processes import ROOT
from tests.unit.test_properties import edits

ANNOTATIONS = json.loads((ROOT / "tests/vectors/lease.json").read_text())["annotations"]
V1, V2 = "local:v1:c30a8327ca4a69b7", "local:v2:51f77457853d8760"


def test_what_a_release_wrote_keeps_its_meaning():
    found = records.decode(ANNOTATIONS | {"another.example/note": "not ours"})
    one, two, three = found.nodes
    assert not found.unreadable and (one.host, one.time, one.started, one.reloaded) == (
        "cp-1",
        1798531200,
        1798520000.25,
        1798530000,
    )
    assert one.identity == digest("apiserver-one") and two.identity is None
    secrets = (
        Provider("kms:v2:kmsplugin"),
        Provider("aescbc:v1:key1", "9e63a50f58ec04d6"),
        Provider("kms:v2:other", endpoint="unix:///run/other.sock"),
        Provider("identity"),
    )
    assert recorded_rules(one) == Rules({"secrets": secrets, "*.example.com": (Provider("identity"),)})
    assert (recorded_rules(two), recorded_rules(three)) == (None, Rules({}))
    shown = SimpleNamespace(now=one.time, key_digests={"kms:v2:kmsplugin": digest(f"{V1}+h")})
    assert recorded_keys(one, shown) == DaemonKeys(f"{V1}+h", {V1, V2}, {f"{V2}+h"})
    assert [(lock.host, lock.doing, lock.shared, lock.until) for lock in found.locks] == [
        ("cp-1", "restarting its apiserver", False, 1798531290),
        ("cp-2", "loading a file for `enable`", True, 1798531290),
    ]


def test_we_write_every_field_that_a_release_reads_under_the_same_name():
    newer_fields = ("file_digest", "process")

    def essence(text):
        fields = json.loads(text)
        if keys := fields.get("keys"):
            fields["keys"] = keys["writes"], set(keys["holds"]), set(keys["upcoming"])
        return {name: value for name, value in fields.items() if name not in newer_fields}

    found = records.decode(ANNOTATIONS)
    written = {name: text for each in (*found.nodes, *found.locks) for name, text in records.encode(each).items()}
    assert written.keys() == ANNOTATIONS.keys()
    assert all(essence(written[name]) == essence(text) for name, text in ANNOTATIONS.items())


@pytest.mark.parametrize("name", list(ANNOTATIONS)[::3])
@pytest.mark.parametrize("text", ["", "null", "{}", "[" * 100_000, '{"later":' + "[" * 100_000], ids=range(5))
def test_one_that_cannot_be_read_is_named_and_the_others_still_count(name, text):
    found = records.decode(ANNOTATIONS | {name: text})
    assert found.unreadable == [name] and len(found.nodes + found.locks) == len(ANNOTATIONS) - 1


@pytest.mark.parametrize("field", ["holds", "upcoming", "writes", "by_name", "fingerprint", "key_digests"])
def test_a_renamed_field_does_not_pass_for_an_empty_one(field):
    name, text = next(iter(ANNOTATIONS.items()))
    assert records.decode({name: text.replace(f'"{field}"', '"renamed"')}).unreadable == [name]


@given(edits(next(iter(ANNOTATIONS.values()))))
def test_any_edit_gives_a_record_or_a_name(text):
    found = records.decode({next(iter(ANNOTATIONS)): text})
    assert len(found.nodes + found.unreadable) == 1


def test_a_record_ends_with_its_file_even_if_the_apiserver_hides_its_reloads_or_its_start():
    seen = Observation(
        "address", (1, 34), 100, 50, None, "sha256:a", 0, True, frozenset(), {}, {}, "", True, frozenset(), True
    )

    def rules_known(recorded, now):
        record = record_of("cp-2", recorded, Rules({}), DaemonKeys())
        (server,) = LocalKnowledge(None, None, [], DaemonKeys(), [record]).apiservers([], [now])
        return server.rules is not None

    assert rules_known(seen, seen) and not rules_known(seen, replace(seen, file_digest="sha256:b"))
    for hidden in (replace(seen, file_digest=None), replace(seen, started=0)):
        assert not rules_known(hidden, hidden)
