"""Paged attention over a ragged batch: one kernel for prefill, decoding and verification.

A program takes one KV head and a tile of one request's queries: consecutive tokens, each with all
the heads of its group. So a draft's tokens share one read of the KV.

A context is cut into *spans* at fixed positions, which are dealt out in turn to *stripes*. Each
stripe gives a *part* of the softmax. A tile with much of the batch's work is split among several
programs by stripes, and a second kernel merges their parts.

With `batch_invariant`, the tile's size and the number of stripes are fixed, and parts are merged in
order, whether one program has them all or not. So the batch decides who adds, but not what.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from specray_kernels.gpu.attention.kernel import _attend
from specray_kernels.gpu.attention.softmax import merge_parts
from specray_kernels.gpu.chip import Chip
from specray_kernels.gpu.fp8_cache import view_for_loads
from specray_kernels.operands import AttentionParams, Ragged

_PROGRAMS_PER_MULTIPROCESSOR = 4  # two waves, so that uneven programs even out
_SHORT_TILE = 16  # the fewest rows that tensor cores take


class Tiling(NamedTuple):
    queries: int
    keys: int
    num_stages: int


class Striping(NamedTuple):
    span: int  # a whole number of tiles of keys
    most_stripes: int


_FREE_STRIPING = Striping(128, 64)
# Every tile of queries pays for these stripes, split or not, so they are fewer and longer.
_FIXED_STRIPING = Striping(256, 16)


def choose_tiling(value_bytes: int, is_fp8: bool, chip: Chip) -> Tiling:
    """Wider heads get smaller tiles, so that they fit in registers and in shared memory.

    FP8 is widened in registers. Only sm_90 and sm_100 multiply it from shared memory after that,
    and only in tiles of 64 queries. The block table's loads take half of the stages, so five keep
    two tiles of keys in flight.
    """
    if value_bytes <= 256:
        return Tiling(64, 32 if is_fp8 and not 90 <= chip.capability < 120 else 64, 5)
    if value_bytes <= 512:
        return Tiling(32, 32, 5)
    if value_bytes <= 1024:
        return Tiling(16, 16 if is_fp8 else 32, 5 if chip.shared_bytes >= 160 * 1024 else 3)
    return Tiling(16, 16, 3)


def attend(
    queries: Tensor,
    heads: AttentionParams,
    cache: Tensor,
    ragged: Ragged,
    selected: Tensor | None,
    chip: Chip,
    batch_invariant: bool,
) -> Tensor:
    num_tokens, num_requests, dim = len(queries), len(ragged.context_lens), heads.value_dim
    group, padded_dim = heads.num_heads // heads.num_kv_heads, _pad(dim)
    tiling = choose_tiling(padded_dim * queries.itemsize, cache.itemsize == 1, chip)
    striping = _FIXED_STRIPING if batch_invariant else _FREE_STRIPING
    # Tokens that have selected their own entries cannot share a tile.
    members = group if selected is None else group + -group % tiling.queries
    most_tiles = num_tokens * members // tiling.queries + num_requests

    # The tiles that are split have at most this many programs in all, and at least two each.
    budget = chip.num_multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR // heads.num_kv_heads
    most_stripes = budget // 2 * striping.most_stripes if batch_invariant else budget
    most_parts = min(most_stripes * tiling.queries // members, num_tokens * striping.most_stripes)
    most_parts = max(most_parts, 1)  # an empty tensor has no address
    part_sums = queries.new_empty(most_parts, heads.num_heads, dim, dtype=torch.float32)
    part_scales = part_sums.new_empty(most_parts, heads.num_heads, 2)
    token_parts = queries.new_empty(num_tokens, 2, dtype=torch.int32)
    out, cache = queries.new_empty(num_tokens, heads.num_heads * dim), view_for_loads(cache, chip)

    _attend[(most_tiles + budget) * heads.num_kv_heads,](
        out,
        part_sums,
        part_scales,
        token_parts,
        queries,
        cache[0],
        None if heads.latent_dim else cache[1],
        heads.sinks,
        selected,
        ragged.positions,
        ragged.ancestors,
        ragged.query_starts,
        ragged.context_lens,
        ragged.block_starts,
        ragged.block_ids,
        num_requests,
        budget,
        SCALE=heads.scale,
        SOFT_CAP=heads.soft_cap,
        WINDOW=heads.window,
        FIRST_POSITION=heads.first_position,
        NUM_SELECTED=0 if selected is None else selected.shape[1],
        NUM_KV_HEADS=heads.num_kv_heads,
        GROUP=group,
        MEMBERS=members,
        ROW_LEN=queries.shape[1],
        ENTRY_LEN=cache.shape[4],
        DIM=dim,
        PADDED_DIM=padded_dim,
        REST=heads.head_dim - dim,
        PADDED_REST=_pad(heads.head_dim - dim),
        # A list of selected slots is a table of blocks of one entry.
        BLOCK_SIZE=cache.shape[3] if selected is None else 1,
        TILE_QUERIES=tiling.queries,
        SHORT_TILE=0 if batch_invariant or tiling.queries == _SHORT_TILE else _SHORT_TILE,
        TILE_KEYS=tiling.keys,
        SPAN=striping.span,
        MOST_STRIPES=striping.most_stripes,
        INVARIANT=batch_invariant,
        num_stages=tiling.num_stages,
        # The compiler may fuse a product with a sum in one copy of an expression and not another.
        enable_fp_fusion=not batch_invariant,
    )
    merge_parts(out, part_sums, part_scales, token_parts, heads.sinks, ragged.query_starts)
    return out


def _pad(dim: int) -> int:
    return int(max(16, triton.next_power_of_2(dim)))
