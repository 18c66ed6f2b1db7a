"""The kernel: a program finds its tile of queries, reads its stripes, and writes the results."""

import triton
import triton.language as tl

from specray_kernels.gpu.attention.schedule import find_work
from specray_kernels.gpu.attention.softmax import empty_part, merge, normalize
from specray_kernels.gpu.attention.stripe import read_stripe
from specray_kernels.gpu.fp8_cache import match_cache
from specray_kernels.gpu.visibility import visible_entries


@triton.jit(
    do_not_specialize=["num_requests", "budget"],
    do_not_specialize_on_alignment=[
        "positions",
        "ancestors",
        "query_starts",
        "context_lens",
        "block_starts",
        "block_ids",
    ],
)
def _attend(
    out,
    part_sums,  # these three as in `merge_parts`
    part_scales,
    token_parts,
    all_queries,
    keys,
    values,  # or None, if a value is the start of its key
    sinks,
    selected,
    positions,
    ancestors,
    query_starts,
    context_lens,
    block_starts,
    block_ids,
    num_requests,
    budget,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    FIRST_POSITION: tl.constexpr,
    NUM_SELECTED: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    MEMBERS: tl.constexpr,  # a token's rows in the tiles: its group, and perhaps padding
    ROW_LEN: tl.constexpr,  # of the queries
    ENTRY_LEN: tl.constexpr,  # of the cache
    DIM: tl.constexpr,  # of a value
    PADDED_DIM: tl.constexpr,
    REST: tl.constexpr,  # what a key has beyond that
    PADDED_REST: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    SHORT_TILE: tl.constexpr,  # the size for a tile with so few rows, as in decoding; 0 for none
    TILE_KEYS: tl.constexpr,
    SPAN: tl.constexpr,
    MOST_STRIPES: tl.constexpr,
    INVARIANT: tl.constexpr,
):
    NUM_HEADS: tl.constexpr = NUM_KV_HEADS * GROUP
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    request, tile, split, num_splits, num_stripes, first_part = find_work(
        tl.program_id(0) // NUM_KV_HEADS,
        query_starts,
        context_lens,
        num_requests,
        budget,
        MEMBERS,
        TILE_QUERIES,
        NUM_SELECTED if NUM_SELECTED else WINDOW,
        SPAN,
        MOST_STRIPES,
        INVARIANT,
    )
    if request >= num_requests:
        return
    first_token, first_row = tl.load(query_starts + request), tile * TILE_QUERIES
    num_tokens = tl.load(query_starts + request + 1) - first_token
    num_cached = tl.load(context_lens + request) - num_tokens
    last_offset = tl.minimum((first_row + TILE_QUERIES - 1) // MEMBERS, num_tokens - 1)
    num_parts = tl.where(num_splits > 1, num_stripes, 0)  # of each token
    if selected is None:
        table = block_ids + tl.load(block_starts + request)
    else:
        table = selected + (first_token + last_offset).to(tl.int64) * NUM_SELECTED
    keys += kv_head * (BLOCK_SIZE * ENTRY_LEN)
    if values is not None:
        values += kv_head * (BLOCK_SIZE * ENTRY_LEN)
    dims, rest = tl.arange(0, PADDED_DIM)[None, :], tl.arange(0, PADDED_REST)[None, :]

    # The rest is compiled once for each size of tile. A graph cannot choose one on the host.
    is_short = (num_tokens * MEMBERS - first_row <= SHORT_TILE).to(tl.int32)
    for SHORT in tl.static_range(2 if SHORT_TILE else 1):
        if is_short == SHORT:
            rows = first_row + tl.arange(0, SHORT_TILE if SHORT else TILE_QUERIES)
            real = (rows < num_tokens * MEMBERS) & (rows % MEMBERS < GROUP)
            inside = real[:, None] & (dims < DIM)
            # Rows past the request's end repeat its last token, so they see nothing more.
            offsets = tl.minimum(rows // MEMBERS, last_offset)
            tokens, heads = (first_token + offsets).to(tl.int64), kv_head * GROUP + rows % MEMBERS
            query_rows = all_queries + (tokens * ROW_LEN + heads * (DIM + REST))[:, None]
            queries = match_cache(tl.load(query_rows + dims, inside, 0), keys)
            query_rests = queries  # unused
            if REST:
                query_rests = tl.load(query_rows + DIM + rest, real[:, None] & (rest < REST), 0)

            row_positions, paths = tl.load(positions + tokens), tl.load(ancestors + tokens)
            if selected is None:
                firsts, forks, branches = visible_entries(
                    row_positions, paths, WINDOW, FIRST_POSITION
                )
                # A position may lie beyond the token's own entry.
                end = tl.maximum(num_cached + last_offset + 1, tl.max(forks))
            else:  # entries are counted in the token's list
                forks = tl.minimum(row_positions + 1 - FIRST_POSITION, NUM_SELECTED)
                firsts, branches, end = forks * 0, paths * 0, tl.max(forks)

            parts = first_part + offsets * num_parts
            is_first = real & (heads + split == 0)
            tl.store(token_parts + 2 * tokens, parts, is_first)
            tl.store(token_parts + 2 * tokens + 1, num_parts, is_first)

            merged = empty_part(rows.shape[0], PADDED_DIM)
            # A constant count lets the compiler drop the loop, and the registers of `merged`.
            for turn in range(tl.cdiv(num_stripes - split, num_splits) if INVARIANT else 1):
                stripe = split + turn * num_splits
                top, total, sums = read_stripe(
                    (stripe, num_stripes),
                    (queries, query_rests),
                    (firsts, forks, branches),
                    (row_positions, paths),
                    end,
                    table,
                    keys,
                    values,
                    SCALE,
                    SOFT_CAP,
                    NUM_KV_HEADS,
                    BLOCK_SIZE,
                    ENTRY_LEN,
                    DIM,
                    REST,
                    TILE_KEYS,
                    SPAN,
                    HAS_FIRSTS=WINDOW + FIRST_POSITION > 0,
                    HAS_BRANCHES=NUM_SELECTED == 0,
                    INVARIANT=INVARIANT,
                )
                if num_splits > 1:
                    places = (parts + stripe) * NUM_HEADS + heads
                    tl.store(part_scales + 2 * places, top, real)
                    tl.store(part_scales + 2 * places + 1, total, real)
                    tl.store(part_sums + places[:, None] * DIM + dims, sums, inside)
                merged = merge(merged, (top, total, sums))
            if num_splits == 1:
                cells = (tokens * NUM_HEADS + heads)[:, None] * DIM + dims
                tl.store(out + cells, normalize(merged, sinks, heads, real), inside)
