"""SIGHUP: prepare the new config beside the old, switch once it works, and drain the old."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from kmsplugin.daemon.backends import BackendPool
from kmsplugin.daemon.config.schema import Config
from kmsplugin.daemon.core.active_backends import ActiveBackends
from kmsplugin.daemon.core.backend import Backend
from kmsplugin.daemon.core.backend_set import FIRST_ANSWER_TIMEOUT, BackendSet
from kmsplugin.daemon.errors import KmsError, Unavailable, unexpected
from kmsplugin.daemon.server.logs import log


class Reloader:
    """A reload must not trade a backend that works for one that does not, so it waits for the new one."""

    def __init__(
        self,
        active: ActiveBackends,
        pool: BackendPool,
        reread: Callable[[], Config],
        on_switch: Callable[[Config], Awaitable[None]],
    ) -> None:
        self.problem = ""  # Why the config that was last read is not the one in use.
        self.lent: Sequence[Backend] = ()  # They decrypt beside the config's, through any number of reloads.
        self._lent_in_use: Sequence[Backend] = ()
        self._active, self._pool, self._reread, self._on_switch = active, pool, reread, on_switch
        self._reloading: asyncio.Task[None] | None = None
        self._draining: set[asyncio.Task[None]] = set()

    async def follow(self, hangup: asyncio.Event) -> None:
        try:
            while True:
                await hangup.wait()
                hangup.clear()
                self.begin()
        finally:
            if self._reloading is not None:
                self._reloading.cancel()

    def begin(self) -> asyncio.Task[None]:
        """Gives up a reload that is still waiting for its backends, and starts another."""
        if self._reloading is not None:
            self._reloading.cancel()
        self.problem, self._reloading = "", asyncio.create_task(self._reload())
        return self._reloading

    async def settled(self) -> None:
        """A command that follows `systemctl reload` must see what came of it."""
        if self._reloading is not None and not self.problem:
            await asyncio.wait([self._reloading], timeout=FIRST_ANSWER_TIMEOUT + 0.5)

    async def _reload(self) -> None:
        try:
            config = self._reread()
            await self._switch(self._active.prepare(self._pool.open(config.backend), config.policy, self.lent))
        except Exception as error:
            cause = str(error) if isinstance(error, KmsError) else unexpected(error)
            # Lent keys that were the cause would have every later reload refused too.
            self.lent = self._lent_in_use
            self._note(f"the new config was refused, so the old one stays in use: {cause}")
            return
        self.problem, self._lent_in_use = "", self.lent
        await self._on_switch(config)
        log.info("reloaded the config", extra={"event": "reload"})

    async def _switch(self, backend_set: BackendSet) -> None:
        try:
            await backend_set.start()
            while True:
                try:
                    return self._drain(self._active.switch(backend_set))
                except Unavailable as cause:
                    self._note(f"the old config stays in use until the new one works: {cause}")
                await asyncio.sleep(0.2)
        except BaseException:
            self._active.abandon(backend_set)
            self._drain(backend_set)
            raise

    def _drain(self, backend_set: BackendSet) -> None:
        """Its backends are let go only when the calls that it has in flight have ended."""

        async def drain() -> None:
            await backend_set.stop()
            self._pool.release([monitor.backend for monitor in backend_set.monitors])

        task = asyncio.create_task(drain())
        self._draining.add(task)
        task.add_done_callback(self._draining.discard)

    def _note(self, problem: str) -> None:
        if problem != self.problem:
            self.problem = problem
            log.error(problem, extra={"event": "reload_problem"})
