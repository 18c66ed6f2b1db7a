"""Made-up work that calls every op that serving will, in steps of each size."""

import random
from collections.abc import Callable

import torch

from specray.protocol.jobs import Sampling
from specray.worker.checks.requests import Requests
from specray.worker.runner import Runner

_SAMPLINGS = (
    Sampling(),
    Sampling(0.8, top_p=0.9, frequency_penalty=0.5, repetition_penalty=1.2, seed=1),
    Sampling(1.0, top_k=5, min_p=0.1, seed=2),
)
LEAST_SEQS, LEAST_TOKENS = len(_SAMPLINGS), 16  # that a step must have room for
_SHORT_PROMPT = 5
_ANSWER_LEN = 16  # more than the steps below can commit
_TREE = [-1, -1, 1, 1]


def run_steps(runner: Runner, before_step: Callable[[], None]) -> None:
    """A long prompt in ever smaller chunks, two short prompts, and then decoding with drafts."""
    settings, vocab_size = runner.settings, runner.model.spec.vocab_size
    size = min(settings.max_num_batched_tokens, (settings.max_model_len - _ANSWER_LEN) // 2)
    if size < _SHORT_PROMPT:
        return
    requests = Requests(runner, LEAST_SEQS, 2 * size + _ANSWER_LEN, warm_up=False)
    for cache in runner.caches.buffers:  # whole caches are compared
        for buffer in (cache,) if isinstance(cache, torch.Tensor) else cache:
            buffer.zero_()
    chance = random.Random(0)

    def tokens(count: int) -> list[int]:
        return chance.choices(range(vocab_size), k=count)

    sizes = [size >> shift for shift in range(size.bit_length())]
    for seq_id, length in enumerate([sum(sizes), _SHORT_PROMPT, _SHORT_PROMPT - 2]):
        requests.admit(seq_id, tokens(length), _SAMPLINGS[seq_id])
    for num_tokens in sizes:
        before_step()
        requests.step([requests.prefill(0, num_tokens)], depth=2)
    before_step()
    requests.step([requests.decode(0), *(requests.prefill(i, _SHORT_PROMPT) for i in (1, 2))], 2)
    for parents in ([], [] if runner.is_recurrent or settings.rejection else _TREE):
        before_step()
        drafted = [requests.decode(i, tokens(len(_TREE)), parents) for i in (0, 1)]
        requests.step([*drafted, requests.decode(2)], depth=2)


def run_samplers(runner: Runner, before_step: Callable[[], None]) -> None:
    """On whole rows of logits, as a drafter and the `rejection` rule have them."""
    ops, vocab_size = runner.model.ops, runner.model.spec.vocab_size
    generator = torch.Generator(ops.device).manual_seed(0)
    samplings = _SAMPLINGS * 3

    def column(name: str, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        values = [getattr(sampling, name) for sampling in samplings]
        return torch.tensor(values, dtype=dtype, device=ops.device)

    def logits() -> torch.Tensor:
        return 3 * torch.randn(len(samplings), vocab_size, generator=generator, device=ops.device)

    temperature, keys = column("temperature"), torch.arange(len(samplings), device=ops.device)
    before_step()
    with runner.step():
        top_k = column("top_k", torch.int32)
        ops.truncate(logits(), temperature, top_k, column("top_p"), column("min_p"))
        ops.sample(logits(), temperature, keys, 0)
        ops.rank(logits(), temperature, keys, min(4, vocab_size))
        if runner.settings.rejection:
            target = logits()
            top, ids = (target + logits() / 3).topk(min(16, vocab_size))
            drafted = ids[:, 0].where(temperature > 0, -1).int()
            ops.reject(target, temperature, keys, drafted, ids.int(), top.softmax(dim=1))
