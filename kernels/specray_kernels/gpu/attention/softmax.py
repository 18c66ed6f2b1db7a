"""A softmax in parts, in base 2.

For each row, a part has `top`, the greatest score; `total`, the sum of the weights 2^(score - top);
and `sums`, the values summed by those weights. Merging an empty part changes no bit.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(math.log2(math.e))
_MERGED_VALUES = 512  # by one program: 16 bytes a thread


def merge_parts(
    out: Tensor,
    part_sums: Tensor,  # [parts, heads, dim]
    part_scales: Tensor,  # [parts, heads, 2]: top and total
    token_parts: Tensor,  # [T, 2]: a token's first part, and how many it has
    sinks: Tensor | None,
    query_starts: Tensor,
) -> None:
    """Writes the rows of the tokens that have parts."""
    _, num_heads, dim = part_sums.shape
    padded_dim = triton.next_power_of_2(dim)
    tile_heads = max(1, _MERGED_VALUES // padded_dim)
    _merge[len(out), triton.cdiv(num_heads, tile_heads)](
        out,
        part_sums,
        part_scales,
        token_parts,
        sinks,
        query_starts[-1:],
        NUM_HEADS=num_heads,
        DIM=dim,
        PADDED_DIM=padded_dim,
        TILE_HEADS=tile_heads,
        enable_fp_fusion=False,  # as in the kernel that merges a tile's own parts
    )


@triton.jit
def empty_part(ROWS: tl.constexpr, PADDED_DIM: tl.constexpr):
    top = tl.full([ROWS], -1e30, tl.float32)  # finite, so that two of them have a difference
    return top, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, PADDED_DIM], tl.float32)


@triton.jit
def merge(part, other):
    top, total, sums = part
    other_top, other_total, other_sums = other
    new_top = tl.maximum(top, other_top)
    scale, other_scale = tl.exp2(top - new_top), tl.exp2(other_top - new_top)
    sums = sums * scale[:, None] + other_sums * other_scale[:, None]
    return new_top, total * scale + other_total * other_scale, sums


@triton.jit
def normalize(part, sinks, heads, real):
    """The rows' outputs, once `part` has all their entries. A row that saw none gets zeros."""
    top, total, sums = part
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + heads, real, 0) * LOG2_E - top)
    return sums / tl.where(total > 0, total, 1.0)[:, None]


@triton.jit(do_not_specialize_on_alignment=["num_real_tokens"])
def _merge(
    out,
    part_sums,
    part_scales,
    token_parts,
    sinks,
    num_real_tokens,
    NUM_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    first_part, num_parts = tl.load(token_parts + 2 * token), tl.load(token_parts + 2 * token + 1)
    if (token >= tl.load(num_real_tokens)) | (num_parts == 0):
        return
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    real, dims = heads < NUM_HEADS, tl.arange(0, PADDED_DIM)[None, :]
    inside = real[:, None] & (dims < DIM)
    merged = empty_part(TILE_HEADS, PADDED_DIM)
    for part in tl.range(first_part, first_part + num_parts, num_stages=8):
        rows = part * NUM_HEADS + heads
        top = tl.load(part_scales + 2 * rows, real, 0)
        total = tl.load(part_scales + 2 * rows + 1, real, 0)
        sums = tl.load(part_sums + rows[:, None] * DIM + dims, inside, 0)
        merged = merge(merged, (top, total, sums))
    cells = (token * NUM_HEADS + heads)[:, None] * DIM + dims
    tl.store(out + cells, normalize(merged, sinks, heads, real), inside)
