"""What an import makes of any two keyrings."""

from hypothesis import given
from hypothesis import strategies as st

from kmsplugin.daemon.backends.local.keyring import Entry, Keyring
from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.keys.local import merge

KEYS = [[Entry.generate(version) for version in range(1, 6)] for _ in range(2)]


@st.composite
def rings(draw):
    family = KEYS[draw(st.sampled_from([0, 0, 0, 1]))]
    entries = draw(st.lists(st.sampled_from(family), min_size=1, unique=True))
    return Keyring(tuple(entries), draw(st.sampled_from([None, *(each.version for each in entries)])))


@given(st.none() | rings(), st.none() | rings(), rings(), st.booleans())
def test_a_merge_drops_nothing_and_can_be_repeated(ours, archive, offered, with_retired):
    held, archived = set(ours.entries if ours else ()), archive.entries if archive else ()
    try:
        merged = merge(ours, archived, offered, with_retired=with_retired)
    except KmsError:
        everything = {*held, *archived, *offered.entries}
        assert len({each.version for each in everything}) < len(everything) or (ours is None and archived)
        return
    result = set(merged.ring.entries)
    assert held <= result and result | set(merged.retired) == held | set(offered.entries)
    assert len({each.version for each in result}) == len(merged.ring.entries)
    assert merged.ring.active == (ours or offered).active
    assert with_retired or result.isdisjoint(set(archived) - held)
    assert not merge(merged.ring, archived, offered, with_retired=with_retired).added
