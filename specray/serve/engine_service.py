"""The calls that a replica answers. Nothing here needs Ray, which router.py adds."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol

from prometheus_client import Metric

from specray.engine.engine import Engine
from specray.errors import InvalidRequestError, SpecrayError, UnavailableError
from specray.protocol.jobs import Job, Output
from specray.resolved import ResolvedConfig
from specray.serve.engine_thread import EngineThread
from specray.speculation.proposers.draft_model import DraftModelClient


class ProcessStatus(NamedTuple):
    role: str  # router, target or draft
    node: str | None  # None, like the pid, until Ray has placed it
    pid: int | None
    state: str


class Workers(Protocol):
    """The ranks and drafters behind an engine."""

    @property
    def draft_model(self) -> DraftModelClient | None: ...

    @property
    def num_drafter_restarts(self) -> int: ...

    @property
    def fallbacks(self) -> list[str]:
        """A line for each kernel, graph or collective that failed its check at start-up."""

    def processes(self) -> list[ProcessStatus]:
        """All of the replica's, the Router first."""

    async def prepare(self, grammar: str) -> str | None:
        """Compiles a grammar, and says what is wrong with it, if anything."""


class EngineService:
    def __init__(
        self,
        replica: str,
        resolved: ResolvedConfig,
        engine: Engine,
        workers: Workers,
        heartbeat_s: float,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._replica = replica
        self._model = resolved.target.model.identity
        self._proposers = resolved.speculation.proposers
        self._engine = engine
        self._workers = workers
        self._thread = EngineThread(engine, heartbeat_s, on_failure)

    async def generate(
        self, jobs: list[Job], streams: bool, model: str
    ) -> AsyncIterator[list[Output] | SpecrayError]:
        """A refusal is yielded, since Serve would log a raised one as a crash."""
        try:
            if model != self._model:  # its token ids would mean something else here
                raise UnavailableError("the model is being replaced; send the request again")
            grammar = jobs[0].sampling.grammar
            if grammar and (problem := await self._workers.prepare(grammar)):
                raise InvalidRequestError(problem)
            async with aclosing(self._thread.generate(jobs, streams)) as batches:
                async for outputs in batches:
                    yield outputs
        except SpecrayError as refusal:
            yield refusal

    async def abort(self, job_ids: list[str]) -> None:
        self._thread.abort(job_ids)

    async def max_model_len(self) -> int:
        return self._engine.max_model_len

    async def status(self) -> dict[str, Any]:
        scheduler = self._engine.scheduler
        model, totals = self._workers.draft_model, self._engine.speculator.totals
        links = model.links.values() if model else ()
        return {
            "replica": self._replica,
            "max_model_len": self._engine.max_model_len,
            "running": len(scheduler.running),
            "waiting": self._engine.num_waiting,
            "kv_cache_tokens": scheduler.num_cache_tokens,
            "kv_cache_tokens_used": round(scheduler.cache.usage * scheduler.num_cache_tokens),
            "proposers": list(self._proposers),
            "resting": self._engine.speculator.explain_resting(),
            "fallbacks": self._workers.fallbacks,
            "costs": self._engine.speculator.describe_costs(),
            "target_passes": totals.num_passes,
            "verify_s": totals.verify_s,
            "draft_s": totals.draft_s,
            "draft_requests": sum(len(link.num_sent) for link in links if link.alive),
            "workers": [
                {"role": role, "replica": self._replica, "node": node, "pid": pid, "state": state}
                for role, node, pid, state in self._workers.processes()
            ],
        }

    async def metrics(self) -> tuple[str, list[Metric]]:
        model = self._workers.draft_model
        counters = {
            "draft_ahead_hits": (model.num_hits if model else 0, "Drafts that were ready."),
            "draft_ahead_misses": (model.num_misses if model else 0, "Outcomes not prepared for."),
            "drafter_restarts": (self._workers.num_drafter_restarts, "Drafters replaced."),
        }
        return self._replica, list(self._thread.metrics.collect(self._engine, counters))
