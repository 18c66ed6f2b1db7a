"""Starts a replica's ranks and drafters, and replaces a drafter that dies."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import Any

import ray

from specray.blueprint import Blueprint
from specray.engine.engine import Engine
from specray.engine.messages import Draft, DraftPlan, Plan, Verdict
from specray.engine.sizing import count_draft_blocks
from specray.proposers.draft_model import DraftModelProposer
from specray.serve.actors import DraftWorker, Process, TargetWorker, Threads
from specray.serve.channel import Channel
from specray.serve.placement import Placement

logger = logging.getLogger(__name__)

_DRAFT_SEND_TIMEOUT_S = 5  # a frozen drafter's full socket must not block the engine
_COMPILERS = {"max_concurrency": 8}  # so that a slow grammar does not hold up the next
_BACKOFF_S = (0.5, 30.0)  # before a drafter's restart: the first wait, and the longest


@dataclass
class Member:
    role: str
    actor: Any
    process: Process | None = None
    state: str = "starting"
    threads: Threads = field(default=Threads(None, 1))
    num_restarts: int = 0


class Crew:
    def __init__(self, blueprint: Blueprint, placement: Placement) -> None:
        self._blueprint = blueprint
        self._placement = placement
        self.ranks = [
            Member(
                "target",
                _spawn(TargetWorker, placement.rank_options(rank) | _COMPILERS, blueprint.target),
            )
            for rank in range(placement.num_ranks)
        ]
        self.drafters = [
            Member("draft", self._spawn_drafter(index)) for index in range(placement.num_drafters)
        ]
        self._supervisors: list[asyncio.Task[None]] = []

    async def start(self) -> Engine:
        ranks, drafters = self.ranks, self.drafters
        await asyncio.gather(self._load_ranks(), self._load_drafters())
        # Only now, when all weights are in place, does free memory mean room for KV.
        rooms = await asyncio.gather(*(each.actor.measure.remote() for each in ranks + drafters))
        num_blocks = self._blueprint.count_blocks(rooms[: len(ranks)], rooms[len(ranks) :])
        endpoints = await asyncio.gather(*(rank.actor.listen.remote(num_blocks) for rank in ranks))
        self.target: Channel[Plan, list[Verdict]] = Channel(endpoints, list[Verdict])
        for rank in ranks:
            rank.state = "ready"

        draft, channels = self._blueprint.draft, []
        self.draft_model = (
            DraftModelProposer(draft.max_model_len, draft.block_size) if draft else None
        )
        for index, room in enumerate(rooms[len(ranks) :]):
            own_blocks = count_draft_blocks(
                room, rooms, self._blueprint.target.block_size, num_blocks
            )
            channels.append(await self._connect_drafter(index, own_blocks))
            supervisor = self._supervise_drafter(index, own_blocks, channels[-1])
            self._supervisors.append(asyncio.create_task(supervisor))
        drafter = channels[0] if channels else None
        costs = await asyncio.to_thread(self._blueprint.profile, self.target, drafter)
        ahead = self._placement.drafts_ahead(_nodes(ranks).isdisjoint(_nodes(drafters)))
        return self._blueprint.build_engine(num_blocks, costs, self.target, self.draft_model, ahead)

    def stop(self) -> None:
        for supervisor in self._supervisors:
            supervisor.cancel()
        for member in self.ranks + self.drafters:
            ray.kill(member.actor)

    async def _load_ranks(self) -> None:
        await self._locate(self.ranks)
        size = len(self.ranks)
        one_node = len(_nodes(self.ranks)) == 1
        store = await self.ranks[0].actor.open_store.remote(one_node) if size > 1 else None
        await asyncio.gather(
            *(
                m.actor.load.remote(rank, size, store, m.threads)
                for rank, m in enumerate(self.ranks)
            )
        )

    async def _load_drafters(self) -> None:
        await self._locate(self.drafters)
        await asyncio.gather(*(each.actor.load.remote(each.threads) for each in self.drafters))

    async def _locate(self, members: list[Member]) -> None:
        """Ranks and drafters take turns, so each kind divides a node's cores among its own."""
        processes = await asyncio.gather(*(member.actor.locate.remote() for member in members))
        for member, process in zip(members, processes, strict=True):
            neighbours = sum(other.node == process.node for other in processes)
            member.process = process
            member.threads = Threads(
                self._placement.cpus_per_worker, neighbours * self._placement.num_replicas
            )

    def _spawn_drafter(self, index: int) -> Any:
        return _spawn(DraftWorker, self._placement.drafter_options(index), self._blueprint.draft)

    async def _connect_drafter(
        self, index: int, num_blocks: int
    ) -> Channel[DraftPlan, list[Draft]]:
        endpoint = await self.drafters[index].actor.listen.remote(num_blocks)
        channel: Channel[DraftPlan, list[Draft]] = await asyncio.to_thread(
            Channel, [endpoint], list[Draft], _DRAFT_SEND_TIMEOUT_S
        )
        assert self.draft_model
        self.draft_model.attach(index, channel)
        self.drafters[index].state = "ready"
        return channel

    async def _supervise_drafter(
        self, index: int, num_blocks: int, channel: Channel[DraftPlan, list[Draft]]
    ) -> None:
        member, clock = self.drafters[index], asyncio.get_running_loop().time
        wait_s, longest_s = _BACKOFF_S
        while True:
            started = clock()
            await asyncio.shield(asyncio.wrap_future(channel.closed))
            if clock() - started > longest_s:  # it had been well, so this is no crash loop
                wait_s, _ = _BACKOFF_S
            logger.warning("Drafter %d is gone; starting another in %.1f s.", index, wait_s)
            member.state, member.process = "restarting", None
            member.num_restarts += 1
            ray.kill(member.actor)
            await asyncio.sleep(wait_s)
            wait_s = min(2 * wait_s, longest_s)
            member.actor = self._spawn_drafter(index)
            try:
                member.process = await member.actor.locate.remote()
                await member.actor.load.remote(member.threads)
                channel = await self._connect_drafter(index, num_blocks)
            except Exception as error:  # the old channel is still closed, so the loop tries again
                logger.warning("Drafter %d did not start: %s", index, error)


def _nodes(members: list[Member]) -> set[str]:
    return {member.process.node for member in members if member.process}


def _spawn(worker: type, options: dict[str, Any], settings: object) -> Any:
    return ray.remote(worker).options(**options).remote(settings)
