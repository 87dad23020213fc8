"""The files of a rollout, from any valid file: nodes may be one stage apart, and nothing loses its encryption."""

import itertools

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from kmsplugin.daemon.errors import ConfigError
from kmsplugin.tool.encryption.document import IDENTITY, providers_of
from kmsplugin.tool.encryption.stages import away_from_kmsplugin, toward_kmsplugin
from kmsplugin.tool.encryption.validation import ApiserverOptions, refusals
from kmsplugin.tool.etcd.resources import SECRETS
from tests.unit.tool.test_edit import ADDRESS, NAMES, OBJECTS, OURS, RULES


def assert_neighbours_read_each_other(*files):
    assert not [refusal for file in files for refusal in refusals(file, ApiserverOptions())]
    for one, other in itertools.pairwise(files):
        for resource in OBJECTS:
            first, second = providers_of(one, resource), providers_of(other, resource)
            assert first[0] in second and second[0] in first, resource


@settings(max_examples=400)
@given(st.lists(RULES, max_size=3), st.lists(st.sampled_from(NAMES), max_size=2))
def test_there_and_back(rules, named):
    assume(not any(refusals(rules, ApiserverOptions())) and not any(OURS in rule.providers for rule in rules))
    try:
        there = toward_kmsplugin(rules, named, [], ADDRESS, ApiserverOptions())
    except ConfigError as error:
        assert "no order" in str(error)
        return
    assume(isinstance(there.read, list))
    assert_neighbours_read_each_other(rules, there.read, there.write, there.drop)
    encrypted = [each for each in OBJECTS if providers_of(rules, each)[0] != IDENTITY]
    assert all(providers_of(there.drop, each) == [OURS] for each in (SECRETS, *encrypted))

    # `enable` keeps the file as it was. Release 8733a28 kept that of stage 2.
    for kept in (rules, there.write):
        back = away_from_kmsplugin(there.drop, kept, ADDRESS, ApiserverOptions())
        assert_neighbours_read_each_other(there.drop, back.read, back.write, back.drop)
        assert not any(OURS in rule.providers for rule in back.drop)
        assert all(providers_of(file, each)[0] != IDENTITY for each in encrypted for file in (back.write, back.drop))
