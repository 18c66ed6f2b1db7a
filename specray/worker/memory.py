"""Measures what the parts of a step allocate on a GPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch

from specray.models.parallel import share
from specray.worker.batch import Segments
from specray.worker.drafters.choices import NUM_RANKED
from specray.worker.reserve import Peaks, count_graph_rows, count_reserve, count_step_rows
from specray.worker.sampler import DRAFT_TOP_K

if TYPE_CHECKING:
    from specray.worker.runner import Runner

_NUM_SAMPLED_ROWS = 16


def profile_peak(runner: "Runner") -> int:
    """What the worker needs beside its blocks. All ranks must call this together.

    The passes run on caches of one block, which all their tokens overwrite.
    """
    model, settings = runner.model, runner.settings
    # This does not grow with the blocks. It is mostly what recurrent mixers keep of a pass.
    fixed = _measure(partial(runner.caches.allocate, dict.fromkeys(runner.caches.groups, 1)))
    runner.table.tensors.num_tokens[0] = settings.max_model_len
    num_graphed = count_graph_rows(settings.max_num_batched_tokens) if runner.can_capture else 0
    peaks = Peaks(
        largest=_measure_passes(runner, settings.max_num_batched_tokens, count_step_rows(settings)),
        graphed=_measure_passes(runner, num_graphed, num_graphed),
        drafting=_measure_head(runner),
        sampling=_measure_sampling(runner),
    )
    runner.synchronize()
    runner.caches.buffers = []
    return fixed + count_reserve(settings, model.group.size, peaks, runner.can_capture)


def _measure(work: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def _measure_passes(runner: "Runner", most_tokens: int, most_rows: int) -> int:
    """A smaller pass may take more, since its kernels split their work and keep the parts.

    These passes also compile and tune the tiles of each size, which must not happen while serving.
    """
    passes = _list_passes(runner, most_tokens, most_rows)
    return max((_measure(partial(runner.forward, each)) for each in passes), default=0)


def _list_passes(runner: "Runner", num_tokens: int, most_rows: int) -> Iterator[Segments]:
    """Of each size, one with the fewest requests and one with the most. All read table row 0."""
    settings = runner.settings
    while num_tokens:
        fewest = -(-num_tokens // settings.max_model_len)
        for count in sorted({fewest, max(fewest, min(num_tokens, settings.max_num_seqs))}):
            lengths, rows = (
                [len(share(total, index, count)) for index in range(count)]
                for total in (num_tokens, min(num_tokens, most_rows))
            )
            yield Segments([0] * count, [0] * count, lengths, rows)
        num_tokens = num_tokens * 2 // 3


def _measure_head(runner: "Runner") -> int:
    num_seqs = runner.settings.max_num_seqs
    segments = Segments.of(*[(0, 0, 1, 1)] * num_seqs)
    peak = 0
    for stage in range(runner.head.num_stages if runner.head else 0):
        runner.draft(stage, segments)  # a first use tunes its products, which takes memory too
        peak = max(peak, _measure(partial(runner.draft, stage, segments)))
    return peak * max(num_seqs, count_graph_rows(num_seqs)) // num_seqs  # a graph has padding


def _measure_sampling(runner: "Runner") -> int:
    """For each row. It is next to nothing, unless the reference has replaced a kernel."""
    ops, count = runner.model.ops, _NUM_SAMPLED_ROWS
    logits = torch.randn(count, runner.model.spec.vocab_size, device=ops.device)
    probs, ids = logits.softmax(dim=1).topk(min(DRAFT_TOP_K, logits.shape[1]))
    ones, ids = logits.new_ones(count), ids.int()
    keys, halves = ones.long(), ones / 2

    def sample() -> None:
        ops.truncate(logits, ones, ones.int(), halves, halves)
        ops.sample(logits, ones, keys, 0)
        ops.rank(logits, ones, keys, min(NUM_RANKED, logits.shape[1]))
        if runner.settings.rejection:
            ops.reject(logits, ones, keys, ids[:, 0].contiguous(), ids, probs)

    return _measure(sample) // count
