"""The indexer's scores, as int32 that sort as the floats do.

A program takes all heads of a few tokens of one request, which share its read of the keys, and one
split of their context.
"""

import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.ragged import find_request
from specray_kernels.operands import IndexerParams, Ragged

HIDDEN = tl.constexpr(-(2**31))  # below every score: that of an entry that the token does not see

_TILE_QUERIES = 128
_TILE_KEYS = 64
_NUM_WARPS = 4
_NUM_STAGES = 5  # the block table's loads take half of the stages
_NUM_PROGRAMS = 4096  # set high, because many of them have no work and exit at once
_MAX_SPLITS = 256
_MIN_SPLIT_LEN = tl.constexpr(256)


def score(
    scores: Tensor,  # a row for each token from `first_token` on
    first_token: int,
    queries: Tensor,
    weights: Tensor,
    indexer: IndexerParams,
    cache: Tensor,
    ragged: Ragged,
) -> None:
    """For each token that sees more than `top_k` entries, scores all entries up to its own."""
    padded_heads = triton.next_power_of_2(indexer.num_heads)
    most_useful = triton.cdiv(indexer.max_context, _MIN_SPLIT_LEN.value)
    num_splits = min(triton.cdiv(_NUM_PROGRAMS, len(scores)), most_useful, _MAX_SPLITS)
    _score_keys[len(scores), num_splits](
        scores,
        queries,
        weights,
        cache,
        ragged.query_starts,
        ragged.context_lens,
        ragged.block_starts,
        ragged.block_ids,
        len(ragged.context_lens),
        first_token,
        TOP_K=indexer.top_k,
        FIRST_POSITION=indexer.first_position,
        ROW_LEN=scores.shape[1],
        NUM_HEADS=indexer.num_heads,
        PADDED_HEADS=padded_heads,
        DIM=indexer.head_dim,
        PADDED_DIM=max(16, triton.next_power_of_2(indexer.head_dim)),
        BLOCK_SIZE=cache.shape[3],
        ENTRY_LEN=cache.shape[4],
        TILE_TOKENS=max(1, _TILE_QUERIES // padded_heads),
        TILE_KEYS=_TILE_KEYS if cache.itemsize == 2 else 16,
        num_warps=_NUM_WARPS,
        num_stages=_NUM_STAGES,
        enable_fp_fusion=False,  # so that a score does not depend on its place in the tile
    )


@triton.jit(
    do_not_specialize=["num_requests", "first_token"],
    do_not_specialize_on_alignment=[
        "query_starts",
        "context_lens",
        "block_starts",
        "block_ids",
    ],
)
def _score_keys(
    scores,
    queries,
    weights,
    cache,
    query_starts,
    context_lens,
    block_starts,
    block_ids,
    num_requests,
    first_token,
    TOP_K: tl.constexpr,
    FIRST_POSITION: tl.constexpr,
    ROW_LEN: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ENTRY_LEN: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
):
    """Each token has programs, but only those of a tile's first token go to work."""
    token = first_token + tl.program_id(0)
    request = find_request(query_starts, num_requests, token)
    offset = token - tl.maximum(tl.load(query_starts + request), first_token)
    request_end = tl.load(query_starts + request + 1)
    tile_end = tl.minimum(request_end, first_token + tl.num_programs(0))
    tile_end = tl.minimum(tile_end, token + TILE_TOKENS)
    # The entries up to the tile's last token, and this split's part of them.
    end = tl.load(context_lens + request) - (request_end - tile_end)
    split_len = tl.cdiv(tl.cdiv(end, tl.num_programs(1)), _MIN_SPLIT_LEN) * _MIN_SPLIT_LEN
    start = tl.program_id(1) * split_len
    idle = (token >= tile_end) | (offset % TILE_TOKENS != 0) | (start >= end)
    if idle | (end - FIRST_POSITION <= TOP_K):
        return
    end = tl.minimum(end, start + split_len)

    members, dims = tl.arange(0, TILE_TOKENS * PADDED_HEADS), tl.arange(0, PADDED_DIM)[None, :]
    tokens, heads = token + members // PADDED_HEADS, members % PADDED_HEADS
    real, cells = (tokens < tile_end) & (heads < NUM_HEADS), tokens.to(tl.int64) * NUM_HEADS + heads
    query_tile = tl.load(queries + cells[:, None] * DIM + dims, real[:, None] & (dims < DIM), 0)
    head_weights = tl.load(weights + cells, real, 0)[None, :]
    in_tile = tl.arange(0, TILE_TOKENS)[None, :]
    rows = scores + (tl.program_id(0) + in_tile).to(tl.int64) * ROW_LEN

    table = block_ids + tl.load(block_starts + request)
    for first_key in range(start, end, TILE_KEYS):
        at = first_key + tl.arange(0, TILE_KEYS)
        blocks = tl.load(table + at // BLOCK_SIZE, at < end, 0).to(tl.int64)
        keys = cache + (blocks * BLOCK_SIZE + at % BLOCK_SIZE) * ENTRY_LEN + (ENTRY_LEN - DIM)
        key_tile = tl.load(keys[:, None] + dims, (at < end)[:, None] & (dims < DIM), 0)
        products = tl.dot(key_tile, tl.trans(query_tile), input_precision="ieee")
        terms = tl.maximum(products, 0.0) * head_weights
        sums = tl.sum(tl.reshape(terms, TILE_KEYS, TILE_TOKENS, PADDED_HEADS), 2)
        # From sign and magnitude to two's complement, in which -0.0 ties with 0.0.
        bits = sums.to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
        ordered = tl.where(at[:, None] >= FIRST_POSITION, ordered, HIDDEN)
        tl.store(rows + at[:, None], ordered, (at < end)[:, None] & (token + in_tile < tile_end))
