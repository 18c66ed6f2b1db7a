"""The target's answers to a sample of prompts, as the hidden states that led to each token."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from specray.api.options import Options
from specray.api.params import SamplingParams
from specray.engine.block_table import RequestBlocks
from specray.errors import InvalidRequestError
from specray.llm import LLM
from specray.models import hub
from specray.models.checkpoint import Checkpoint
from specray.prompts import Sample
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Admission
from specray.worker.batch import Segments
from specray_kernels.quantized import widen

_ROUND_LEN = 4  # batches; the last answers of a round run in a batch that is nearly empty


class Teacher(LLM):
    def __init__(self, model: str, **settings: str) -> None:
        super().__init__(model, proposers="none", **settings)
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
        """[tokens, hidden size] for each answer."""
        return [self._read([*prompt, *answer[:-1]], len(prompt)) for answer in answers]

    def lm_head(self) -> Tensor:
        """With its padding rows, which a saved head has too."""
        spec, model = self.spec, self._runner.model
        if not spec.is_native:  # only transformers knows its name, so it is read off the kernels
            ops, matrix = model.ops, model.lm_head
            identity = torch.eye(spec.hidden_size, dtype=ops.activation_dtype, device=ops.device)
            rows = ops.logits(identity, matrix).T.to(matrix.data.dtype)
            return F.pad(rows, (0, 0, 0, spec.num_embeddings - spec.vocab_size)).contiguous()
        weights = Checkpoint(hub.fetch_weights(spec, quiet=True), scheme=spec.scheme)
        name = weights.find_lm_head(spec.tied_embeddings)
        shape = spec.num_embeddings, spec.hidden_size
        weight = weights.matrix(name, shape, range(shape[0]), range(shape[1]))
        return widen(weight).to(model.ops.device, weights.dtype)

    @torch.inference_mode()
    def _read(self, token_ids: list[int], num_prompt_tokens: int) -> Tensor:
        """The states from the prompt's last token on. The engine is idle, and lends its blocks."""
        runner, table, cache = self._runner, self._runner.table, self._engine.scheduler.cache
        blocks, parts = RequestBlocks(seq_id=0), []
        start = cache.admit(blocks, token_ids[:num_prompt_tokens])
        assert start is not None
        admission = Admission(0, token_ids, len(token_ids), Sampling(), len(token_ids), start)
        sequence = table.add(admission)
        while count := min(sequence.num_uncomputed, runner.settings.max_num_batched_tokens):
            runner.staging.reset()
            cache.grow(blocks, sequence.num_computed + count)
            runner.apply_blocks(cache.take_updates(), cache.take_copies())
            table.write_lengths([sequence])
            inputs, states = runner.hidden_states(Segments.of((sequence.row, 0, count, 0)))
            if runner.is_recurrent:
                runner.commit_states(inputs, inputs.batch.query_starts[1:])
            parts.append(states.to("cpu", torch.bfloat16))
            sequence.num_computed += count
            cache.commit(blocks, token_ids, sequence.num_computed)
        cache.release(blocks)
        table.remove(0)
        return torch.cat(parts)[num_prompt_tokens - 1 - start :]
