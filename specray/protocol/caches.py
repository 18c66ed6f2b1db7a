"""The caches that a model declares. The runner allocates them, and the scheduler counts them.

Caches of one *group* share their block ids, so a request has one block table for each group.
"""

from typing import NamedTuple

FULL_CONTEXT = 0  # the group of paged caches without a window; the others go by their window
RECURRENT = -1  # the group of recurrent caches


class PagedCache(NamedTuple):
    """So many values for each token, on one rank.

    It is allocated as [num_parts, blocks + 1, num_heads, block_size, head_dim], in the activations'
    type. The last block belongs to no request: it holds slot -1, where padding may write.
    """

    num_parts: int  # 2 for keys and values
    num_heads: int
    head_dim: int
    window: int = 0  # a token reads this many positions, its own included; 0 for all

    @property
    def group(self) -> int:
        return self.window


class RecurrentCache(NamedTuple):
    """A state of a fixed size for each request, on one rank. It starts as zeros."""

    state_size: int  # float32 values
    input_size: int  # activations that a pass keeps for each token, until they are committed

    @property
    def group(self) -> int:
        return RECURRENT


CacheSpec = PagedCache | RecurrentCache


class Limits(NamedTuple):
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int


class MemoryReport(NamedTuple):
    """What a worker says once its weights are loaded."""

    device: str  # equal for workers that draw on the same memory
    free_bytes: int  # for all caches on that device
    peak_bytes: int  # what this worker's largest step needs beside its caches
    block_bytes: dict[int, int]  # by group; a recurrent block is one request's state
