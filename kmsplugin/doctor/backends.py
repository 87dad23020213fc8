"""Logs in to each backend once, and tries what the daemon will do with it."""

import contextlib
import secrets
from collections.abc import Generator, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from kmsplugin.backends import name_of, open_admin, open_backend
from kmsplugin.backends.pins import RejectedPins
from kmsplugin.config.schema import BackendConfig, Config, RecoveryConfig
from kmsplugin.core.backend import Backend, Kek, Listing
from kmsplugin.core.errors import KmsError, NoWritingKey
from kmsplugin.core.keyadmin import Finding
from kmsplugin.core.lineup import shared_id, unique_names
from kmsplugin.core.messages import CANNOT_DERIVE
from kmsplugin.core.monitor import PROBE_AAD
from kmsplugin.core.policy import Policy

MAX_KEY_AGE = timedelta(days=90)


def check_backends(config: Config, pins: RejectedPins) -> Generator[Finding, None, str | None]:
    """Returns the key id that a daemon with this config would write with."""
    listings: list[Listing | None] = []
    names = unique_names([name_of(backend) for backend in config.backend])
    for name, backend in zip(names, config.backend, strict=True):
        findings: list[Finding] = []
        listings.append(_examine(backend, config.policy, pins, findings, writes=not listings))
        yield from (replace(finding, check=f"{name} {finding.check}") for finding in findings)
    ids = [(name, [kek.id for kek in listing.keys]) for name, listing in zip(names, listings, strict=True) if listing]
    if conflict := shared_id(ids):
        yield Finding("failure", "config", conflict, "remove one of the two")
    if listings[0] is None or listings[0].active is None:
        return None
    return config.policy.key_id(listings[0].active)


def _examine(
    config: BackendConfig, policy: Policy, pins: RejectedPins, findings: list[Finding], *, writes: bool
) -> Listing | None:
    mend, listing = "mend that setting; docs/configuration.md lists them", None
    try:
        admin = None if isinstance(config, RecoveryConfig) else open_admin(config, pins, policy.recovery)
        mend = admin.cure if admin else "point key_file at the file that `kmsplugin recovery-key` wrote"
        with contextlib.closing(admin or open_backend(config, pins)) as backend:
            try:
                listing = backend.list_keys()
                findings += _check_keys(backend, listing, mend, writes=writes, hierarchy=policy.hierarchy)
            except KmsError as error:
                findings.append(Finding("failure", "access", str(error), mend))
            # What can be audited without the backend still is, and a failure is not reported twice.
            with contextlib.suppress(KmsError) if listing is None else contextlib.nullcontext():
                for finding in admin.audit(hierarchy=policy.hierarchy) if admin else ():
                    findings.append(finding)
    except KmsError as error:
        findings.append(Finding("failure", "settings", str(error), mend))
    return listing


def _check_keys(backend: Backend, listing: Listing, mend: str, *, writes: bool, hierarchy: bool) -> Iterator[Finding]:
    if listing.keys:
        yield Finding("ok", "access", f"lists {len(listing.keys)} key(s)")
    for warning in listing.warnings:
        yield Finding("warning", "keys", warning, "mend the key, or remove what is no longer needed")
    kek = listing.writer
    if not isinstance(kek, Kek):
        if writes or not listing.keys or not isinstance(kek, NoWritingKey):
            yield Finding("failure" if writes else "warning", "keys", str(kek), mend)
        return
    try:
        plaintext = secrets.token_bytes(32)
        if backend.unwrap(kek, backend.wrap(kek, plaintext, PROBE_AAD), PROBE_AAD) != plaintext:
            raise KmsError("it gave back other bytes than it wrapped")
        yield Finding("ok", "round trip", f"{kek.id} wraps and unwraps")
    except KmsError as error:
        reader = "harmless if it may only decrypt; `kmsplugin verify` shows whether it reads"
        yield Finding("failure" if writes else "warning", "round trip", str(error), mend if writes else reader)
    if not writes:
        return
    if hierarchy:
        try:
            if not kek.derivable:
                raise KmsError(CANNOT_DERIVE)
            backend.derive(kek)
            yield Finding("ok", "hierarchy", "derives the intermediate key")
        except KmsError as error:
            yield Finding("failure", "hierarchy", str(error), f"set key_hierarchy = false, or {mend}")
    if kek.created is None:
        yield Finding("ok", "key age", "unknown, since the key was made with other tools")
    elif (age := datetime.now(UTC) - kek.created) > MAX_KEY_AGE:
        yield Finding("warning", "key age", f"{kek.id} is {age.days} days old", "run `kmsplugin rotate-keys`")
    else:
        yield Finding("ok", "key age", f"{age.days} day(s)")
