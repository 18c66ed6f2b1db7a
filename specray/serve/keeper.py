"""Keeps one drafter running. The engine decodes with it or without."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import ray

from specray.engine.messages import Draft, DraftPlan
from specray.engine.sizing import Room, count_draft_blocks
from specray.serve.actors import DraftWorker, Member, Process, Threads, spawn
from specray.serve.channel import Channel
from specray.serve.watch import first_of, until_closed, until_stalled
from specray.worker.settings import WorkerSettings

logger = logging.getLogger(__name__)

DraftChannel = Channel[DraftPlan, list[Draft]]
_SEND_TIMEOUT_S = 5  # a frozen drafter's full socket must not block the engine
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.5, 30.0  # before a restart


class Keeper:
    def __init__(self, settings: WorkerSettings, options: dict[str, Any]) -> None:
        self.member = Member("draft", spawn(DraftWorker, options, settings))
        self.channel: DraftChannel | None = None
        self.num_restarts = 0
        self._settings = settings
        self._options = options
        self._num_blocks = 0

    async def locate(self) -> None:
        """Waits for as long as the cluster has no room."""
        self.member.process = await self.member.actor.locate.remote()

    async def connect(self, own: Room, everyone: list[Room], most_blocks: int) -> DraftChannel:
        block_size = self._settings.block_size
        # A restart keeps the first size: by then the ranks' caches have taken their share.
        self._num_blocks = self._num_blocks or count_draft_blocks(
            own, everyone, block_size, most_blocks
        )
        endpoint = await self.member.actor.listen.remote(self._num_blocks)
        connect = partial(Channel[DraftPlan, list[Draft]], [endpoint], list[Draft], _SEND_TIMEOUT_S)
        self.channel = channel = await asyncio.to_thread(connect)
        return channel

    async def keep(
        self,
        threads_for: Callable[[Process], Threads],
        most_blocks: int,
        attach: Callable[[DraftChannel], Awaitable[float]],
        hang_timeout_s: float,
    ) -> None:
        """`attach` hands a new drafter to the engine, and says how long its steps may take."""
        member, clock, wait_s = self.member, asyncio.get_running_loop().time, _FIRST_WAIT_S
        while True:
            try:
                channel = self.channel or await self._start(threads_for, most_blocks)
                step_s = await attach(channel)
                member.state, started = "ready", clock()
                stalled = until_stalled(channel, hang_timeout_s, step_s)
                cause = await first_of({"gone": until_closed(channel), "hung": stalled})
                if clock() - started > _LONGEST_WAIT_S:  # it had been well: this is no crash loop
                    wait_s = _FIRST_WAIT_S
            except Exception as error:
                cause = f"unable to start ({error})"
            logger.warning("A drafter is %s; starting another in %.1f s.", cause, wait_s)
            self._discard()
            await asyncio.sleep(wait_s)
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
            member.actor = spawn(DraftWorker, self._options, self._settings)

    async def _start(self, threads_for: Callable[[Process], Threads], most: int) -> DraftChannel:
        await self.locate()
        assert self.member.process
        await self.member.actor.load.remote(threads_for(self.member.process))
        room = await self.member.actor.measure.remote()
        return await self.connect(room, [room], most)

    def _discard(self) -> None:
        if self.channel:
            self.channel.close()
        ray.kill(self.member.actor)
        self.channel, self.member.process, self.member.state = None, None, "restarting"
        self.num_restarts += 1
