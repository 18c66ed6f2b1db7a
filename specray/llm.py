"""The engine in one process, without Ray."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from specray.api.completion import Completion, join
from specray.api.frontend import Frontend
from specray.api.options import Options
from specray.api.params import Prompt, SamplingParams, SpeculationParams
from specray.api.query import Query
from specray.config import EngineConfig
from specray.engine.inline import Inline
from specray.engine.sizing import count_draft_blocks
from specray.errors import ConfigError, InvalidRequestError
from specray.models.parallel import Group
from specray.proposers.draft_model import DraftModelProposer
from specray.proposers.drafter import Drafter
from specray.resolve import resolve
from specray.validation import parse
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
        blueprint, self._tokenizer = resolve(config, torch.cuda.is_available())
        self._proposers = blueprint.speculation.proposers
        self._frontend = Frontend(blueprint, self._tokenizer)

        target = _load(blueprint.target)
        draft = _load(blueprint.draft) if blueprint.draft else None
        rooms = [runner.measure() for runner in (target, draft) if runner]
        num_blocks = blueprint.count_blocks(rooms[:1], rooms[1:])
        target.allocate(num_blocks)
        self._target = Target(target)
        executor, drafter, draft_model = Inline(self._target.execute), None, None
        if draft:
            draft.allocate(count_draft_blocks(rooms[1], rooms, config.block_size, num_blocks))
            drafter = Inline(Drafter(draft).execute)
            draft_model = DraftModelProposer(draft.settings.max_model_len, config.block_size)
            draft_model.attach(0, drafter)
        costs = blueprint.profile(executor, drafter)
        self._engine = blueprint.build_engine(num_blocks, costs, executor, draft_model)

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
            self._target.grammars.prepare(grammar)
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
