"""Keeps one drafter running. The engine decodes with it or without."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import ray

from specray.engine.sizing import size_drafter_caches
from specray.protocol.caches import MemoryReport
from specray.protocol.plans import DraftPlan, Result
from specray.serve.actors import DraftWorker, Process, ThreadShare, WorkerHandle, spawn
from specray.serve.channel import Channel
from specray.serve.watch import first_of, until_closed, until_stalled
from specray.worker.settings import WorkerSettings

logger = logging.getLogger(__name__)

DraftChannel = Channel[DraftPlan, Result]
_SEND_TIMEOUT_S = 5  # a frozen drafter's full socket must not block the engine
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.5, 30.0  # before a restart


class DrafterSupervisor:
    def __init__(self, settings: WorkerSettings, options: dict[str, Any]) -> None:
        self.worker = WorkerHandle("draft", spawn(DraftWorker, options, settings))
        self.channel: DraftChannel | None = None
        self.report: MemoryReport | None = None  # once it has loaded
        self.num_restarts = 0
        self._settings = settings
        self._options = options
        self._num_blocks: dict[int, int] = {}  # by cache group

    async def locate(self) -> None:
        """Returns once Ray has placed the drafter, however long that takes."""
        self.worker.process = await self.worker.actor.locate.remote()

    async def connect(
        self, own: MemoryReport, everyone: list[MemoryReport], max_tokens: int
    ) -> DraftChannel:
        self.report = own
        # A restart keeps the first size: by then the ranks' caches have taken their share.
        if not self._num_blocks:
            size = size_drafter_caches(own, everyone, self._settings.limits, max_tokens)
            self._num_blocks = size.num_blocks
        endpoint = await self.worker.actor.listen.remote(self._num_blocks)
        await self.worker.read_fallbacks(self._settings)
        connect = partial(Channel[DraftPlan, Result], [endpoint], Result, _SEND_TIMEOUT_S)
        self.channel = channel = await asyncio.to_thread(connect)
        return channel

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
            worker.actor = spawn(DraftWorker, self._options, self._settings)

    async def _start(
        self, threads_for: Callable[[Process], ThreadShare], max_tokens: int
    ) -> DraftChannel:
        await self.locate()
        assert self.worker.process
        await self.worker.actor.load.remote(threads_for(self.worker.process))
        report = await self.worker.actor.measure.remote()
        return await self.connect(report, [report], max_tokens)

    def _discard(self) -> None:
        if self.channel:
            self.channel.close()
        ray.kill(self.worker.actor)
        self.channel, self.worker.process, self.worker.state = None, None, "restarting"
        self.num_restarts += 1
