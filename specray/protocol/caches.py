"""The caches that a model declares. The runner allocates them, and the scheduler counts them.

Caches of one *group* share their block ids, so a request has one block table for each group.
"""

from typing import NamedTuple

FULL_CONTEXT = 0  # the group of paged caches without a window; the others go by their window
RECURRENT = -1  # the group of recurrent caches


class PagedCache(NamedTuple):
    """So many values for each token, on one rank.

    It is allocated as [num_parts, blocks + 1, num_heads, block_size, head_dim], in the activations'
    type or in FP8. The last block belongs to no request: it holds slot -1, where padding may write.
    """

    num_parts: int  # 2 for keys and values
    num_heads: int
    head_dim: int
    window: int = 0  # a token reads this many positions, its own included; 0 for all

    @property
    def group(self) -> int:
        return self.window

    def is_fp8(self, kv_cache_dtype: str) -> bool:
        """Only keys and values can be: neither latents, nor the features that a head keeps."""
        return kv_cache_dtype == "fp8" and self.num_parts == 2

    def count_token_bytes(self, float_bytes: int, kv_cache_dtype: str) -> int:
        value_bytes = 1 if self.is_fp8(kv_cache_dtype) else float_bytes
        return self.num_parts * self.num_heads * self.head_dim * value_bytes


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
