"""Runs the daemon's key service inside a command, to learn what a config would open."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator, Sequence

from kmsplugin.backends import open_backend
from kmsplugin.backends.pins import RejectedPins
from kmsplugin.config.schema import Config
from kmsplugin.core.calls import Deadline
from kmsplugin.core.formats.envelope import WrappedDek
from kmsplugin.core.formats.recovery import PrivateKey
from kmsplugin.core.policy import Hooks
from kmsplugin.core.report import Report
from kmsplugin.core.service import KeyService
from kmsplugin.core.switchboard import Switchboard

_PATIENCE = 10.0


class InProcessKeys:
    """Answers as a daemon that had just started with the config would, but with this command's user."""

    def __init__(self, runner: asyncio.Runner, switchboard: Switchboard) -> None:
        self._runner = runner
        self._board = switchboard
        self._service = KeyService(switchboard)

    def refresh(self) -> Report:
        self._runner.run(self._board.serving.refresh())
        return self._service.report()

    def unwrap(self, wrapped: WrappedDek) -> bytes:
        return self._runner.run(self._service.prove(wrapped, Deadline.after(_PATIENCE)))


@contextlib.contextmanager
def in_process_keys(
    config: Config, pins: RejectedPins, recovery_keys: Sequence[PrivateKey] = ()
) -> Iterator[InProcessKeys]:
    logging.getLogger("kmsplugin").addHandler(logging.NullHandler())  # The report says all that the log would.
    with contextlib.ExitStack() as stack:
        backends = [
            stack.enter_context(contextlib.closing(open_backend(each, pins, recovery_keys))) for each in config.backend
        ]
        runner = stack.enter_context(asyncio.Runner())
        switchboard = Switchboard(backends, config.policy, Hooks())
        runner.run(switchboard.start())
        yield InProcessKeys(runner, switchboard)
