"""Finds the token, and our keys on it, in a number of calls that does not grow with the token's other keys."""

import itertools
import re
import time
from typing import Any, NamedTuple

from pkcs11 import exceptions
from pkcs11._pkcs11 import SearchIter  # type: ignore[attr-defined]
from pkcs11.constants import Attribute, ObjectClass
from pkcs11.types import PrivateKey, SecretKey

from kmsplugin.daemon.backends.pkcs11.wire import TokenSettings, label_of
from kmsplugin.daemon.errors import Unavailable

_CLASSES = (ObjectClass.SECRET_KEY, ObjectClass.PRIVATE_KEY)
# One key that goes as another comes leaves the count as it was, so labels are also read this often.
_READING_PERIOD = 600.0


class Found(NamedTuple):
    handle: Any
    label: str
    version: int


def find_token(module: Any, settings: TokenSettings) -> Any:
    tokens = [token for token in module.get_tokens() if settings.token.items() <= _described(module, token).items()]
    if len(tokens) != 1:
        how = "are labelled" if list(settings.token) == ["token"] else "match"
        raise Unavailable(f"{len(tokens) or 'no'} tokens {how} {settings.token_name}; is the HSM connected?")
    return tokens[0]


def _described(module: Any, token: Any) -> dict[str, str]:
    return {
        "token": token.label,
        "manufacturer": token.manufacturer_id,
        "model": token.model,
        "serial": token.serial.decode(errors="replace").strip(),
        "slot-id": str(token.slot.slot_id),
        "slot-description": token.slot.slot_description,
        "slot-manufacturer": token.slot.manufacturer_id,
        "library-manufacturer": module.manufacturer_id,
        "library-description": module.library_description,
        "library-version": ".".join(map(str, module.library_version)),
    }


class KeyFinder:
    """A token can be searched for one exact label, but not for a pattern. So it remembers which versions there are."""

    def __init__(self, settings: TokenSettings) -> None:
        self._settings = settings
        self._labels = re.compile(re.escape(settings.key) + r"(?:-v([2-9]|[1-9][0-9]{1,8}))?")
        self._counts: dict[ObjectClass, int] = {}
        self._next_reading = 0.0
        self._versions: set[int] = set()

    def of_version(self, session: Any, version: int) -> list[Found]:
        label, wanted_id = label_of(self._settings.key, version), self._settings.first_id if version == 1 else None
        # A search must be run to its end, or the session stays busy.
        return [
            Found(handle, label, version)
            for handle in list(session.get_objects({Attribute.LABEL: label}))
            if isinstance(handle, SecretKey | PrivateKey)
            and (wanted_id is None or attribute_of(handle, Attribute.ID, b"") == wanted_id)
        ]

    def every(self, session: Any) -> list[Found]:
        """Reads every key's label only when the number of keys on the token has changed."""
        now = time.monotonic()
        if now >= self._next_reading or not all(_has_exactly(session, *each) for each in self._counts.items()):
            for kind in _CLASSES:
                keys = list(session.get_objects(_stored(kind)))
                matches = (self._labels.fullmatch(attribute_of(key, Attribute.LABEL, "")) for key in keys)
                self._versions |= {int(match[1] or 1) for match in matches if match}
                self._counts[kind] = len(keys)
            self._next_reading = now + _READING_PERIOD
        # The next version is looked for too: it may be an old object that has been given a new label.
        wanted = sorted({*self._versions, max(self._versions, default=0) + 1})
        found = [each for version in wanted for each in self.of_version(session, version)]
        self._versions |= {each.version for each in found}
        return found


def _stored(kind: ObjectClass) -> dict[Attribute, object]:
    """CKA_TOKEN leaves out a key that another process has only begun to make.

    SoftHSM answers a read of such a key by writing its own view back to the file, which ruins the key.
    """
    return {Attribute.CLASS: kind, Attribute.TOKEN: True}


def _has_exactly(session: Any, kind: ObjectClass, count: int) -> bool:
    """Counts batches and leaves their objects unread, since the binding makes several calls for each that it reads."""

    def has_more_than(number: int) -> bool:
        with SearchIter(session, _stored(kind), max(1, number)) as batches:
            return len(list(itertools.islice(batches, 2))) > min(1, number)

    return not has_more_than(count) and (count == 0 or has_more_than(count - 1))


def attribute_of(handle: Any, attribute: Attribute, default: Any) -> Any:
    try:
        return handle[attribute]
    except (exceptions.AttributeTypeInvalid, exceptions.AttributeSensitive, UnicodeDecodeError):
        return default
