"""The memory that a worker keeps free on its GPU, beside its weights and caches.

A worker measures the `Peaks`, and `specray inspect` estimates them. This file imports no torch.
"""

from typing import NamedTuple

from specray.engine.sizing import count_logit_rows
from specray.worker.settings import GRAPH_BUCKETS, MAX_EPILOGUE_TOKENS, WorkerSettings

LOGIT_BYTES = 4
_SMALL_BYTES = 64 << 20  # the inputs of passes, the uploads of a step, and its results


class Peaks(NamedTuple):
    """The most that each part of a step allocates, its result included."""

    largest: int  # of any pass
    graphed: int  # of a pass that a graph can replay
    drafting: int  # of a head's pass for all requests
    sampling: int  # what the sampling ops take for each row, beside its logits


def count_step_rows(settings: WorkerSettings) -> int:
    """The most rows of logits in a step."""
    return min(count_logit_rows(settings.max_num_seqs), settings.max_num_batched_tokens)


def count_graph_rows(most_tokens: int) -> int:
    """Of the largest graph for passes up to that size. Each token has a row of logits."""
    return next((size for size in GRAPH_BUCKETS if size >= most_tokens), GRAPH_BUCKETS[-1])


def count_reserve(settings: WorkerSettings, num_ranks: int, peaks: Peaks, has_graphs: bool) -> int:
    """Eager work reuses the memory of the work before it. Graphs keep theirs apart."""
    row_bytes = settings.model.vocab_size * LOGIT_BYTES
    # Log-probabilities take a copy of the logits and their softmax. Ranks also gather the columns.
    num_copies = 3 if num_ranks == 1 else 4
    sampling = count_step_rows(settings) * (num_copies * row_bytes + peaks.sampling)
    total = _SMALL_BYTES + max(peaks.largest, peaks.graphed, peaks.drafting, sampling)
    if not has_graphs:
        return total
    num_rows = count_graph_rows(settings.max_num_batched_tokens) // num_ranks
    num_rows += count_graph_rows(settings.max_num_seqs) if settings.head else 0
    gathered_bytes = 2 * row_bytes if num_ranks > 1 else 0
    epilogue = MAX_EPILOGUE_TOKENS * (gathered_bytes + peaks.sampling)
    # They share a pool, but one kind of graph may find no block in it that is large enough.
    return total + num_rows * row_bytes + peaks.graphed + peaks.drafting + epilogue
