"""What an operator's commands need from the holder of a KEK. The daemon uses none of it."""

from collections.abc import Iterator
from typing import Protocol

from kmsplugin.daemon.core.backend import Backend, Kek
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.formats import keyid
from kmsplugin.tool.finding import Finding


class KeyAdmin(Backend, Protocol):
    """No method destroys key material."""

    @property
    def copied_by_hand(self) -> bool:
        """Whether a new key reaches other nodes only when the operator takes it there."""

    @property
    def fix(self) -> str:
        """What to tell the operator when it does not work."""

    def init(self) -> Kek:
        """Makes the first key, and never over an existing one."""

    def rotate(self, *, stage: bool) -> Kek:
        """Adds a version. A staged one only decrypts."""

    def prove_rotation(self, age: float) -> None:
        """Raises unless `rotate` has the rights that it needs, or the backend itself rotates within `age` seconds."""

    def activate(self, version: int | None) -> Kek:
        """Starts encrypting with a version: the newest staged one, unless one is named."""

    def retired_with(self, kek: Kek) -> tuple[Kek, ...]:
        """Every key that `retire` would take out of use, this one included."""

    def named_by(self, key_id: str, transit_version: int | None, keks: tuple[Kek, ...]) -> Kek | None:
        """Which of these keys a DEK with this id needs. `transit_version` is for one of vault-kubernetes-kms."""

    def retire(self, kek: Kek) -> str:
        """Takes a key out of use, and says what was done and how to undo it."""

    def audit(self, *, hierarchy: bool) -> Iterator[Finding]:
        """Looks for risky settings, and changes nothing."""


def find_version(keys: tuple[Kek, ...], version: int) -> Kek:
    found = [kek for kek in keys if kek.version == version]
    if len(found) > 1:
        raise KmsError(f"{len(found)} keys have version {version}; see `kmsplugin key list`")
    if not found:
        raise KmsError(f"there is no version {version}; see `kmsplugin key list`")
    return found[0]


def find_id(keys: tuple[Kek, ...], key_id: str) -> Kek | None:
    parsed = keyid.parse(key_id)
    return next((kek for kek in keys if parsed and kek.id == parsed.kek), None)
