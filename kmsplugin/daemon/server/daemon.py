"""Wires the key service to its socket, and runs it until a signal says to stop."""

import asyncio
import signal
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from msgspec import structs

from kmsplugin import __version__
from kmsplugin.daemon.backends import BackendPool, settings_digest
from kmsplugin.daemon.codes import Code
from kmsplugin.daemon.config.load import ConfigSource
from kmsplugin.daemon.config.schema import BackendConfig, Config, LocalConfig
from kmsplugin.daemon.core.active_backends import ActiveBackends
from kmsplugin.daemon.core.backend import Backend, Describes
from kmsplugin.daemon.core.calls import Deadline
from kmsplugin.daemon.core.policy import Hooks
from kmsplugin.daemon.core.report import BackendReport, Notice, Report, RestartReport
from kmsplugin.daemon.core.service import KeyService
from kmsplugin.daemon.errors import KmsError, Unavailable
from kmsplugin.daemon.server import systemd
from kmsplugin.daemon.server.listener import Listener
from kmsplugin.daemon.server.logs import LogOutput, log
from kmsplugin.daemon.server.reload import Reloader
from kmsplugin.daemon.server.restart import RestartTrial
from kmsplugin.daemon.server.telemetry import Telemetry

if TYPE_CHECKING:
    from kmsplugin.daemon.server.endpoint import Endpoint

_UPKEEP_PERIOD = 0.5
_CLOSE_TIMEOUT = 3.0
_MIGRATING = "a migration has not ended on this node, which may still hold the old keys; run `kmsplugin migrate` again"


