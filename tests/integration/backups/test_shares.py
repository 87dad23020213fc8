"""A recovery key in shares, as people keep and mistake them."""

import dataclasses
import itertools
import stat

import pytest
from shamir_mnemonic import Share

from kmsplugin.daemon.backends.recovery import read_key
from kmsplugin.daemon.errors import KmsError
from kmsplugin.tool.keys.recovery import read_keys
from tests.harness.plugin import cli
from tests.integration.differential.cases import UTF_8


def split(path, *flags):
    public = cli("recovery-key", path, "--shares", "3/5", *flags, umask=0).stdout.strip()
    return public, [path.with_name(f"{path.name}.{number}") for number in range(1, 6)]


def words_of(path):
    return path.read_text().partition("\n")[2].split()


@pytest.mark.parametrize("flags", [(), ("--post-quantum",)])
def test_any_three_or_more_give_the_key_which_is_itself_never_written(folder, flags):
    public, shares = split(folder / "key", *flags)
    assert sorted(folder.iterdir()) == shares and {stat.S_IMODE(each.stat().st_mode) for each in shares} == {0o600}
    for chosen in (*itertools.combinations(shares, 3), shares[:4], shares[::-1]):
        assert [str(key.public) for key in read_keys(chosen)] == [public]
    shares[0].write_text("".join(f"{n}. {word.upper()}\n" for n, word in enumerate(words_of(shares[0]), 1)))
    for share, save in zip(shares, UTF_8.values(), strict=False):
        share.write_bytes(save(share.read_text()))
    assert cli("recovery-key", folder / "key", *(f"--join={each}" for each in shares[:3])).stdout.strip() == public
    assert str(read_key(folder / "key").public) == public


def test_a_wrong_repeated_or_foreign_share_is_named_by_its_file_and_never_quoted(folder):
    (_, shares), (_, others), bad = split(folder / "key"), split(folder / "other"), folder / "bad"
    words = words_of(shares[2])
    share = Share.from_mnemonic(" ".join(words))
    forged = dataclasses.replace(share, value=bytes(32)).mnemonic().split()
    for given, enough, cause in (
        ([*words[:9], "acid" if words[9] != "acid" else "acne", *words[10:]], 2, "a word is mistyped"),
        ([*words[:9], "xyzzy", *words[10:]], 2, "word 10 is not in"),
        (words[:-1], 2, "missing"),
        (words_of(shares[0]), 2, f"repeats share 1, which {shares[0]} has given"),
        (words_of(others[2]), 2, "is a share of another key"),
        (forged, 2, "one more share would show which"),
        (forged, 3, f"{bad} has been altered"),
    ):
        bad.write_text(" ".join(given))
        with pytest.raises(KmsError) as caught:
            read_keys([shares[0], bad, shares[1], shares[3]][: enough + 1])
        message = str(caught.value)
        assert cause in message and str(bad) in message and "xyzzy" not in message
        assert not any(" ".join(pair) in message for pair in itertools.pairwise(given))
    with pytest.raises(KmsError, match="is one share"):
        read_key(shares[0])


def test_no_share_is_written_over_or_left_from_a_failed_split(folder):
    (folder / "key.4").write_text("precious")
    assert "key.4 exists" in cli("recovery-key", folder / "key", "--shares", "3/5", code=1).stderr
    assert [each.name for each in folder.iterdir()] == ["key.4"]
    for wrong in ("1/3", "4/3", "2/17", "3"):
        assert "K at least 2" in cli("recovery-key", folder / "key", "--shares", wrong, code=2).stderr


def test_a_typo_in_a_post_quantum_key_is_caught(plugin, folder):
    done = cli("recovery-key", folder / "key", "--post-quantum")
    public, text = done.stdout.strip(), (folder / "key").read_text()
    assert "1.1 KB" in done.stderr
    wrapped = plugin.configure(recovery_public_key=public).start("--init").encrypt()
    assert sum(map(len, wrapped.annotations.values())) == 1169
    plugin.configure(recovery_public_key=public[:99] + ("A" if public[99] != "A" else "B") + public[100:])
    assert "checksum is wrong" in plugin.run("status", code=2).stderr
    (folder / "key").write_text(text[:60] + ("A" if text[60] != "A" else "B") + text[61:])
    with pytest.raises(KmsError, match="checksum is wrong"):
        read_key(folder / "key")
