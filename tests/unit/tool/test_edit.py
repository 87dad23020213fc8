"""Adding kmsplugin to any valid EncryptionConfiguration keeps everything readable."""

from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kmsplugin.daemon.address import SocketAddress
from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool.encryption.document import IDENTITY, Rule, providers_of
from kmsplugin.tool.encryption.edit import add_plugin
from kmsplugin.tool.encryption.validation import ApiserverOptions, refusals
from kmsplugin.tool.etcd.resources import Resource
from kmsplugin.tool.kube.served import Served, full_name
from tests.harness.providers import AESCBC, kms

ADDRESS = SocketAddress.parse("/run/kms.sock", Path("/"))
NAMES = [Resource.parse(name) for name in ("secrets", "events", "a.x.io", "b.x.io", "*.", "*.x.io", "*.*")]
OBJECTS = [Resource.parse(name) for name in ("secrets", "events", "pods", "a.x.io", "b.x.io", "c.x.io", "d.y.io")]
OURS = kms("kmsplugin", "/run/kms.sock")
PROVIDERS = [IDENTITY, AESCBC, {"secretbox": AESCBC["aescbc"]}, kms("other", "/other.sock"), OURS]
RULES = st.builds(
    Rule,
    st.lists(st.sampled_from(NAMES), min_size=1, max_size=2, unique=True).map(tuple),
    st.lists(st.sampled_from(PROVIDERS), min_size=1, max_size=3, unique_by=repr).map(tuple),
)


@settings(max_examples=600)
@given(
    st.lists(RULES, max_size=3),
    st.lists(st.sampled_from(NAMES), min_size=1, max_size=3),
    st.sampled_from(["write", "read", "off"]),
)
def test_any_edit_is_valid_keeps_every_reader_and_changes_writers_only_as_asked(rules, chosen, mode):
    assume(not any(refusals(rules, ApiserverOptions())))
    try:
        edit = add_plugin(rules, chosen, ADDRESS, ApiserverOptions(), mode=mode)
    except ConfigError as error:
        assert "no order" in str(error) or (mode == "read" and "--read-only" in str(error))
        return
    assert not any(refusals(edit.rules, ApiserverOptions()))
    for resource in OBJECTS:
        before, after = providers_of(rules, resource), providers_of(edit.rules, resource)
        assert all(provider in after for provider in before)
        if resource in chosen:
            assert OURS in after
        if mode == "read" or OURS not in after:
            assert after[0] == before[0]
        else:
            assert after[0] == (OURS if mode == "write" else IDENTITY)


SERVED = [
    Served(Resource.parse(name), "", True, aliases)
    for name, *aliases in map(
        str.split,
        (
            "configmaps configmap cm",
            "deployments.apps deployment",
            "tokens.x.io token",
            "events event",
            "events.events.k8s.io event",
            "keys.x.io key",
            "keys.y.io key",
        ),
    )
]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("cm", "configmaps"),
        ("configmap", "configmaps"),
        ("tokens", "tokens.x.io"),
        ("token.x.io", "tokens.x.io"),
        ("deployments.v1.apps", "deployments.apps"),
        ("event", "events"),
        ("*.x.io", "*.x.io"),
        ("later.z.io", "later.z.io"),
        ("*.*", "*.*"),
    ],
)
def test_a_resource_may_be_spelt_as_kubectl_takes_it(given, meant):
    assert str(full_name(Resource.parse(given), SERVED)) == meant


@pytest.mark.parametrize("given", ["keys", "secrest", "pods.apps", "*.app", "rolez.rbac.authorization.k8s.io"])
def test_a_name_that_would_encrypt_nothing_is_refused(given):
    with pytest.raises(ConfigError, match=r"no resource|could mean"):
        full_name(Resource.parse(given), SERVED)
