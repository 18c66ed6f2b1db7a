"""The target's answers to a sample of prompts, and its matrices that a head borrows."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from specray.api.options import Options
from specray.api.params import SamplingParams
from specray.config import EngineConfig
from specray.errors import ConfigError, InvalidRequestError
from specray.llm import LLM
from specray.models import hub
from specray.models.checkpoint import Checkpoint
from specray.prompts import Sample
from specray.resolve import resolve
from specray.train.record import Answer, Record
from specray.validation import parse
from specray.worker.batch import Inputs, Segments
from specray_kernels.quantized import widen

_ROUND_LEN = 8  # batches; the last answers of a round run in a batch that is nearly empty
_LEAST_QUANTIZED = 10**8  # parameters; a smaller model answers quickly as it is


class Teacher(LLM):
    def __init__(self, model: str, **settings: str) -> None:
        settings = {"model": model, "proposers": "none", **settings}
        super().__init__(quantization=_choose_quantization(settings), **settings)
        self._runner = self._target.runner
        self.spec = self._runner.model.spec

    def encode(self, sample: Sample, max_tokens: int) -> list[int]:
        text = "\n".join(message["content"] for message in sample.messages)  # for a base model
        has_template = self._config.chat_template or self._tokenizer.hf.chat_template
        prompt = sample.messages if has_template else text
        token_ids = self._frontend.tokenize(prompt, Options())
        if len(token_ids) + max_tokens > (most := self._engine.max_model_len):
            raise InvalidRequestError(f"{len(token_ids)} tokens and an answer exceed {most}")
        return token_ids

    def answer(
        self, prompts: Sequence[list[int]], sampling: SamplingParams, record: Record
    ) -> Iterator[list[Answer]]:
        """Each prompt's answers. `record` gets every pass, so it must see those that filled the
        prefix cache too: a teacher has one record."""
        runner = self._runner

        def forward(segments: Segments) -> tuple[Inputs, Tensor]:
            inputs, states = runner.hidden_states(segments, record.taps)
            logits = runner.model.logits(states.normed)
            record.add(runner.table.tensors, inputs.batch, states, logits)
            return inputs, logits

        runner.forward = forward  # type: ignore[method-assign]
        size = max(1, _ROUND_LEN * runner.settings.max_num_seqs // sampling.n)
        for start in range(0, len(prompts), size):
            some = prompts[start : start + size]
            seeded = [sampling.model_copy(update={"seed": start + i}) for i in range(len(some))]
            answers = iter(self.generate(some, seeded))
            for prompt in some:
                yield [record.find(prompt, each.token_ids) for each in islice(answers, sampling.n)]

    def free_caches(self) -> None:
        """They fill most of a GPU, which fitting needs."""
        self._runner.caches.buffers = []

    def embedding(self) -> Tensor:
        """Without padding rows, and without any scale that the model goes on to apply."""
        model = self._runner.model
        ids = torch.arange(self.spec.vocab_size, dtype=torch.int32, device=model.ops.device)
        return model.embed(ids)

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


def _choose_quantization(settings: dict[str, str]) -> str:
    """On a CPU, int8 answers in about half the time, and its states differ little."""
    config = parse(EngineConfig, settings, ConfigError)
    target = resolve(config, torch.cuda.is_available())[0].target
    spec = target.model
    is_floats = spec.is_native and not (spec.scheme and spec.scheme.format)
    pays = target.device == "cpu" and spec.num_parameters >= _LEAST_QUANTIZED
    return "int8" if is_floats and pays else "none"
