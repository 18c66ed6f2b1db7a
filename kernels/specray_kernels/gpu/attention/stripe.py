"""The loops over the keys and values of one stripe. Each *step* reads one tile of them.

Tiles start at multiples of their size, wherever a window starts. A step changes no bit of a row
that sees none of its entries, so a row's result does not depend on the other rows of its tile.
"""

import triton
import triton.language as tl

from specray_kernels.gpu.attention.softmax import LOG2_E, empty_part
from specray_kernels.gpu.fp8_cache import widen
from specray_kernels.gpu.rowwise import tanh
from specray_kernels.gpu.visibility import find_entries


@triton.jit
def read_stripe(
    stripe,  # its index, and how many there are
    queries,  # [rows, padded DIM], and [rows, padded REST]
    visible,  # from `visible_entries`
    nodes,  # the rows' positions and ancestors
    end,  # no row sees an entry from here on
    table,
    keys,  # of this KV head
    values,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ENTRY_LEN: tl.constexpr,
    DIM: tl.constexpr,
    REST: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    SPAN: tl.constexpr,
    HAS_FIRSTS: tl.constexpr,
    HAS_BRANCHES: tl.constexpr,
    INVARIANT: tl.constexpr,
):
    """The stripe's part of the softmax."""
    firsts, forks, branches = visible
    start = tl.min(firsts) if HAS_FIRSTS else 0  # earlier blocks may have been freed
    # Branches are slow to follow, so they have a loop of their own, from the first fork's tile on.
    first_fork = tl.maximum(tl.min(tl.where(branches != 0, forks, end + TILE_KEYS - 1)), start)
    first_step = _count_steps(start, stripe, TILE_KEYS, SPAN)
    fork_step = _count_steps(first_fork, stripe, TILE_KEYS, SPAN)
    end_step = _count_steps(end + TILE_KEYS - 1, stripe, TILE_KEYS, SPAN)

    part = empty_part(queries[0].shape[0], queries[0].shape[1])
    for step in range(first_step, fork_step):
        at = _find_tile(step, stripe, TILE_KEYS, SPAN)
        seen = at[None, :] < forks[:, None]
        if HAS_FIRSTS:
            seen &= at[None, :] >= firsts[:, None]
        cells = _find_cells(table, at, start, end, NUM_KV_HEADS, BLOCK_SIZE, ENTRY_LEN)
        part = _add_tile(part, queries, keys, values, cells, seen, SCALE, SOFT_CAP, DIM, REST)

    if HAS_BRANCHES and INVARIANT:
        # A sum depends on where its terms lie in the tile. So each path through the tree is laid
        # out by position, as plain decoding would have cached it, for the rows that are on it.
        positions, ancestors = nodes
        waiting = tl.where(fork_step < end_step, ancestors, -1)
        while tl.max(waiting) >= 0:
            path = tl.max(waiting)
            on_path = (waiting & ~path) == 0
            last = tl.max(tl.where(on_path, positions, 0))
            for step in tl.range(fork_step, end_step, num_stages=1):
                at = _find_tile(step, stripe, TILE_KEYS, SPAN)
                seen = (at[None, :] >= firsts[:, None]) & (at[None, :] <= positions[:, None])
                seen &= on_path[:, None]
                at = tl.where(at <= last, find_entries(at, last, path), end)
                cells = _find_cells(table, at, start, end, NUM_KV_HEADS, BLOCK_SIZE, ENTRY_LEN)
                part = _add_tile(
                    part, queries, keys, values, cells, seen, SCALE, SOFT_CAP, DIM, REST
                )
            waiting = tl.where(on_path, -1, waiting)
    elif HAS_BRANCHES:
        for step in tl.range(fork_step, end_step, num_stages=1):
            at = _find_tile(step, stripe, TILE_KEYS, SPAN)
            bits = at[None, :] - forks[:, None]
            seen = (bits < 0) & (at[None, :] >= firsts[:, None])
            bits = tl.where((bits >= 0) & (bits < 63), bits, 63)  # bit 63 is never set
            seen |= (branches[:, None] >> bits.to(tl.int64) & 1) != 0
            cells = _find_cells(table, at, start, end, NUM_KV_HEADS, BLOCK_SIZE, ENTRY_LEN)
            part = _add_tile(part, queries, keys, values, cells, seen, SCALE, SOFT_CAP, DIM, REST)
    return part


@triton.jit
def _count_steps(entry, stripe, TILE_KEYS: tl.constexpr, SPAN: tl.constexpr):
    """How many of the stripe's tiles come before the tile of `entry`."""
    index, num_stripes = stripe
    in_round = tl.minimum(tl.maximum(entry % (num_stripes * SPAN) - index * SPAN, 0), SPAN)
    return (entry // (num_stripes * SPAN) * SPAN + in_round) // TILE_KEYS


@triton.jit
def _find_tile(step, stripe, TILE_KEYS: tl.constexpr, SPAN: tl.constexpr):
    index, num_stripes = stripe
    span = step // (SPAN // TILE_KEYS) * num_stripes + index
    return span * SPAN + step % (SPAN // TILE_KEYS) * TILE_KEYS + tl.arange(0, TILE_KEYS)


@triton.jit
def _find_cells(
    table,
    entries,
    start,
    end,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ENTRY_LEN: tl.constexpr,
):
    """Where the entries start in the cache, and which of them may be read. Both are [keys, 1]."""
    stored = (entries >= start) & (entries < end)
    entries = entries.to(tl.uint32)  # without a sign, a division by a power of two is one shift
    blocks = tl.load(table + entries // BLOCK_SIZE, stored, 0).to(tl.int64)
    starts = blocks * (NUM_KV_HEADS * BLOCK_SIZE * ENTRY_LEN) + entries % BLOCK_SIZE * ENTRY_LEN
    return starts[:, None], stored[:, None]


@triton.jit
def _add_tile(
    part,
    all_queries,
    keys,
    values,
    cells,
    seen,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    DIM: tl.constexpr,
    REST: tl.constexpr,
):
    top, total, sums = part
    queries, query_rests = all_queries
    key_tile = _load_tile(keys, cells, queries, DIM)
    scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee")
    if REST:
        key_rests = _load_tile(keys + DIM, cells, query_rests, REST)
        scores = tl.dot(query_rests, tl.trans(key_rests), scores, input_precision="ieee")
    if SOFT_CAP != 0:
        scores = tanh(scores * (SCALE / SOFT_CAP)) * (SOFT_CAP * LOG2_E)
    else:
        scores *= SCALE * LOG2_E
    scores = tl.where(seen, scores, -float("inf"))

    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    value_tile = key_tile
    if values is not None:
        value_tile = _load_tile(values, cells, queries, DIM)
    sums *= decay[:, None]
    sums = tl.dot(weights.to(queries.dtype), value_tile, sums, input_precision="ieee")
    return new_top, total * decay + tl.sum(weights, 1), sums


@triton.jit
def _load_tile(cache, cells, queries, WIDTH: tl.constexpr):
    """In the type of `queries`, and padded with zeros to their width."""
    starts, stored = cells
    dims = tl.arange(0, queries.shape[1])[None, :]
    return widen(tl.load(cache + starts + dims, stored & (dims < WIDTH), 0.0), queries.dtype)
