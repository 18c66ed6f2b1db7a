"""The Router deployment. A replica is one engine, with its ranks and its drafters."""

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
from specray.errors import ConfigError, InvalidRequestError, SpecrayError
from specray.serve.actors import Process
from specray.serve.crew import Crew
from specray.serve.engine_thread import EngineThread
from specray.serve.placement import Placement

logger = logging.getLogger(__name__)


class Router:
    async def __init__(self, blueprint: Blueprint, placement: Placement) -> None:  # type: ignore[misc]
        # By default a busy event loop could keep the engine from the GIL for 5 ms at a time.
        sys.setswitchinterval(0.0002)
        self._stopping = False
        self._proposers = blueprint.speculation.proposers
        self._replica = serve.get_replica_context().replica_id.unique_id
        self._crew = Crew(blueprint, placement)
        try:
            self._engine = await self._crew.start()
        except RayTaskError as error:
            if isinstance(error.cause, ConfigError):
                raise error.cause from None
            raise
        self._thread = EngineThread(self._engine, self._die)
        self._crew.target.closed.add_done_callback(lambda _: self._die(None))

    async def generate(
        self, jobs: list[Job], streams: bool
    ) -> AsyncIterator[list[Output] | SpecrayError]:
        """A refusal is yielded, since Serve would log a raised one as a crash."""
        try:
            grammar = jobs[0].sampling.grammar
            if grammar and (problem := await self._crew.ranks[0].actor.prepare.remote(grammar)):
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
        model = self._crew.draft_model
        links = model.links.values() if model else ()
        members = [(m.role, m.process, m.state) for m in self._crew.ranks + self._crew.drafters]
        return {
            "replica": self._replica,
            "max_model_len": self._engine.max_model_len,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "kv_cache_tokens": pool.num_blocks * pool.block_size,
            "kv_cache_tokens_used": (pool.num_blocks - pool.num_free) * pool.block_size,
            "proposers": list(self._proposers),
            "costs": self._engine.speculator.planner.costs.describe(),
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
        model, drafters = self._crew.draft_model, self._crew.drafters
        counters = {
            "draft_ahead_hits": (model.num_hits if model else 0, "Drafts that were ready."),
            "draft_ahead_misses": (model.num_misses if model else 0, "Outcomes not prepared for."),
            "drafter_restarts": (sum(each.num_restarts for each in drafters), "Drafters replaced."),
        }
        return self._replica, list(self._thread.meter.collect(self._engine, counters))

    async def __del__(self) -> None:
        self._stopping = True
        self._crew.stop()

    def _die(self, error: BaseException | None) -> None:
        """Exiting has Serve replace the group at once; an unhealthy replica would first drain."""
        if not self._stopping:
            lost_rank = error is None or isinstance(error, ConnectionError)
            cause = "a rank is gone" if lost_rank else "its engine failed"
            logger.error("This replica stops: %s.", cause, exc_info=None if lost_rank else error)
            os._exit(1)
