"""Tries what the daemon will do with each backend. Where that takes the running daemon's login, it asks the daemon."""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from kmsplugin.daemon.backends import backend_name, open_backend
from kmsplugin.daemon.backends.pkcs11.pins import RejectedPins
from kmsplugin.daemon.config.schema import BackendConfig, Config, RecoveryConfig
from kmsplugin.daemon.core.backend import Backend, Kek, Listing
from kmsplugin.daemon.core.backend_set import shared_id, unique_names
from kmsplugin.daemon.core.report import BackendReport
from kmsplugin.daemon.core.trial import Trial, try_backend
from kmsplugin.daemon.errors import KmsError, NoWritingKey
from kmsplugin.tool.checks.backend_fixes import fix_for
from kmsplugin.tool.finding import Finding
from kmsplugin.tool.keys.opening import open_admin, through_daemon
from kmsplugin.tool.wording import counted

MAX_KEY_AGE = timedelta(days=90)


def audit_backends(config: Config, pins: RejectedPins) -> tuple[list[Finding], str | None]:
    """Also returns the key id that a daemon with this config would write with."""
    found: list[Finding] = []
    listings: list[Listing | None] = []
    names = unique_names([backend_name(backend) for backend in config.backend])
    for name, backend in zip(names, config.backend, strict=True):
        findings: list[Finding] = []
        listings.append(_examine(backend, config, pins, findings, writes=not listings))
        for finding in findings:
            fix = fix_for(backend, finding.code) if finding.status == "failed" else ""
            found.append(replace(finding, topic=f"{name} {finding.topic}", fix=fix or finding.fix))
    ids = [(name, [kek.id for kek in listing.keys]) for name, listing in zip(names, listings, strict=True) if listing]
    if conflict := shared_id(ids):
        found.append(Finding("failed", "config", conflict, "remove one of the two"))
    active = listings[0].active if listings[0] else None
    return found, config.policy.key_id(active) if active else None


def _examine(
    config: BackendConfig, whole: Config, pins: RejectedPins, findings: list[Finding], *, writes: bool
) -> Listing | None:
    fix, listing = "correct that setting; docs/configuration.md lists them all", None
    policy = whole.policy
    try:
        served = through_daemon(whole, config)
        admin = served or (None if isinstance(config, RecoveryConfig) else open_admin(config, pins, policy.recovery))
        fix = admin.fix if admin else "point key_file at the file that `kmsplugin recovery-key` wrote"
        with contextlib.closing(admin or open_backend(config, pins)) as backend:
            hierarchy = writes and policy.hierarchy
            if served:
                trial = _as_the_daemon_found(served, served.report)
            else:
                trial = try_backend(backend, wraps=True, hierarchy=hierarchy)
            listing = trial.listing
            findings += _judge(trial, fix, writes=writes, hierarchy=hierarchy)
            # What can be audited without the backend still is, and a failure is not reported twice.
            with contextlib.suppress(KmsError) if listing is None else contextlib.nullcontext():
                for finding in admin.audit(hierarchy=policy.hierarchy) if admin else ():
                    findings.append(finding)
    except KmsError as error:
        findings.append(Finding("failed", "settings", str(error), fix))
    return listing


def _as_the_daemon_found(backend: Backend, report: BackendReport) -> Trial:
    """Each refresh of the daemon's has tried the key, so only the listing is asked for."""
    trial = try_backend(backend, wraps=False, hierarchy=False)
    if trial.listing is None:
        return trial
    if isinstance(trial.listing.writer, KmsError):
        return Trial(trial.listing, trial.listing.writer, "keys")
    if report.state != "ok":
        return Trial(trial.listing, KmsError(report.cause, code=report.code), "round trip")
    return trial


def _judge(trial: Trial, fix: str, *, writes: bool, hierarchy: bool) -> Iterator[Finding]:
    listing = trial.listing
    if listing and listing.keys:
        yield Finding("proven", "access", f"lists {counted(len(listing.keys), 'key')}")
    for warning in listing.warnings if listing else ():
        yield Finding("warning", "keys", warning, "repair the key, or remove what is no longer needed")
    only_decrypts = not writes and listing and listing.keys and isinstance(listing.writer, NoWritingKey)
    if trial.error and not only_decrypts:
        yield _failure(trial, trial.error, fix, writes=writes)
    if listing is None or (kek := listing.active) is None:
        return
    if not trial.error or trial.step == "hierarchy":
        yield Finding("proven", "round trip", f"{kek.id} wraps and unwraps")
    if hierarchy and not trial.error:
        yield Finding("proven", "hierarchy", "derives the intermediate key")
    if writes:
        yield from _of_age(kek)


def _failure(trial: Trial, error: KmsError, fix: str, *, writes: bool) -> Finding:
    if trial.step == "access":
        return Finding("failed", trial.step, error.cause, error.fix or fix, code=error.code)
    if trial.step == "hierarchy":
        fix = f"set key_hierarchy = false, or fix the backend: {fix}"
    elif trial.step == "round trip" and not writes:
        fix = "this is harmless if the backend is only allowed to decrypt; `kmsplugin verify` shows whether it can"
    return Finding("failed" if writes else "warning", trial.step, str(error), fix, code=error.code)


def _of_age(kek: Kek) -> Iterator[Finding]:
    if kek.created is None:
        yield Finding("proven", "key age", "unknown, since the key was made with other tools")
    elif (age := datetime.now(UTC) - kek.created) > MAX_KEY_AGE:
        yield Finding("warning", "key age", f"{kek.id} is {age.days} days old", "run `kmsplugin rotate-keys`")
    else:
        yield Finding("proven", "key age", f"{counted(age.days, 'day')}")
