"""The target's answers to a sample of prompts, as the hidden states that led to each token."""

from array import array
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from specray.api.options import Options
from specray.api.params import SamplingParams
from specray.errors import InvalidRequestError
from specray.llm import LLM
from specray.models import hub
from specray.models.checkpoint import Checkpoint
from specray.prompts import Sample
from specray.worker.batch import Segment
from specray_kernels.quantized import widen

_ROUND_LEN = 4  # batches; the last answers of a round run in a batch that is nearly empty


class Teacher(LLM):
    def __init__(self, model: str) -> None:
        super().__init__(model, proposers="none")
        self._runner = self._target.runner
        self.spec = self._runner.model.spec

    def encode(self, sample: Sample, max_tokens: int) -> list[int]:
        text = "\n".join(message["content"] for message in sample.messages)  # for a base model
        prompt = sample.messages if self._tokenizer.hf.chat_template else text
        token_ids = self._frontend.tokenize(prompt, Options())
        if len(token_ids) + max_tokens > (most := self._engine.max_model_len):
            raise InvalidRequestError(f"{len(token_ids)} tokens and an answer exceed {most}")
        return token_ids

    def answer(
        self, prompts: Sequence[list[int]], sampling: SamplingParams
    ) -> Iterator[list[list[int]]]:
        """Each prompt's answers."""
        size = max(1, _ROUND_LEN * self._runner.settings.max_num_seqs // sampling.n)
        for start in range(0, len(prompts), size):
            some = prompts[start : start + size]
            seeded = [sampling.model_copy(update={"seed": start + i}) for i in range(len(some))]
            answers = [each.token_ids for each in self.generate(some, seeded)]
            yield from (answers[i : i + sampling.n] for i in range(0, len(answers), sampling.n))

    def states(self, prompt: list[int], answers: list[list[int]]) -> list[Tensor]:
        """[tokens, hidden size] for each answer. It overwrites the cache, so ends all answering."""
        self._read(prompt[:-1], 0)
        return [self._read([prompt[-1], *answer[:-1]], len(prompt) - 1) for answer in answers]

    def lm_head(self) -> Tensor:
        """With its padding rows, which a saved head has too."""
        spec = self.spec
        weights = Checkpoint(hub.fetch_weights(spec, quiet=True), scheme=spec.scheme)
        shape = spec.num_embeddings, spec.hidden_size
        weight = weights.matrix(spec.lm_head_name, shape, range(shape[0]), range(shape[1]))
        return widen(weight).to(self._runner.model.ops.device, weights.dtype)

    @torch.no_grad()
    def _read(self, token_ids: list[int], start: int) -> Tensor:
        runner, size = self._runner, self._runner.settings.max_num_batched_tokens
        blocks = array("i", range(-(-(start + len(token_ids)) // runner.settings.block_size)))
        parts = [torch.empty(0, self.spec.hidden_size, dtype=torch.bfloat16)]
        for at in range(0, len(token_ids), size):
            runner.staging.reset()
            segment = Segment(token_ids[at : at + size], start + at, blocks, 0)
            parts.append(runner.hidden_states(segment).to("cpu", torch.bfloat16))
        return torch.cat(parts)
