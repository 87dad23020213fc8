"""The settings that the core obeys, and the surroundings that it is handed."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.formats import keyid
from kmsplugin.daemon.formats.recovery import PublicKey


@dataclass(frozen=True)
class Policy:
    """The part of the config that decides how keys are used and held."""

    refresh_interval: float
    outage_grace: float
    hierarchy: bool
    recovery: PublicKey | None
    cache_size: int
    cache_ttl: float | None

    def recovery_for(self, kek: Kek) -> PublicKey | None:
        """The recovery key to which DEKs under this KEK are also sealed."""
        return self.recovery or kek.recovery

    def key_id(self, kek: Kek) -> str:
        recovery = self.recovery_for(kek)
        return keyid.key_id(kek.id, hierarchy=self.hierarchy, recovery=recovery.fingerprint if recovery else None)


@dataclass(frozen=True)
class Hooks:
    """The clock, and the ways in which the core reports to the process around it."""

    clock: Callable[[], float] = time.monotonic
    # Is told the backend, the operation, the outcome and the seconds of each backend call.
    on_backend_call: Callable[[str, str, str, float], None] = lambda *_: None
    # Is told when a backend's state or the key id has changed.
    on_health_change: Callable[[], None] = lambda: None
