"""Selects each token's best entries from its row of scores, exactly and without a sort.

A bisection finds the score that the best entries reach, and a compaction then lists them in their
order. A bisection reads its scores up to 32 times, so a long row is first cut down to a shortlist.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.indexer.scores import HIDDEN
from specray_kernels.gpu.ragged import find_request
from specray_kernels.gpu.visibility import visible_entries
from specray_kernels.operands import IndexerParams, Ragged

_NUM_WARPS = 16


def row_len(indexer: IndexerParams) -> int:
    """A row has whole tiles of scores, then a tile each for the shortlist's scores and entries."""
    tile = _tile_len(indexer)
    return (math.ceil(indexer.max_context / tile) + 2) * tile


def _tile_len(indexer: IndexerParams) -> int:
    """With twice `top_k`, the shortlist of random scores fills about 0.7 of a tile."""
    return max(2 << (indexer.top_k - 1).bit_length(), 64)


def select(
    out: Tensor,
    scores: Tensor,  # a row for each token from `first_token` on; it is overwritten
    first_token: int,
    indexer: IndexerParams,
    block_size: int,
    ragged: Ragged,
) -> None:
    _select_keys[len(scores),](
        out,
        scores,
        ragged.positions,
        ragged.ancestors,
        ragged.query_starts,
        ragged.context_lens,
        ragged.block_starts,
        ragged.block_ids,
        len(ragged.context_lens),
        first_token,
        TOP_K=indexer.top_k,
        FIRST_POSITION=indexer.first_position,
        ROW_LEN=scores.shape[1],
        BLOCK_SIZE=block_size,
        TILE=_tile_len(indexer),
        num_warps=_NUM_WARPS,
    )


