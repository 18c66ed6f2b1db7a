"""Starts a replica's ranks and drafters, builds its engine around them, and watches the ranks."""

import asyncio
import logging
from functools import partial

import ray

from specray import assembly
from specray.engine.engine import Engine
from specray.protocol.plans import Plan, Result
from specray.resolved import ResolvedConfig
from specray.serve.actors import Process, TargetWorker, ThreadShare, WorkerHandle, spawn
from specray.serve.channel import Channel
from specray.serve.drafter_supervisor import DraftChannel, DrafterSupervisor
from specray.serve.engine_service import ProcessStatus
from specray.serve.placement import Placement
from specray.serve.watch import first_of, until_closed, until_silent, until_stalled
from specray.speculation.costs import CostCurve
from specray.speculation.proposers.draft_model import DraftModelClient

logger = logging.getLogger(__name__)

_NUM_COMPILERS = 8  # so that a slow grammar does not hold up the next
_STEP_TIME_MARGIN = 4  # times the predicted time of the largest step, before it counts as late


class WorkerGroup:
    def __init__(
        self, resolved: ResolvedConfig, placement: Placement, hang_timeout_s: float
    ) -> None:
        self._resolved = resolved
        self._placement = placement
        self._hang_timeout_s = hang_timeout_s
        self._compilers = asyncio.Semaphore(_NUM_COMPILERS)
        self._tasks: list[asyncio.Task[None]] = []
        threads = {"max_concurrency": _NUM_COMPILERS + 1}  # one is always free for a ping
        self._ranks = [
            WorkerHandle("target", spawn(TargetWorker, options | threads, resolved.target))
            for options in map(placement.rank_options, range(placement.num_ranks))
        ]
        self.supervisors: list[DrafterSupervisor] = []
        self.draft_model = None
        if draft := resolved.draft:
            self.draft_model = DraftModelClient(draft.max_model_len, draft.block_size)
            self.supervisors = [
                DrafterSupervisor(draft, placement.drafter_options(i))
                for i in range(placement.num_drafters)
            ]

    @property
    def workers(self) -> list[WorkerHandle]:
        return [*self._ranks, *(supervisor.worker for supervisor in self.supervisors)]

    @property
    def num_drafter_restarts(self) -> int:
        return sum(supervisor.num_restarts for supervisor in self.supervisors)

    @property
    def fallbacks(self) -> list[str]:
        lines = (f"{each.role}: {line}" for each in self.workers for line in each.fallbacks)
        return list(dict.fromkeys(lines))

    def processes(self) -> list[ProcessStatus]:
        statuses = [ProcessStatus("router", *Process.current(), "ready")]
        for worker in self.workers:
            node, pid = worker.process or (None, None)
            statuses.append(ProcessStatus(worker.role, node, pid, worker.state))
        return statuses

    async def start(self) -> Engine:
        resolved, ranks = self._resolved, self._ranks
        _, present = await asyncio.gather(self._load_ranks(), self._load_drafters())
        drafters = [supervisor.worker for supervisor in present]
        # Measured after all weights are loaded, so that the free memory is all for KV.
        reports = await asyncio.gather(*(each.actor.measure.remote() for each in ranks + drafters))
        own, others = reports[: len(ranks)], reports[len(ranks) :]
        size = resolved.size_caches(own, others)
        endpoints = await asyncio.gather(*(r.actor.listen.remote(size.num_blocks) for r in ranks))
        await ranks[0].read_fallbacks(resolved.target)
        self._target: Channel[Plan, Result] = Channel(endpoints, Result)
        for supervisor, report in zip(present, others, strict=True):
            await supervisor.connect(report, reports, size.num_tokens)
        self._costs = await asyncio.to_thread(assembly.profile_ranks, resolved, self._target, own)
        if present:
            await self._draft_curve(present[0])
        on_own_nodes = bool(drafters) and _nodes(ranks).isdisjoint(_nodes(drafters))
        self._engine = assembly.build_engine(
            resolved,
            self._target,
            own[0],
            size,
            self._costs,
            self.draft_model,
            self._placement.drafts_ahead(on_own_nodes),
            overlaps=True,
        )
        router, timeout_s = ray.get_runtime_context().current_actor, self._hang_timeout_s
        for index, supervisor in enumerate(self.supervisors):
            threads = partial(self._threads, [each.worker for each in self.supervisors])
            supervising = supervisor.supervise(
                threads, size.num_tokens, partial(self._attach, index), timeout_s
            )
            self._tasks.append(asyncio.create_task(supervising))
        await asyncio.gather(*(rank.actor.watch.remote(router, timeout_s) for rank in ranks))
        for rank in ranks:
            rank.state = "ready"
        return self._engine

    async def until_lost(self) -> str:
        """Returns when a rank has died or hangs, with the cause."""
        step_s = self._longest_step_s(self._costs.verify)
        causes = {
            "a rank is gone": until_closed(self._target),
            "a step hangs": until_stalled(self._target, self._hang_timeout_s, step_s),
        }
        for number, rank in enumerate(self._ranks):
            causes[f"rank {number} is silent"] = until_silent(rank.actor, self._hang_timeout_s)
        return await first_of(causes)

    async def prepare(self, grammar: str) -> str | None:
        """Has rank 0 compile a grammar, and says what is wrong with it, if anything."""
        async with self._compilers:
            for worker in self.workers:
                if worker.role == "draft" and worker.state == "ready":  # nobody waits for these
                    worker.actor.prepare.remote(grammar)
            problem: str | None = await self._ranks[0].actor.prepare.remote(grammar)
            return problem

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for worker in self.workers:
            ray.kill(worker.actor)

    async def _load_ranks(self) -> None:
        ranks, size = self._ranks, len(self._ranks)
        processes = await asyncio.gather(*(rank.actor.locate.remote() for rank in ranks))
        for rank, process in zip(ranks, processes, strict=True):
            rank.process = process
        one_node = len(_nodes(ranks)) == 1
        store = await ranks[0].actor.open_store.remote(one_node) if size > 1 else None
        await asyncio.gather(
            *(
                ranks[number].actor.load.remote(number, size, store, self._threads(ranks, process))
                for number, process in enumerate(processes)
            )
        )

    async def _load_drafters(self) -> list[DrafterSupervisor]:
        """Returns the drafters that Ray could place. Their supervisors start the others later."""
        if not self.supervisors:
            return []
        locating = [asyncio.create_task(supervisor.locate()) for supervisor in self.supervisors]
        # A drafter on a rank's GPU always has a place, and sizing that GPU's cache needs it loaded.
        timeout_s = None if self._placement.drafters_share else self._hang_timeout_s
        for task in (await asyncio.wait(locating, timeout=timeout_s))[1]:
            logger.warning("The cluster has no room for a drafter yet; serving without it.")
            task.cancel()
        workers = [supervisor.worker for supervisor in self.supervisors]
        await asyncio.gather(
            *(w.actor.load.remote(self._threads(workers, w.process)) for w in workers if w.process)
        )
        return [supervisor for supervisor in self.supervisors if supervisor.worker.process]

    def _threads(self, workers: list[WorkerHandle], process: Process) -> ThreadShare:
        """Ranks and drafters never compute at once, so each kind may use all of a node's cores."""
        num_here = sum(bool(w.process and w.process.node == process.node) for w in workers)
        num_nodes = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
        replicas_here = -(-self._placement.num_replicas // num_nodes)
        return ThreadShare(self._placement.cpus_per_worker, num_here * replicas_here)

    async def _attach(self, index: int, channel: DraftChannel) -> float:
        assert self.draft_model
        curve = await self._draft_curve(self.supervisors[index])
        self.draft_model.attach(index, channel)
        return self._longest_step_s(curve)

    async def _draft_curve(self, supervisor: DrafterSupervisor) -> CostCurve:
        """The first drafter that is ready is profiled for all."""
        if not self._costs.draft:
            assert supervisor.channel
            assert supervisor.report
            drafter = supervisor.channel, supervisor.report
            target = self._costs.verify, len(self._ranks)
            profile = partial(assembly.profile_draft_model, self._resolved, *drafter, *target)
            self._costs.draft = await asyncio.to_thread(profile)
        return self._costs.draft

    def _longest_step_s(self, curve: CostCurve) -> float:
        scheduler = self._engine.scheduler
        return _STEP_TIME_MARGIN * curve.longest_pass(scheduler.limits, scheduler.num_cache_tokens)


def _nodes(workers: list[WorkerHandle]) -> set[str]:
    return {worker.process.node for worker in workers if worker.process}
