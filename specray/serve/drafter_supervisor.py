"""Keeps one drafter running. The engine decodes with it or without."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import ray

from specray.engine.sizing import size_drafter_caches
from specray.protocol.caches import MemoryReport
from specray.protocol.plans import DraftPlan, Result
from specray.serve.actors import DraftWorker, Process, ThreadShare, WorkerHandle, spawner
from specray.serve.channel import Channel
from specray.serve.startup import StartupHangError, StartupWatch
from specray.serve.watch import first_of, until_closed, until_stalled
from specray.worker.settings import WorkerSettings

logger = logging.getLogger(__name__)

T = TypeVar("T")
DraftChannel = Channel[DraftPlan, Result]
_SEND_TIMEOUT_S = 5  # a frozen drafter's full socket must not block the engine
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.5, 30.0  # before a restart


class DrafterSupervisor:
    def __init__(
        self, settings: WorkerSettings, options: dict[str, Any], watch: StartupWatch
    ) -> None:
        self.worker = WorkerHandle("draft", "a drafter", spawner(DraftWorker, options, settings))
        self.channel: DraftChannel | None = None
        self.report: MemoryReport | None = None  # once it has loaded
        self.num_restarts = 0
        self._settings = settings
        self._watch = watch
        self._num_blocks: dict[int, int] = {}  # by cache group

    async def load(self, threads_for: Callable[[Process], ThreadShare]) -> None:
        """Waits until Ray has placed the drafter, however long that takes."""
        worker = self.worker
        threads = threads_for(await self._watch.locate(worker))
        await self._watch.download([worker], self._settings)
        await self._watch.run([worker], "loading the weights", worker.actor.load.remote(threads))

    async def measure(self) -> MemoryReport:
        measuring: Awaitable[MemoryReport] = self.worker.actor.measure.remote()
        return await self._watch.run([self.worker], "measuring memory", measuring)

    async def connect(
        self, own: MemoryReport, everyone: list[MemoryReport], max_tokens: int
    ) -> DraftChannel:
        self.report = own
        # A restart keeps the first size: by then the ranks' caches have taken their share.
        if not self._num_blocks:
            size = size_drafter_caches(own, everyone, self._settings.limits, max_tokens)
            self._num_blocks = size.num_blocks
        self.channel = await self._watch.run([self.worker], "preparing the cache", self._listen())
        return self.channel

    async def unless_hung(self, stage: Awaitable[T]) -> T | None:
        """For the replica's start, which goes on without a drafter that hangs."""
        try:
            return await stage
        except StartupHangError as hang:
            logger.warning("Starting another drafter, because %s.", hang)
            self._discard()
            self.worker.replace()
            return None

    async def supervise(
        self,
        threads_for: Callable[[Process], ThreadShare],
        max_tokens: int,
        attach: Callable[[DraftChannel], Awaitable[float]],
        hang_timeout_s: float,
    ) -> None:
        """`attach` hands a new drafter to the engine, and says how long its steps may take."""
        worker, clock, wait_s = self.worker, asyncio.get_running_loop().time, _FIRST_WAIT_S
        while True:
            try:
                channel = self.channel or await self._start(threads_for, max_tokens)
                step_s = await attach(channel)
                worker.state, started = "ready", clock()
                stalled = until_stalled(channel, hang_timeout_s, step_s)
                cause = await first_of({"gone": until_closed(channel), "hung": stalled})
                if clock() - started > _LONGEST_WAIT_S:  # it ran for long, so reset the backoff
                    wait_s = _FIRST_WAIT_S
            except Exception as error:
                cause = f"unable to start ({error})"
            logger.warning("A drafter is %s; starting another in %.1f s.", cause, wait_s)
            self._discard()
            await asyncio.sleep(wait_s)
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
            worker.replace()

    async def _start(
        self, threads_for: Callable[[Process], ThreadShare], max_tokens: int
    ) -> DraftChannel:
        await self.load(threads_for)
        report = await self.measure()
        return await self.connect(report, [report], max_tokens)

    async def _listen(self) -> DraftChannel:
        endpoint = await self.worker.actor.listen.remote(self._num_blocks)
        await self.worker.read_fallbacks(self._settings)
        await self.worker.check_niceness()
        connect = partial(Channel[DraftPlan, Result], [endpoint], Result, _SEND_TIMEOUT_S)
        return await asyncio.to_thread(connect)

    def _discard(self) -> None:
        if self.channel:
            self.channel.close()
        ray.kill(self.worker.actor)
        self.channel, self.worker.process, self.worker.state = None, None, "restarting"
        self.num_restarts += 1
