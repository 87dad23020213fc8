"""Opens stored DEKs with a config's backends inside a command, where the daemon cannot be asked."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any, TypeVar

from kmsplugin.daemon.backends import backend_name, open_backend, settings_digest
from kmsplugin.daemon.config.schema import (
    Config,
    VaultConfig,
)
from kmsplugin.daemon.core.active_backends import ActiveBackends
from kmsplugin.daemon.core.backend_set import shared_id, unique_names
from kmsplugin.daemon.core.calls import Deadline
from kmsplugin.daemon.core.policy import Hooks
from kmsplugin.daemon.core.report import Report, RestartReport
from kmsplugin.daemon.core.service import KeyService
from kmsplugin.daemon.core.trial import try_backend
from kmsplugin.daemon.formats.envelope import WrappedDek
from kmsplugin.daemon.formats.recovery import PrivateKey
from kmsplugin.tool.client import DaemonClient, ask_to_refresh, new_proof_id
from kmsplugin.tool.keys.opening import (
    rejected_pins,
)

T = TypeVar("T")
_TIMEOUT = 10.0


def daemon_with_same_backends(config: Config) -> DaemonClient | None:
    """The running daemon, if it can open stored values in place of a command that would have to ask Vault."""
    if not any(isinstance(backend, VaultConfig) for backend in config.backend):
        return None
    report = ask_to_refresh(config.address)
    running = [each.settings_digest for each in report.backends if not each.lent] if isinstance(report, Report) else []
    return DaemonClient(config.address) if running == list(map(settings_digest, config.backend)) else None


class InProcessKeys:
    """The daemon's key service, run inside this command and as its user. It answers as a new daemon would."""

    def __init__(self, loop: asyncio.AbstractEventLoop, active: ActiveBackends) -> None:
        self._loop, self._active, self._service = loop, active, KeyService(active)
        self._proof_id = new_proof_id()
        self._run(active.start())

    def refresh(self) -> Report:
        async def refreshed() -> Report:
            await self._active.serving.refresh()
            return self._service.report()

        self._proof_id = new_proof_id()
        return self._run(refreshed())

    def unwrap(self, wrapped: WrappedDek) -> bytes:
        return self._run(self._service.prove(wrapped, Deadline.after(_TIMEOUT), self._proof_id))

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


@contextlib.contextmanager
def opened_keys(config: Config, recovery_keys: Sequence[PrivateKey] = ()) -> Iterator[InProcessKeys]:
    logging.getLogger("kmsplugin").addHandler(logging.NullHandler())  # The report says all that the log would.
    pins = rejected_pins(config)
    with contextlib.ExitStack() as stack:
        backends = [
            stack.enter_context(contextlib.closing(open_backend(each, pins, recovery_keys))) for each in config.backend
        ]
        # The loop has a thread of its own, so that it serves many callers at once and keeps a login alive.
        loop = stack.enter_context(asyncio.Runner()).get_loop()
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        yield InProcessKeys(loop, ActiveBackends(backends, config.policy, Hooks()))


def try_config_here(config: Config) -> RestartReport:
    """As the daemon's trial of a restart, but as this command's user."""
    pins, trials = rejected_pins(config), []
    for at, settings in enumerate(config.backend):
        with contextlib.closing(open_backend(settings, pins)) as backend:
            trials.append(try_backend(backend, wraps=at == 0, hierarchy=config.key_hierarchy))
    names = unique_names([backend_name(settings) for settings in config.backend])
    reports = tuple(trial.report(name, writes=name == names[0]) for name, trial in zip(names, trials, strict=True))
    conflict = shared_id([(report.name, [key.id for key in report.keys]) for report in reports])
    key_id = config.policy.key_id(trials[0].active) if trials[0].active else ""
    return RestartReport(config_problem=conflict or "", key_id=key_id, backends=reports)