@triton.jit(
    do_not_specialize=["num_requests", "first_token"],
    do_not_specialize_on_alignment=[
        "positions",
        "ancestors",
        "query_starts",
        "context_lens",
        "block_starts",
        "block_ids",
    ],
)
def _select_keys(
    out,
    scores,
    positions,
    ancestors,
    query_starts,
    context_lens,
    block_starts,
    block_ids,
    num_requests,
    first_token,
    TOP_K: tl.constexpr,
    FIRST_POSITION: tl.constexpr,
    ROW_LEN: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
):
    """The threads of a program pass data through its row, with a barrier after each write."""
    token, lanes = first_token + tl.program_id(0), tl.arange(0, TILE)
    out += token.to(tl.int64) * TOP_K
    if token >= tl.load(query_starts + num_requests):
        tl.store(out + lanes, -1, lanes < TOP_K)
        return
    request = find_request(query_starts, num_requests, token)
    end = tl.load(context_lens + request) - (tl.load(query_starts + request + 1) - token - 1)
    table = block_ids + tl.load(block_starts + request)
    row = scores + tl.program_id(0).to(tl.int64) * ROW_LEN
    scored = tl.load(positions + token) + 1 - FIRST_POSITION > TOP_K
    _hide_unseen(row, end, scored, positions + token, ancestors + token, FIRST_POSITION, TILE)

    # The candidates are the shortlist if it fits its tile, which many ties can prevent.
    SHORTLIST: tl.constexpr = ROW_LEN - 2 * TILE
    listed = False
    if scored & (end > TILE):
        listed = _make_shortlist(row + SHORTLIST, row, end, TOP_K, TILE) <= TILE
    candidates, num_candidates = row + tl.where(listed, SHORTLIST, 0), tl.where(listed, TILE, end)
    cutoff, num_ties = tl.full([], HIDDEN, tl.int32), 0  # how many may equal the cutoff
    if scored:
        cutoff, num_above = _find_cutoff(candidates, num_candidates, TOP_K, TILE)
        num_ties = TOP_K - num_above

    count = 0
    for start in range(0, num_candidates, TILE):
        tile = tl.load(candidates + start + lanes)
        entries = start + lanes
        if listed:
            entries = tl.load(row + SHORTLIST + TILE + lanes)
        tied = (tile == cutoff).to(tl.int32)
        taken = (tile > cutoff) | ((tied == 1) & (tl.cumsum(tied, 0) <= num_ties))
        slots = tl.load(table + entries // BLOCK_SIZE, taken, 0) * BLOCK_SIZE + entries % BLOCK_SIZE
        tl.store(out + count + tl.cumsum(taken.to(tl.int32), 0) - 1, slots, taken)
        count += tl.sum(taken.to(tl.int32))
        num_ties -= tl.sum(tied)
    tl.store(out + lanes, -1, (lanes >= count) & (lanes < TOP_K))


@triton.jit
def _hide_unseen(
    row, end, scored, position, ancestors, FIRST_POSITION: tl.constexpr, TILE: tl.constexpr
):
    """Sets what the token does not see to HIDDEN, up to a tile's end, and missing scores to 0."""
    one = tl.arange(0, 1)
    first, fork, branch = visible_entries(
        tl.load(position + one), tl.load(ancestors + one), 0, FIRST_POSITION
    )
    num_scored = tl.where(scored, end, 0)
    for start in range(tl.minimum(tl.min(fork), num_scored) // TILE * TILE, end, TILE):
        at = start + tl.arange(0, TILE)
        nodes = tl.where((at >= fork) & (at < fork + 63), at - fork, 63)  # bit 63 is never set
        seen = ((at >= first) & (at < fork)) | ((branch >> nodes.to(tl.int64) & 1) != 0)
        tl.store(row + at, tl.where(seen, 0, HIDDEN), ~seen | (at >= num_scored))
    tl.debug_barrier()


@triton.jit
def _make_shortlist(shortlist, row, end, TOP_K: tl.constexpr, TILE: tl.constexpr):
    """Lists entries that include the TOP_K best, and returns their number, which may not fit.

    Each lane has a best score over all tiles. What TOP_K of those reach, the row's best reach too.
    """
    lanes = tl.arange(0, TILE)
    tops = tl.full([TILE], HIDDEN, tl.int32)
    for start in tl.range(0, end, TILE, num_stages=3):
        tops = tl.maximum(tops, tl.load(row + start + lanes))
    tl.store(shortlist + lanes, tops)
    tl.debug_barrier()
    bound, _ = _find_cutoff(shortlist, TILE, TOP_K, TILE)
    tl.debug_barrier()

    count = 0
    for start in tl.range(0, end, TILE, num_stages=3):
        tile = tl.load(row + start + lanes)
        kept = (tile >= bound).to(tl.int32)
        places = count + tl.cumsum(kept, 0) - 1
        tl.store(shortlist + places, tile, (kept == 1) & (places < TILE))
        tl.store(shortlist + TILE + places, start + lanes, (kept == 1) & (places < TILE))
        count += tl.sum(kept)
    tl.store(shortlist + lanes, HIDDEN, lanes >= count)
    tl.debug_barrier()
    return count


@triton.jit
def _find_cutoff(scores, count, TOP_K: tl.constexpr, TILE: tl.constexpr):
    """A cutoff that at most TOP_K scores exceed and at least TOP_K reach, and how many exceed it.

    It is never HIDDEN. If fewer than TOP_K scores are above that, they all reach it.
    """
    low, high = tl.full([], HIDDEN, tl.int64), tl.full([], 2**31 - 1, tl.int64)
    num_above = 0
    while (high - low > 1) & (num_above < TOP_K):
        middle = (low + high) >> 1
        above = tl.zeros([TILE], tl.int32)
        for start in range(0, count, TILE):
            tile = tl.load(scores + start + tl.arange(0, TILE))
            above += (tile > middle.to(tl.int32)).to(tl.int32)
        total = tl.sum(above)
        if total <= TOP_K:
            high, num_above = middle, total
        else:
            low = middle
    return high.to(tl.int32), num_above
