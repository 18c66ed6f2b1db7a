"""An engine in this process, for a replica without Ray. The serving tests' only reach into LLM."""

import asyncio
import os

from specray import LLM
from specray.config import EngineConfig
from specray.engine.sizing import size_for
from specray.errors import SpecrayError
from specray.resolved import ResolvedConfig
from specray.serve.engine_service import ProcessStatus


def limit_cache(monkeypatch, num_blocks):
    """Engines built from now on find memory for only this many blocks."""

    def size_caches(config, ranks, drafters):
        return size_for(num_blocks, ranks[0], config.target.limits)

    monkeypatch.setattr(ResolvedConfig, "size_caches", size_caches)


class LocalWorkers:
    """What a WorkerGroup is to the Router, with the rank and the drafter in this process."""

    num_drafter_restarts = 0

    def __init__(self, config, build=LLM):
        given = config.model_dump(include=set(EngineConfig.model_fields), exclude_unset=True)
        self.llm = build(**given)
        self.engine = self.llm._engine
        self.fallbacks = [f"target: {line}" for line in self.llm._target.runner.checks.fallbacks]
        self.frontend = self.llm._frontend
        source = self.engine.speculator.model
        self.draft_model = source and source.client

    def processes(self):
        return [ProcessStatus("router", "here", os.getpid(), "ready")]

    async def prepare(self, grammar):
        try:
            await asyncio.to_thread(self.llm._target.verifier.grammars.prepare, grammar)
        except SpecrayError as error:
            return error.brief
        return None
