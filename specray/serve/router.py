"""The Router deployment. A replica is one engine, with its ranks and its drafters."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from prometheus_client import Metric
from ray import serve
from ray.exceptions import RayTaskError

from specray.blueprint import Blueprint
from specray.engine.request import Job, Output
from specray.errors import ConfigError, InvalidRequestError, SpecrayError, UnavailableError
from specray.serve.actors import Process
from specray.serve.engine_thread import EngineThread
from specray.serve.placement import Placement
from specray.serve.watch import CHECKS_PER_TIMEOUT
from specray.serve.worker_group import WorkerGroup

logger = logging.getLogger(__name__)


class Router:
    async def __init__(  # type: ignore[misc]
        self, blueprint: Blueprint, placement: Placement, hang_timeout_s: float
    ) -> None:
        # By default a busy event loop could keep the engine from the GIL for 5 ms at a time.
        sys.setswitchinterval(0.0002)
        self._stopping = False
        self._model = blueprint.target.model.identity
        self._proposers = blueprint.speculation.proposers
        self._replica = serve.get_replica_context().replica_id.unique_id
        self._group = WorkerGroup(blueprint, placement, hang_timeout_s)
        try:
            self._engine = await self._group.start()
        except RayTaskError as error:
            if isinstance(error.cause, ConfigError):
                raise error.cause from None
            raise
        self._thread = EngineThread(self._engine, hang_timeout_s / CHECKS_PER_TIMEOUT, self._fail)
        self._watcher = asyncio.create_task(self._watch())

    async def generate(
        self, jobs: list[Job], streams: bool, model: str
    ) -> AsyncIterator[list[Output] | SpecrayError]:
        """A refusal is yielded, since Serve would log a raised one as a crash."""
        try:
            if model != self._model:  # its token ids would mean something else here
                raise UnavailableError("the model is being replaced; send the request again")
            grammar = jobs[0].sampling.grammar
            if grammar and (problem := await self._group.prepare(grammar)):
                raise InvalidRequestError(problem)
            async with aclosing(self._thread.generate(jobs, streams)) as batches:
                async for outputs in batches:
                    yield outputs
        except SpecrayError as refusal:
            yield refusal

    async def abort(self, job_ids: list[str]) -> None:
        self._thread.abort(job_ids)

    async def status(self) -> dict[str, Any]:
        scheduler, pool = self._engine.scheduler, self._engine.scheduler.pool
        model, totals = self._group.draft_model, self._engine.totals
        links = model.links.values() if model else ()
        members = [(m.role, m.process, m.state) for m in self._group.workers]
        return {
            "replica": self._replica,
            "max_model_len": self._engine.max_model_len,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "kv_cache_tokens": pool.num_blocks * pool.block_size,
            "kv_cache_tokens_used": (pool.num_blocks - pool.num_free) * pool.block_size,
            "proposers": list(self._proposers),
            "costs": self._engine.speculator.planner.costs.describe(),
            "target_passes": totals.num_passes,
            "verify_s": totals.verify_s,
            "draft_s": totals.draft_s,
            "draft_requests": sum(len(link.num_sent) for link in links if link.alive),
            "workers": [
                {
                    "role": role,
                    "replica": self._replica,
                    "node": process and process.node,
                    "pid": process and process.pid,
                    "state": state,
                }
                for role, process, state in [("router", Process.current(), "ready"), *members]
            ],
        }

    async def metrics(self) -> tuple[str, list[Metric]]:
        model, drafters = self._group.draft_model, self._group.supervisors
        counters = {
            "draft_ahead_hits": (model.num_hits if model else 0, "Drafts that were ready."),
            "draft_ahead_misses": (model.num_misses if model else 0, "Outcomes not prepared for."),
            "drafter_restarts": (sum(each.num_restarts for each in drafters), "Drafters replaced."),
        }
        return self._replica, list(self._thread.metrics.collect(self._engine, counters))

    async def __del__(self) -> None:
        self._stopping = True
        self._group.stop()

    async def _watch(self) -> None:
        self._die(await self._group.until_lost())

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, ConnectionError):
            self._die("a rank is gone")
        else:
            self._die("its engine failed", error)

    def _die(self, cause: str, error: BaseException | None = None) -> None:
        """Exiting has Serve replace the group at once; an unhealthy replica would first drain."""
        if not self._stopping:
            logger.error("This replica stops: %s.", cause, exc_info=error)
            os._exit(1)
