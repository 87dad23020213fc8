"""Finds out whether a restart would work, while this daemon is still there to serve.

A daemon can run for months on a login that can no longer be repeated, or on a config that has since been changed.
"""

import asyncio
import contextlib
import os
import time
from dataclasses import replace
from typing import NamedTuple

from kmsplugin.daemon.backends import BackendPool, backend_name, require_keyring
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.config.schema import Config, LocalConfig, Pkcs11Config
from kmsplugin.daemon.core.active_backends import ActiveBackends
from kmsplugin.daemon.core.backend import Kek
from kmsplugin.daemon.core.backend_set import shared_id, unique_names
from kmsplugin.daemon.core.calls import BackendCaller, Deadline
from kmsplugin.daemon.core.report import BackendReport, RestartReport
from kmsplugin.daemon.core.trial import Trial, try_backend
from kmsplugin.daemon.errors import KmsError
from kmsplugin.daemon.server.logs import log

_SETTINGS_THAT_MATTER = ("backend", "key_hierarchy", "recovery_public_key", "socket", "socket_group")
_RETRY = 300.0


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

    async def repeat(self) -> None:
        """The start itself has just shown that a start works, so the first trial comes after one interval."""
        last = time.monotonic()
        while True:
            interval = self.running.restart_check_interval
            await asyncio.sleep(min(interval or _RETRY, _RETRY))
            if interval and (self.problem or time.monotonic() - last >= interval):
                last = time.monotonic()
                await self.run()

    async def run(self, *, may_log_in: bool = False) -> RestartReport:
        """With `may_log_in`, it spends a use of a secret id that it may not look up. No timer asks for that."""
        async with self._one_at_a_time:
            try:
                report = await self._try(self._source.load(), may_log_in=may_log_in)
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
                config = replace(self._source, file=self._source.next_path).load()
                return await self._try(config, may_log_in=True, may_use_pin=True)
            except KmsError as error:
                return RestartReport(config_problem=str(error))

    async def _try(self, config: Config, *, may_log_in: bool, may_use_pin: bool = False) -> RestartReport:
        changed = tuple(name for name in _SETTINGS_THAT_MATTER if getattr(config, name) != getattr(self.running, name))
        try:
            for backend in config.backend:
                if isinstance(backend, LocalConfig):
                    require_keyring(backend)
        except KmsError as error:
            return RestartReport(config_problem=str(error), changed_settings=changed)
        names = unique_names([backend_name(backend) for backend in config.backend])
        tried = await asyncio.gather(
            *(self._try_backend(config, at, name, may_log_in, may_use_pin) for at, name in enumerate(names))
        )
        reports, active = tuple(each.report for each in tried), tried[0].active
        return RestartReport(
            config_problem=shared_id([(each.name, [key.id for key in each.keys]) for each in reports]) or "",
            changed_settings=changed,
            key_id=config.policy.key_id(active) if active else "",
            backends=reports,
        )

    async def _try_backend(self, config: Config, at: int, name: str, may_log_in: bool, may_use_pin: bool) -> _Tried:
        settings, untried = config.backend[at], BackendReport(name, at == 0, "degraded")
        serving = next(
            (each.report() for each in self._active.serving.monitors if each.backend is self._pool.running(settings)),
            None,
        )
        if serving and serving.state != "ok":
            return _Tried(replace(untried, state="failed", cause=serving.cause, code=serving.code))
        if isinstance(settings, Pkcs11Config) and (serving or not may_use_pin):
            report = self._without_login(settings, serving, untried)
            return _Tried(report, next((Kek(key.id, key.version) for key in report.keys if key.active), None))
        try:
            trial = await self._caller.call("list", lambda: self._open(config, at, may_log_in), Deadline.after(0))
        except KmsError as error:
            trial = Trial(error=error)
        return _Tried(trial.report(name, writes=at == 0), trial.active)

    def _open(self, config: Config, at: int, may_log_in: bool) -> Trial:
        with contextlib.closing(self._pool.open_for_trial(config.backend[at], may_log_in=may_log_in)) as backend:
            return try_backend(backend, wraps=at == 0, hierarchy=config.key_hierarchy)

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
