"""The indexer of sparse attention: one kernel scores entries, and a second selects the best.

Each token needs a row of scores as long as any context may be, so a large batch is taken in
slabs of tokens that reuse one buffer. Only the part of a row that its context fills is touched.
"""

import torch
from torch import Tensor

from specray_kernels.gpu.indexer.scores import score
from specray_kernels.gpu.indexer.top_k import row_len, select
from specray_kernels.operands import IndexerParams, Ragged

_MAX_SCORES = 2**26  # 256 MiB


def select_keys(
    queries: Tensor, weights: Tensor, indexer: IndexerParams, cache: Tensor, ragged: Ragged
) -> Tensor:
    num_tokens, width = len(queries), row_len(indexer)
    out = queries.new_empty(num_tokens, indexer.top_k, dtype=torch.int32)
    scores = out.new_empty(min(num_tokens, _MAX_SCORES // width), width)
    for first_token in range(0, num_tokens, len(scores)):
        slab = scores[: num_tokens - first_token]
        score(slab, first_token, queries, weights, indexer, cache, ragged)
        select(out, slab, first_token, indexer, cache.shape[3], ragged)
    return out
