"""Starts a replica's ranks and drafters, builds its engine around them, and watches the ranks."""

import asyncio
import logging
from functools import partial

import ray

from specray import assembly
from specray.engine.engine import Engine
from specray.errors import ConfigError
from specray.protocol.caches import MemoryReport
from specray.protocol.plans import Plan, Result
from specray.resolved import ResolvedConfig
from specray.serve.actors import Process, TargetWorker, ThreadShare, WorkerHandle, spawner
from specray.serve.channel import Channel
from specray.serve.drafter_supervisor import DraftChannel, DrafterSupervisor
from specray.serve.engine_service import ProcessStatus
from specray.serve.placement import Placement
from specray.serve.startup import StartupHangError, StartupWatch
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
        self._watch = StartupWatch(hang_timeout_s)
        self._compilers = asyncio.Semaphore(_NUM_COMPILERS)
        self._tasks: list[asyncio.Task[None]] = []
        threads = {"max_concurrency": _NUM_COMPILERS + 1}  # one is always free for a ping
        self._ranks = [
            WorkerHandle(
                "target", f"rank {i}", spawner(TargetWorker, own | threads, resolved.target)
            )
            for i, own in enumerate(map(placement.rank_options, range(placement.num_ranks)))
        ]
        self.supervisors: list[DrafterSupervisor] = []
        self.draft_model = None
        if draft := resolved.draft:
            self.draft_model = DraftModelClient(draft.max_model_len, draft.block_size)
            self.supervisors = [
                DrafterSupervisor(draft, placement.drafter_options(i), self._watch)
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
        try:
            return await self._start()
        except StartupHangError as hang:
            # Logged too, since nobody waits for the constructor of a replacement.
            logger.error("This replica stops, because %s.", hang)
            self.stop()
            raise ConfigError(str(hang)) from None  # which `specray serve` shows as one line

    async def _start(self) -> Engine:
        resolved, ranks, watched = (
            self._resolved,
            self._ranks,
            partial(self._watch.run, self._ranks),
        )
        await asyncio.gather(self._load_ranks(), self._load_drafters())
        # Measured after all weights are loaded, so that the free memory is all for KV.
        own: list[MemoryReport] = await watched(
            "measuring memory", asyncio.gather(*(rank.actor.measure.remote() for rank in ranks))
        )
        others = {
            each: report
            for each in self.supervisors
            if each.worker.process and (report := await each.unless_hung(each.measure()))
        }
        size = resolved.size_caches(own, list(others.values()))
        self._target = await watched("preparing the cache", self._listen(size.num_blocks))
        for each, report in others.items():
            await each.unless_hung(each.connect(report, [*own, *others.values()], size.num_tokens))
        profile = partial(assembly.profile_ranks, resolved, self._target, own)
        self._costs = await watched("timing steps", asyncio.to_thread(profile))
        for each in others:
            if each.channel:
                await each.unless_hung(self._draft_curve(each))
        drafters = [each.worker for each in others if each.worker.process]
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
            supervising = supervisor.supervise(
                self._drafter_threads, size.num_tokens, partial(self._attach, index), timeout_s
            )
            self._tasks.append(asyncio.create_task(supervising))
        arming = asyncio.gather(*(rank.actor.watch.remote(router, timeout_s) for rank in ranks))
        await watched("finishing the start", arming)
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
        processes = await asyncio.gather(*map(self._watch.locate, ranks))
        await self._watch.download(ranks, self._resolved.target)

        async def load() -> None:
            one_node = len(_nodes(ranks)) == 1
            store = await ranks[0].actor.open_store.remote(one_node) if size > 1 else None
            shares = [self._threads(ranks, process) for process in processes]
            await asyncio.gather(
                *(ranks[i].actor.load.remote(i, size, store, shares[i]) for i in range(size))
            )

        await self._watch.run(ranks, "loading the weights", load())

    async def _listen(self, num_blocks: dict[int, int]) -> Channel[Plan, Result]:
        ranks = self._ranks
        endpoints = await asyncio.gather(*(rank.actor.listen.remote(num_blocks) for rank in ranks))
        await ranks[0].read_fallbacks(self._resolved.target)
        await asyncio.gather(*(rank.check_niceness() for rank in ranks))
        return await asyncio.to_thread(Channel[Plan, Result], endpoints, Result)

    async def _load_drafters(self) -> None:
        """Those that Ray could place. Their supervisors start the others later."""
        if not self.supervisors:
            return
        locating = [asyncio.create_task(self._watch.locate(s.worker)) for s in self.supervisors]
        # A drafter on a rank's GPU always has a place, and sizing that GPU's cache needs it loaded.
        timeout_s = None if self._placement.drafters_share else self._hang_timeout_s
        for task in (await asyncio.wait(locating, timeout=timeout_s))[1]:
            logger.warning("The cluster has no room for a drafter yet; serving without it.")
            task.cancel()
        await asyncio.gather(*(self._load_drafter(s) for s in self.supervisors if s.worker.process))

    async def _load_drafter(self, supervisor: DrafterSupervisor) -> None:
        await supervisor.unless_hung(supervisor.load(self._drafter_threads))
        # Once the rank's cache has taken their GPU's memory, a replacement might not fit.
        if self._placement.drafters_share and not supervisor.worker.process:
            await supervisor.unless_hung(supervisor.load(self._drafter_threads))

    def _drafter_threads(self, process: Process) -> ThreadShare:
        return self._threads([each.worker for each in self.supervisors], process)

    def _threads(self, workers: list[WorkerHandle], process: Process) -> ThreadShare:
        """Ranks and drafters never compute at once, so each kind may use all of a node's cores."""
        num_here = sum(bool(w.process and w.process.node == process.node) for w in workers)
        num_nodes = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
        replicas_here = -(-self._placement.num_replicas // num_nodes)
        return ThreadShare(self._placement.cpus_per_worker, num_here * replicas_here)

    async def _attach(self, index: int, channel: DraftChannel) -> float:
        assert self.draft_model
        curve = await self._draft_curve(self.supervisors[index])
        self.draft_model.attach(index, channel, self._engine.scheduler.num_cache_tokens)
        return self._longest_step_s(curve)

    async def _draft_curve(self, supervisor: DrafterSupervisor) -> CostCurve:
        """The first drafter that is ready is profiled for all."""
        if not self._costs.draft:
            assert supervisor.channel
            assert supervisor.report
            drafter = supervisor.channel, supervisor.report
            target = self._costs.verify, len(self._ranks)
            profile = partial(assembly.profile_draft_model, self._resolved, *drafter, *target)
            timing = asyncio.to_thread(profile)
            self._costs.draft = await self._watch.run([supervisor.worker], "timing steps", timing)
        return self._costs.draft

    def _longest_step_s(self, curve: CostCurve) -> float:
        scheduler = self._engine.scheduler
        return _STEP_TIME_MARGIN * curve.longest_pass(scheduler.limits, scheduler.num_cache_tokens)


def _nodes(workers: list[WorkerHandle]) -> set[str]:
    return {worker.process.node for worker in workers if worker.process}
