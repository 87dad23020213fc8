"""SIGHUP: prepare the new config beside the old, switch once it works, and drain the old."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from kmsplugin.config.schema import BackendConfig, Config
from kmsplugin.core.backend import Backend
from kmsplugin.core.errors import KmsError, Unavailable, unexpected
from kmsplugin.core.lineup import FIRST_ANSWER_PATIENCE, Lineup
from kmsplugin.core.switchboard import Switchboard
from kmsplugin.server.logs import log


class Pool(Protocol):
    def open(self, configs: Sequence[BackendConfig]) -> list[Backend]: ...
    def release(self, backends: Sequence[Backend]) -> None: ...
    def close(self, patience: float) -> None: ...
    def rejected_pin_files(self) -> tuple[str, ...]: ...


class Reloader:
    """A reload must not trade a backend that works for one that does not, so it waits for the new one."""

    def __init__(
        self,
        switchboard: Switchboard,
        pool: Pool,
        reread: Callable[[], Config],
        on_switch: Callable[[Config], Awaitable[None]],
    ) -> None:
        self.problem = ""  # Why the config that was last read is not the one in use.
        self._board, self._pool, self._reread, self._on_switch = switchboard, pool, reread, on_switch
        self._reloading: asyncio.Task[None] | None = None
        self._draining: set[asyncio.Task[None]] = set()

    async def follow(self, hangup: asyncio.Event) -> None:
        try:
            while True:
                await hangup.wait()
                hangup.clear()
                if self._reloading is not None:
                    self._reloading.cancel()
                    await asyncio.wait([self._reloading])
                self._reloading = asyncio.create_task(self._reload())
        finally:
            if self._reloading is not None:
                self._reloading.cancel()

    async def settled(self) -> None:
        """A command that follows `systemctl reload` must see what came of it."""
        if self._reloading is not None and not self.problem:
            await asyncio.wait([self._reloading], timeout=FIRST_ANSWER_PATIENCE + 0.5)

    async def _reload(self) -> None:
        self.problem = ""
        try:
            config = self._reread()
            await self._switch(self._board.prepare(self._pool.open(config.backend), config.policy))
        except Exception as error:
            cause = str(error) if isinstance(error, KmsError) else unexpected(error)
            self._note(f"the new config is refused, and the old one stays: {cause}")
            return
        self.problem = ""
        await self._on_switch(config)
        log.info("the config is reloaded", extra={"event": "reload"})

    async def _switch(self, lineup: Lineup) -> None:
        try:
            await lineup.start()
            while True:
                try:
                    return self._drain(self._board.switch(lineup))
                except Unavailable as cause:
                    self._note(f"the old config stays until the new one works: {cause}")
                await asyncio.sleep(0.2)
        except BaseException:
            self._board.abandon(lineup)
            self._drain(lineup)
            raise

    def _drain(self, lineup: Lineup) -> None:
        """Its backends are let go only when the calls that it has in flight have ended."""

        async def drain() -> None:
            await lineup.stop()
            self._pool.release([monitor.backend for monitor in lineup.monitors])

        task = asyncio.create_task(drain())
        self._draining.add(task)
        task.add_done_callback(self._draining.discard)

    def _note(self, problem: str) -> None:
        if problem != self.problem:
            self.problem = problem
            log.error(problem, extra={"event": "reload_problem"})
