"""What a worker needs on its GPU beside its weights and caches."""

from typing import TYPE_CHECKING

import torch

from specray.worker.batch import Segments
from specray.worker.settings import GRAPH_BUCKETS

if TYPE_CHECKING:
    from specray.worker.runner import Runner

_LOGIT_COPIES = 3  # in float32, which sampling holds at once


def profile_peak(runner: "Runner") -> int:
    """Run the largest step on caches of one block, which all its tokens overwrite."""
    num_tokens, vocab_size = runner.settings.max_num_batched_tokens, runner.model.spec.vocab_size
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    runner.caches.allocate(dict.fromkeys(runner.caches.groups, 1))
    # This does not grow with the blocks. It is mostly what recurrent mixers keep of a pass.
    fixed = torch.cuda.memory_allocated() - before
    runner.table.tensors.num_tokens[0] = 1
    size = num_tokens
    while size:  # smaller steps take other tiles, which must not be compiled while serving
        runner.forward(Segments.of(*[(0, 0, 1, 1)] * size))
        size = size * 2 // 3
    runner.synchronize()
    forward = torch.cuda.max_memory_allocated() - before - fixed
    drafting = _profile_head_peak(runner) if runner.head else 0
    runner.caches.buffers = []
    sampling = _LOGIT_COPIES * num_tokens * vocab_size * 4
    # Graphs keep memory of their own: their activations, and their logits once more.
    graphs = 2 * forward * min(GRAPH_BUCKETS[-1], num_tokens) // num_tokens
    return fixed + max(forward, sampling) + graphs + drafting


def _profile_head_peak(runner: "Runner") -> int:
    """Each stage's graphs keep their logits, and the activations of a pass for all requests."""
    assert runner.head
    num_seqs, total = runner.settings.max_num_seqs, 0
    for depth in range(runner.head.num_stages):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        runner.draft(depth, Segments.of(*[(0, 0, 1, 1)] * num_seqs))
        total += torch.cuda.max_memory_allocated() - before
        total += num_seqs * runner.model.spec.vocab_size * 4
    return total
