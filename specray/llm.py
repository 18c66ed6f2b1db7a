"""The engine in one process, without Ray."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from specray import assembly
from specray.api.completion import Completion, join
from specray.api.frontend import Frontend
from specray.api.options import Options
from specray.api.params import Prompt, SamplingParams, SpeculationParams
from specray.api.query import Query
from specray.config import EngineConfig
from specray.engine.sizing import size_drafter_caches
from specray.errors import ConfigError, InvalidRequestError
from specray.models.parallel import Group
from specray.protocol.executor import InlineExecutor
from specray.resolve import resolve
from specray.speculation.proposers.draft_model import DraftModelClient
from specray.validation import parse
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.loading import load_runner
from specray.worker.resources import usable_cores
from specray.worker.runner import Runner
from specray.worker.settings import WorkerSettings
from specray.worker.target import Target


class LLM:
    """Takes the engine's settings as keywords. With no model, it runs the default pair."""

    def __init__(self, model: str | None = None, **settings: Any) -> None:
        if model is not None:
            settings["model"] = model
        self._config = config = parse(EngineConfig, settings, ConfigError)
        resolved, self._tokenizer = resolve(config, torch.cuda.is_available())
        self._proposers = resolved.speculation.proposers
        self._frontend = Frontend(resolved, self._tokenizer)

        target = _load(resolved.target)
        draft = _load(resolved.draft) if resolved.draft else None
        reports = [runner.measure() for runner in (target, draft) if runner]
        size = resolved.size_caches(reports[:1], reports[1:])
        target.allocate(size.num_blocks)
        self._target = Target(target)
        self._drafter: DraftModel | None = None
        executor, client = InlineExecutor(self._target.execute), None
        costs = assembly.profile_ranks(resolved, executor, reports[:1])
        if draft:
            limits = draft.settings.limits
            draft.allocate(
                size_drafter_caches(reports[1], reports, limits, size.num_tokens).num_blocks
            )
            self._drafter = DraftModel(draft)
            drafter = InlineExecutor(self._drafter.execute)
            costs.draft = assembly.profile_draft_model(
                resolved, drafter, reports[1], costs.verify, 1
            )
            client = DraftModelClient(limits.max_model_len, limits.block_size)
            client.attach(0, drafter)
        for runner in filter(None, (target, draft)):
            assembly.warn_of_fallbacks(runner.settings, runner.checks.fallbacks)
        self._engine = assembly.build_engine(resolved, executor, reports[0], size, costs, client)

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        sampling: SamplingParams | Sequence[SamplingParams] | None = None,
        speculation: SpeculationParams | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Answer the prompts in one batch. Each is text, token ids, or a list of chat messages.

        Returns each prompt's `n` completions in turn.
        """
        if isinstance(prompts, str) or (prompts and isinstance(prompts[0], int | Mapping)):
            prompts = [prompts]  # type: ignore[list-item]  # a single prompt of any kind
        if sampling is None or isinstance(sampling, SamplingParams):
            sampling = [sampling or SamplingParams()] * len(prompts)
        if len(sampling) != len(prompts):
            raise ValueError(f"{len(prompts)} prompts, but {len(sampling)} sampling settings")
        return join(self._run(list(zip(prompts, sampling, strict=True)), speculation, options))

    def _run(
        self,
        prompts: Sequence[tuple[Prompt, SamplingParams]],
        speculation: SpeculationParams | None,
        options: Mapping[str, Any],
    ) -> Iterator[Completion]:
        query = Query(prompts, speculation, parse(Options, dict(options), InvalidRequestError))
        generation = self._frontend.start(query)
        for grammar in {job.sampling.grammar for job in generation.jobs} - {""}:
            self._target.verifier.grammars.prepare(grammar)
        try:
            for job in generation.jobs:
                self._engine.add(job)
            while not generation.finished:
                yield from generation.feed(self._engine.step())
                for job_id in generation.take_stopped():
                    self._engine.abort(job_id)
        finally:
            for job in generation.jobs:
                self._engine.abort(job.id)
        while self._engine.has_work:
            self._engine.step()


def _load(settings: WorkerSettings) -> Runner:
    return load_runner(settings, Group(), usable_cores(), quiet=False)
