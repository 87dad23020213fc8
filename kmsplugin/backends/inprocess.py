"""Runs the daemon's key service inside a command, to learn what a config would open."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from kmsplugin.backends import open_backend
from kmsplugin.backends.pins import RejectedPins
from kmsplugin.config.schema import Config
from kmsplugin.core.envelope import WrappedDek
from kmsplugin.core.policy import Hooks
from kmsplugin.core.report import Report
from kmsplugin.core.service import KeyService


class InProcessKeys:
    """Answers as a daemon that had just started with the config would, but with this command's user."""

    def __init__(self, runner: asyncio.Runner, service: KeyService) -> None:
        self._runner = runner
        self._service = service

    def refresh(self) -> Report:
        self._runner.run(self._service.refresh())
        return self._service.report()

    def unwrap(self, wrapped: WrappedDek) -> bytes:
        return self._runner.run(self._service.prove(wrapped))


@contextlib.contextmanager
def in_process_keys(config: Config, pins: RejectedPins) -> Iterator[InProcessKeys]:
    logging.getLogger("kmsplugin").addHandler(logging.NullHandler())  # The report says all that the log would.
    with contextlib.ExitStack() as stack:
        backends = [stack.enter_context(contextlib.closing(open_backend(each, pins))) for each in config.backend]
        runner = stack.enter_context(asyncio.Runner())
        service = KeyService(backends, config.policy, Hooks())
        runner.run(service.start())
        yield InProcessKeys(runner, service)
