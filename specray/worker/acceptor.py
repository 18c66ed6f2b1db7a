"""Samples a pass's logits and accepts its drafts inside graphs, for steps that only decode."""

from functools import partial

import torch
from torch import Tensor

from specray.worker.batch import Inputs
from specray.worker.graphs import Epilogue
from specray.worker.logit_rows import LogitRows
from specray.worker.runner import Runner
from specray.worker.sampler import Sampler, Truncation
from specray.worker.settings import MAX_EPILOGUE_TOKENS


class Acceptor:
    def __init__(self, runner: Runner, sampler: Sampler) -> None:
        self._runner = runner
        self._sampler = sampler
        # As in an `Acceptance`.
        self._token_ids, self._sources = outputs = tuple(
            torch.zeros(MAX_EPILOGUE_TOKENS, dtype=torch.int32, device=runner.staging.device)
            for _ in range(2)
        )
        self._accepts = {
            truncation: Epilogue("sampling", partial(self._accept, truncation), outputs)
            for truncation in sampler.truncations
        }
        self._moves = Epilogue("a tree's moves", self._move_paths)

    @property
    def epilogues(self) -> list[Epilogue]:
        if self._runner.settings.rejection:
            return []
        return [*self._accepts.values(), *([] if self._runner.is_recurrent else [self._moves])]

    def accept(
        self, inputs: Inputs, logits: Tensor, rows: LogitRows, has_trees: bool
    ) -> Tensor | None:
        """`Acceptance.token_ids`, until the next call. None if no graph serves these requests."""
        runner = self._runner
        replay = runner.find_graph(self._accepts[self._sampler.choose_truncation(rows)], inputs)
        if not replay or rows.where(lambda each: each.grammar or each.logprobs is not None):
            return None
        self._sampler.adjust(logits, rows)
        replay()
        if has_trees:
            runner.run_epilogue(self._moves, inputs, logits)
        return self._token_ids[: len(rows)]

    def _accept(self, truncation: Truncation, inputs: Inputs, logits: Tensor) -> None:
        runner, size = self._runner, len(logits)
        sampled = self._sampler.sample_batch(logits, inputs.batch, truncation)
        acceptance = runner.model.ops.accept(runner.table.tensors, inputs.batch, sampled)
        self._token_ids[:size] = acceptance.token_ids
        self._sources[:size] = acceptance.sources
        if runner.is_recurrent:
            runner.commit_states(inputs, acceptance.num_kept)

    def _move_paths(self, inputs: Inputs, logits: Tensor) -> None:
        """Every token is moved, most of them onto themselves."""
        slots = inputs.batch.slots
        sources = slots.index_select(1, self._sources[: inputs.shape.num_tokens])
        self._runner.caches.move_slots(sources, slots)
