"""What the daemon needs from the holder of a KEK."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol, runtime_checkable

from kmsplugin.daemon.errors import NoWritingKey, Unavailable
from kmsplugin.daemon.formats.envelope import WrappedDek
from kmsplugin.daemon.formats.recovery import PublicKey


@dataclass(frozen=True, slots=True)
class Kek:
    """One version of a key. Nothing in it is secret."""

    id: str
    version: int
    created: datetime | None = None
    derivable: bool = True
    # Whether other material would have another id. If not, the daemon keeps checking that the key is the same.
    id_shows_material: bool = True
    # The recovery key that its keyring carries. One in the config wins over it.
    recovery: PublicKey | None = None
    algorithm: str = field(default="", compare=False)  # With which it wraps, for reports.


@dataclass(frozen=True)
class Listing:
    """What a backend says about its keys."""

    keys: tuple[Kek, ...]
    # The key that writes, or why none does. NoWritingKey stops the apiserver's writes at once.
    # Unavailable counts as an outage, so the last known key stays for the grace.
    writer: Kek | NoWritingKey | Unavailable
    credential_expires: datetime | None = None
    # Seconds, for a login that needs attention before the next refresh is due.
    refresh_within: float | None = None
    warnings: tuple[str, ...] = ()
    # Seconds for which a listing that lacks the newest keys may just come from a replica that is behind.
    may_lag: float = 0
    # Versions that the backend still has, and has been told not to use.
    retired: range = range(0)
    # Keys that it has lost, and can still unwrap with until the daemon restarts.
    remembered: tuple[Kek, ...] = ()
    credential_warning: str = ""  # Why the next login will soon fail.

    @property
    def active(self) -> Kek | None:
        return self.writer if isinstance(self.writer, Kek) else None

    def require_active(self) -> Kek:
        if isinstance(self.writer, Kek):
            return self.writer
        raise self.writer


class Backend(Protocol):
    """Methods block, are called from several threads at once, and raise only the core's errors.

    Making a backend touches no network and no device, and no method makes a key.
    """

    @property
    def name(self) -> str:
        """How its key ids begin: `local`, `vault:NAME`."""

    @property
    def timeout(self) -> float:
        """Seconds after which one of its requests has failed."""

    @property
    def max_calls(self) -> int:
        """How many calls it may be given at once."""

    @property
    def shared(self) -> bool:
        """Whether every node that uses it sees the same keys, as opposed to a copy of its own."""

    @property
    def revocable(self) -> bool:
        """Whether its silence may mean that our access was taken away. A keyring's file revokes nothing."""

    @property
    def foreign_reader(self) -> "ForeignReader | None":
        """Its way of opening DEKs whose key id it does not list, if it has one."""

    def list_keys(self) -> Listing:
        """Raises Unavailable when in doubt: a key that is left out counts as gone."""

    def wrap(self, kek: Kek, plaintext: bytes, aad: bytes) -> bytes: ...

    def unwrap(self, kek: Kek, wrapped: bytes, aad: bytes) -> bytes: ...

    def derive(self, kek: Kek) -> bytes:
        """A secret that depends on the KEK version alone. Asked only of a derivable key."""

    def close(self) -> None: ...


@runtime_checkable
class Unseals(Protocol):
    """A backend that needs a device only when it starts, and would not notice its loss until the next start."""

    def prove_unsealing(self) -> None:
        """Raises Unavailable if a start would fail now. The backend goes on working."""


@runtime_checkable
class Describes(Protocol):
    """A backend whose logins are not free, so that commands ask the daemon about it."""

    def describe(self) -> bytes:
        """Its key's settings and its own rights, as JSON with no secret in it."""


@runtime_checkable
class UnwrapsMany(Protocol):
    """A backend that can unwrap many values in one request."""

    def unwrap_many(self, items: Sequence[tuple[Kek, bytes, bytes]]) -> list[bytes] | None:
        """Each item has the arguments of `unwrap`. Returns None unless all of them open."""


class ForeignReader(Protocol):
    """Opens DEKs that are under another's key id: by a recovery annotation, or in another plugin's format."""

    def claim(self, wrapped: WrappedDek, keys: Collection[Kek]) -> Kek | None:
        """Picks the key that opens this DEK, without I/O. It may raise UnknownKey to say why none does."""

    def open_foreign(self, kek: Kek, wrapped: WrappedDek) -> bytes: ...
