"""A recovery key in SLIP-39 shares. The library's errors quote a share's words, so none of them is passed on."""

import itertools
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from shamir_mnemonic import MnemonicError, Share, combine_mnemonics, generate_mnemonics
from shamir_mnemonic.wordlist import WORD_INDEX_MAP

from kmsplugin.daemon.errors import Unavailable
from kmsplugin.daemon.formats.recovery import SECRET_SIZE, PrivateKey

MOST_SHARES = 16
# Follows a post-quantum key's seed, so that the words alone tell which kind of key they hold.
_POST_QUANTUM = b"\x00\x02"
_FEWEST_WORDS = 10
_MOST_TRIES = 100


def split(key: PrivateKey, needed: int, count: int) -> list[str]:
    (mnemonics,) = generate_mnemonics(1, [(needed, count)], key.secret + _POST_QUANTUM * key.post_quantum)
    return [
        f"# kmsplugin recovery key {key.public.fingerprint}: share {number} of {count}. Any {needed} give the key.\n"
        f"{textwrap.fill(mnemonic, 72)}\n"
        for number, mnemonic in enumerate(mnemonics, 1)
    ]


def looks_like_share(text: str) -> bool:
    return "-----BEGIN" not in text and sum(word in WORD_INDEX_MAP for word in _words(text)) >= _FEWEST_WORDS


def join(parts: Sequence[tuple[Path, str]]) -> PrivateKey:
    """Takes more shares than are needed, but then they must all agree."""
    parsed = [(path, _parse(path, text)) for path, text in parts]
    ((usual, _),) = Counter(_set_of(share) for _, share in parsed).most_common(1)
    first = next(path for path, share in parsed if _set_of(share) == usual)
    by_number: dict[int, tuple[Path, Share]] = {}
    for path, share in parsed:
        if _set_of(share) != usual:
            raise Unavailable(f"{path} is a share of another key than {first}")
        if share.index in by_number:
            raise Unavailable(f"{path} repeats share {share.index + 1}, which {by_number[share.index][0]} has given")
        by_number[share.index] = path, share
    needed = parsed[0][1].member_threshold
    if len(parsed) < needed:
        raise Unavailable(f"this key needs {needed} shares, and only {len(parsed)} are given; repeat the flag for each")
    for chosen in itertools.islice(itertools.combinations(parsed, needed), _MOST_TRIES):
        if (secret := _combine([share for _, share in chosen])) is None:
            continue
        for path, share in (each for each in parsed if each not in chosen):
            if _combine([share, *(other for _, other in chosen[1:])]) != secret:
                raise Unavailable(f"{path} has been altered: it does not fit the other shares")
        if secret[SECRET_SIZE:] not in (b"", _POST_QUANTUM) or len(secret) < SECRET_SIZE:
            raise Unavailable(f"{first} is a SLIP-39 share, but not of a kmsplugin recovery key")
        return PrivateKey(secret[:SECRET_SIZE], post_quantum=len(secret) > SECRET_SIZE)
    names = ", ".join(str(path) for path, _ in parsed)
    raise Unavailable(f"one of {names} has been altered, and they give no key; one more share would show which")


def _words(text: str) -> list[str]:
    """As typed from paper: in any case and layout, and perhaps numbered."""
    return re.findall(r"[^\W\d]+", re.sub("#.*", "", text).lower())


def _parse(path: Path, text: str) -> Share:
    words = _words(text)
    for place, word in enumerate(words, 1):
        if word not in WORD_INDEX_MAP:
            raise Unavailable(f"share {path} is wrong: word {place} is not in SLIP-39's list")
    try:
        return Share.from_mnemonic(" ".join(words))
    except MnemonicError:
        raise Unavailable(f"share {path} is wrong: a word is mistyped, missing or out of place") from None


def _set_of(share: Share) -> tuple[object, ...]:
    return (*share.group_parameters(), len(share.value))


def _combine(shares: Sequence[Share]) -> bytes | None:
    try:
        return bytes(combine_mnemonics(share.mnemonic() for share in shares))
    except MnemonicError:
        return None