class Daemon:
    """The process: its signals, its socket's upkeep, and what it tells systemd."""

    def __init__(self, config: Config, source: ConfigSource, log_output: LogOutput) -> None:
        self._log_output = log_output
        log.setLevel(config.log_level.upper())
        self._started_with = config
        self._pool = pool = BackendPool()
        self._telemetry = Telemetry(self.report)
        self._health_changed = asyncio.Event()
        hooks = Hooks(on_backend_call=self._telemetry.on_backend_call, on_health_change=self._health_changed.set)
        self._active = ActiveBackends(pool.open(config.backend), config.policy, hooks)
        self._service = KeyService(self._active)
        self._reloader = Reloader(self._active, pool, source.load, self._take_settings)
        self._trial = RestartTrial(source, config, pool, self._active)
        self._restart_notice = self._socket_problem = ""

    async def run(self) -> None:
        loop, stop, hangup = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
        for number, event in ((signal.SIGTERM, stop), (signal.SIGINT, stop), (signal.SIGHUP, hangup)):
            loop.add_signal_handler(number, event.set)
        # A SIGHUP that came while the daemon was starting has been waiting, and is delivered now.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        try:
            with Listener(self._started_with.address, self._started_with.socket_group) as listener:
                await self._serve(listener, stop, hangup)
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
            self._pool.close(_CLOSE_TIMEOUT)
        log.info("stopped", extra={"event": "stop"})

    async def _serve(self, listener: Listener, stop: asyncio.Event, hangup: asyncio.Event) -> None:
        config = self._started_with
        # gRPC is imported while the backends give their first answers.
        kind, *_ = await asyncio.gather(
            asyncio.to_thread(_import_endpoint), self._active.start(), self._telemetry.listen(config.metrics)
        )
        endpoint = kind(listener, self._service, self, self._telemetry.on_call, self._log_output)
        await self._publish_health(endpoint)
        await endpoint.bind()
        log.info(
            f"serving on {config.address}",
            extra={"event": "start", "socket": str(config.address), "version": __version__},
        )
        systemd.notify("READY=1")
        tasks = [
            asyncio.create_task(self._follow_health(endpoint)),
            asyncio.create_task(self._upkeep(listener, endpoint)),
            asyncio.create_task(self._reloader.follow(hangup)),
            asyncio.create_task(self._trial.repeat()),
            asyncio.create_task(systemd.feed_watchdog(endpoint.answers)),
        ]
        await stop.wait()
        systemd.notify("STOPPING=1")
        for task in tasks:
            task.cancel()
        listener.remove_socket()
        await endpoint.stop()

    def report(self) -> Report:
        report = self._service.report()
        migrating = bool(self._trial.running.migrating_to or self._reloader.lent)
        notices = (
            Notice(_MIGRATING if migrating else ""),
            Notice(self._reloader.problem, Code.RELOAD_REFUSED),
            Notice(self._restart_notice),
            Notice(self._socket_problem),
            Notice(self._telemetry.problem or ""),
            Notice(self._log_output.problem, Code.LOG_LINES_DROPPED),
            Notice(self._trial.problem, Code.RESTART_WOULD_FAIL),
        )
        return replace(
            report.with_notices(notices),
            backends=tuple(
                _with_settings(each, self._pool.config_of(monitor.backend))
                for each, monitor in zip(report.backends, self._active.serving.monitors, strict=True)
            ),
            restart_problem=self._trial.problem,
            rejected_pin_files=self._pool.pins.files(),
            migrating=migrating,
            version=__version__,
            reload_problem=self._reloader.problem,
            socket_problem=self._socket_problem,
            log_lines_dropped=self._log_output.dropped,
        )

    async def refresh(self, seconds: float) -> Report:
        """A backend that has not finished in time must not pass for working on the strength of its last refresh."""
        finished: set[str] = set()
        try:
            async with asyncio.timeout(seconds):
                await self._reloader.settled()
                await self._active.serving.refresh(finished.add)
        except TimeoutError:
            return self.report().trusting_only(finished, f"its refresh did not finish within {seconds:.0f} s")
        return self.report()

    async def reload(self, lent: Sequence[Backend], seconds: float, *, forget: bool) -> Report:
        self._reloader.lent = [*(() if forget else self._reloader.lent), *lent]
        _, unfinished = await asyncio.wait([self._reloader.begin()], timeout=seconds)
        report = self.report()
        return (
            replace(report, reload_problem=report.reload_problem or "the reload has not ended")
            if unfinished
            else report
        )

    async def try_restart(self, *, next_config: bool, may_log_in: bool) -> RestartReport:
        return await (self._trial.of_next_config() if next_config else self._trial.run(may_log_in=may_log_in))

    async def describe(self, digest: str, deadline: Deadline) -> bytes:
        for monitor in self._active.serving.configured:
            config = self._pool.config_of(monitor.backend)
            if config and settings_digest(config) == digest and isinstance(monitor.backend, Describes):
                return await monitor.requests.call("list", monitor.backend.describe, deadline)
        raise Unavailable("the daemon no longer runs a Vault backend with these settings")

    async def _take_settings(self, config: Config) -> None:
        log.setLevel(config.log_level.upper())
        await self._telemetry.listen(config.metrics)
        started = self._started_with
        self._trial.running = structs.replace(config, socket=started.socket, socket_group=started.socket_group)
        self._restart_notice = ""
        if (config.address, config.socket_group) != (started.address, started.socket_group):
            self._restart_notice = "socket and socket_group keep their old values until a restart"
            log.warning(self._restart_notice, extra={"event": "socket"})
        if self._trial.problem:
            await self._trial.run()  # The reload may have cured it, or only one of its causes.

    async def _upkeep(self, listener: Listener, endpoint: "Endpoint") -> None:
        while True:
            await asyncio.sleep(_UPKEEP_PERIOD)
            self._log_output.catch_up()
            if listener.bound():
                self._socket_problem = ""
                continue
            try:
                listener.claim()
                await endpoint.bind()
                log.warning(f"{listener.address} had been removed, and is bound again", extra={"event": "socket"})
                self._socket_problem = ""
            except KmsError as error:
                if self._socket_problem != (problem := f"the socket is no longer this daemon's: {error}"):
                    self._socket_problem = problem
                    log.error(problem, extra={"event": "socket"})

    async def _follow_health(self, endpoint: "Endpoint") -> None:
        while True:
            await self._health_changed.wait()
            await self._publish_health(endpoint)

    async def _publish_health(self, endpoint: "Endpoint") -> None:
        self._health_changed.clear()
        report = self._service.report()
        causes = "".join(f"; {backend.name}: {backend.cause}" for backend in report.backends if backend.cause)
        systemd.notify(f"STATUS={report.state} {report.key_id}".rstrip() + causes.replace("\n", " "))
        await endpoint.set_health(report.healthz == "ok")


def _with_settings(report: BackendReport, config: BackendConfig | None) -> BackendReport:
    keyring = str(config.keyring) if isinstance(config, LocalConfig) else ""
    return replace(report, keyring=keyring, settings_digest=settings_digest(config) if config else "")


def _import_endpoint() -> "type[Endpoint]":
    from kmsplugin.daemon.server.endpoint import Endpoint

    return Endpoint
