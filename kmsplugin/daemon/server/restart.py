"""Finds out whether a restart would work, while this daemon is still there to serve.

A daemon can run for months on a login that can no longer be repeated, or on a config that has since been changed.
"""

import asyncio
import contextlib
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import asdict

from kmsplugin.daemon.backends import BackendPool, backend_name, open_backend, require_keyring
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.config.schema import BackendConfig, Config, LocalConfig, Pkcs11Config, VaultConfig
from kmsplugin.daemon.core.active_backends import ActiveBackends
from kmsplugin.daemon.core.backend import Kek, Listing
from kmsplugin.daemon.core.backend_set import shared_id, unique_names
from kmsplugin.daemon.core.calls import BackendCaller, Deadline
from kmsplugin.daemon.core.monitor import try_key
from kmsplugin.daemon.core.report import BackendReport, KeyReport, RestartReport
from kmsplugin.daemon.errors import KmsError, LoginRejected
from kmsplugin.daemon.server.logs import log

_SETTINGS_THAT_MATTER = ("backend", "key_hierarchy", "recovery_public_key", "socket", "socket_group")
_RETRY = 300.0
# Vault locks a role after five failed logins, from all nodes together. So a trial does not repeat one.
_REJECTION_KEPT = 24 * 3600.0


class _Tried(NamedTuple):
    """What a new daemon would find in one backend."""

    report: BackendReport
    active: Kek | None = None


class RestartTrial:
    """Loads the config on disk and opens its backends anew, as this process's user and inside its sandbox."""

    def __init__(self, source: ConfigSource, running: Config, pool: BackendPool, active: ActiveBackends) -> None:
        self.running = running
        self.problem = ""  # Of the last trial.
        self._source, self._pool, self._active = source, pool, active
        self._caller = BackendCaller(2, 300, lambda *_: None)
        self._one_at_a_time = asyncio.Lock()
        self._rejected: dict[str, tuple[float, str]] = {}

    async def repeat(self) -> None:
        """The start itself has just shown that a start works, so the first trial comes after one interval."""
        last = time.monotonic()
        while True:
            interval = self.running.restart_check_interval
            await asyncio.sleep(min(interval or _RETRY, _RETRY))
            if interval and (self.problem or time.monotonic() - last >= interval):
                last = time.monotonic()
                await self.run()

    async def run(self) -> RestartReport:
        async with self._one_at_a_time:
            try:
                report = await self._try(self._source.load())
            except KmsError as error:
                report = RestartReport(config_problem=str(error))
        problem = (
            report.problem and f"do not restart the daemon, since it may not work as it does now: {report.problem}"
        )
        if problem and problem != self.problem:
            log.warning(problem, extra={"event": "restart_problem"})
        self.problem = problem
        return replace(report, config_file=str(self._source.path or ""))

    async def of_next_config(self) -> RestartReport:
        """The same trial, of the file that `kmsplugin migrate` has put beside the config."""
        async with self._one_at_a_time:
            try:
                if self._source.keyring:
                    raise KmsError("the daemon was started with --keyring, which replaces the backends of any config")
                return await self._try(replace(self._source, file=self._source.next_path).load(), may_use_pin=True)
            except KmsError as error:
                return RestartReport(config_problem=str(error))

    async def _try(self, config: Config, *, may_use_pin: bool = False) -> RestartReport:
        changed = tuple(name for name in _SETTINGS_THAT_MATTER if getattr(config, name) != getattr(self.running, name))
        try:
            for backend in config.backend:
                if isinstance(backend, LocalConfig):
                    require_keyring(backend)
        except KmsError as error:
            return RestartReport(config_problem=str(error), changed_settings=changed)
        names = unique_names([backend_name(backend) for backend in config.backend])
        tried = await asyncio.gather(
            *(self._try_backend(config, at, name, may_use_pin) for at, name in enumerate(names))
        )
        reports, active = tuple(each.report for each in tried), tried[0].active
        return RestartReport(
            config_problem=shared_id([(each.name, [key.id for key in each.keys]) for each in reports]) or "",
            changed_settings=changed,
            key_id=config.policy.key_id(active) if active else "",
            backends=reports,
        )

    async def _try_backend(self, config: Config, at: int, name: str, may_use_pin: bool) -> _Tried:
        settings, untried = config.backend[at], BackendReport(name, at == 0, "degraded")
        serving = next(
            (each.report() for each in self._active.serving.monitors if each.backend is self._pool.running(settings)),
            None,
        )
        if serving and serving.state != "ok":
            return _Tried(replace(untried, state="failed", cause=serving.cause))
        if isinstance(settings, Pkcs11Config) and (serving or not may_use_pin):
            report = self._without_login(settings, serving, untried)
            return _Tried(report, next((Kek(key.id, key.version) for key in report.keys if key.active), None))
        credential = _credential_of(settings)
        until, cause = self._rejected.get(credential, (0, ""))
        if time.monotonic() >= until:
            try:
                listing = await self._caller.call("list", lambda: self._open(config, at), Deadline.after(0))
                keys = tuple(KeyReport.of(kek, listing.active) for kek in listing.keys)
                return _Tried(replace(untried, state="ok", keys=keys), listing.active)
            except LoginRejected as error:
                cause = f"{error}. That login is not tried again for a day, unless its file changes"
                self._rejected[credential] = time.monotonic() + _REJECTION_KEPT, cause
            except KmsError as error:
                cause = str(error)
        return _Tried(replace(untried, state="failed", cause=cause))

    def _open(self, config: Config, at: int) -> Listing:
        with contextlib.closing(open_backend(config.backend[at], self._pool.pins)) as backend:
            listing = backend.list_keys()
            if at == 0:
                try_key(backend, listing.require_active(), hierarchy=config.key_hierarchy)
            return listing

    def _without_login(
        self, settings: Pkcs11Config, serving: BackendReport | None, untried: BackendReport
    ) -> BackendReport:
        """Any login to a token may spend one of its few PIN attempts, so only the files are looked at."""
        if settings.module.is_absolute() and not os.access(settings.module, os.R_OK):
            return replace(untried, state="failed", cause=f"cannot read the module {settings.module}")
        if serving is None or self._pool.pins.changed(settings.pin_file):
            cause = (
                f"no login has been made with {settings.pin_file} as it is now; a reload tries it, "
                "and keeps the present session if it fails"
            )
            return replace(untried, cause=cause, keys=serving.keys if serving else ())
        return replace(serving, name=untried.name, writes=untried.writes)


def _credential_of(settings: BackendConfig) -> str:
    """A text that differs once the login's settings or files do."""
    auth = settings.auth if isinstance(settings, VaultConfig) else settings
    files = [each for each in asdict(auth).values() if isinstance(each, Path) and os.access(each, os.F_OK)]
    return repr((auth, [file.stat().st_mtime_ns for file in files]))
