"""Tries once what a daemon does with a backend. The trial of a restart, `doctor` and `migrate` all use it."""

import secrets
from dataclasses import dataclass
from typing import Literal

from kmsplugin.daemon.core.backend import Backend, Kek, Listing
from kmsplugin.daemon.core.monitor import CANNOT_DERIVE, PROBE_AAD
from kmsplugin.daemon.core.report import BackendReport, KeyReport
from kmsplugin.daemon.errors import KmsError, Unavailable, Untried

TrialStep = Literal["access", "keys", "round trip", "hierarchy"]


@dataclass(frozen=True)
class Trial:
    """How far a backend got. With an `error`, `step` is the one that failed."""

    listing: Listing | None = None
    error: KmsError | None = None
    step: TrialStep = "access"

    @property
    def active(self) -> Kek | None:
        return self.listing.active if self.listing and not self.error else None

    def report(self, name: str, *, writes: bool) -> BackendReport:
        if self.error:
            state: Literal["degraded", "failed"] = "degraded" if isinstance(self.error, Untried) else "failed"
            return BackendReport(name, writes, state, str(self.error), code=self.error.code)
        assert self.listing
        keys = tuple(KeyReport.of(kek, self.listing.active) for kek in self.listing.keys)
        return BackendReport(name, writes, "ok", keys=keys, credential_warning=self.listing.credential_warning)


def try_backend(backend: Backend, *, wraps: bool, hierarchy: bool) -> Trial:
    """Lists its keys, and if it `wraps`, uses the active one. Unlike a monitor, it blocks."""
    listing, step = None, Trial.step
    try:
        listing = backend.list_keys()
        if wraps:
            step = "keys"
            kek = listing.require_active()
            step = "round trip"
            round_trip(backend, kek)
            if hierarchy:
                step = "hierarchy"
                _derive(backend, kek)
    except KmsError as error:
        return Trial(listing, error, step)
    return Trial(listing)


def round_trip(backend: Backend, kek: Kek) -> None:
    plaintext = secrets.token_bytes(32)
    if backend.unwrap(kek, backend.wrap(kek, plaintext, PROBE_AAD), PROBE_AAD) != plaintext:
        raise Unavailable("it returned different bytes from those that it wrapped")


def _derive(backend: Backend, kek: Kek) -> None:
    if not kek.derivable:
        raise Unavailable(CANNOT_DERIVE)
    backend.derive(kek)
