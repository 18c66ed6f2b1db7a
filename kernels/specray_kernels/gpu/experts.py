"""Around the experts' products: routing, grouping the choices by expert, and the weighted sum.

A *choice* is one of a token's experts. Choice c is that of token c // top_k.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.tiling import Tiles
from specray_kernels.operands import Routing


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    num_tokens, num_experts = logits.shape
    weights = logits.new_empty(num_tokens, routing.top_k)
    ids = torch.empty_like(weights, dtype=torch.int32)
    group_size = num_experts // routing.num_groups
    _route[num_tokens,](
        weights,
        ids,
        logits,
        routing.bias,
        TOP_K=routing.top_k,
        SOFTMAX=routing.scoring == "softmax",
        RENORMALIZE=routing.renormalize,
        SCALE=routing.scale,
        NUM_GROUPS=routing.num_groups,
        TOP_K_GROUPS=routing.top_k_groups,
        GROUP_SIZE=group_size,
        PADDED_GROUPS=triton.next_power_of_2(routing.num_groups),
        PADDED_SIZE=triton.next_power_of_2(group_size),
        PADDED_K=triton.next_power_of_2(routing.top_k),
        num_warps=1,
    )
    return weights, ids


def group_choices(ids: Tensor, num_experts: int, tile_rows: int) -> Tiles:
    """The tiles of the first product, whose rows are the choices."""
    num_choices, top_k = ids.numel(), ids.shape[1]
    num_tiles = min(num_choices, num_choices // tile_rows + num_experts)  # at most
    experts, rows = ids.new_empty(num_tiles), ids.new_empty(num_tiles, tile_rows)
    _group_choices[num_experts,](
        experts,
        rows,
        ids,
        num_choices,
        num_tiles,
        PADDED_EXPERTS=max(32, triton.next_power_of_2(num_experts)),
        TILE_ROWS=tile_rows,
        BLOCK=512,
    )
    return Tiles(tile_rows, num_tiles, top_k, experts=experts, rows=rows, repeats=top_k)


def sum_choices(outputs: Tensor, weights: Tensor) -> Tensor:
    (num_tokens, top_k), width, block = weights.shape, outputs.shape[1], 512
    out = outputs.new_empty(num_tokens, width)
    _sum_choices[num_tokens, triton.cdiv(width, block)](out, outputs, weights, top_k, width, block)
    return out


@triton.jit
def _route(
    weights,
    ids,
    logits,
    biases,
    TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TOP_K_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PADDED_K: tl.constexpr,
):
    token, groups, members = (
        tl.program_id(0),
        tl.arange(0, PADDED_GROUPS),
        tl.arange(0, PADDED_SIZE),
    )
    experts = groups[:, None] * GROUP_SIZE + members[None, :]
    real = (groups < NUM_GROUPS)[:, None] & (members < GROUP_SIZE)[None, :]
    scores = tl.load(logits + token * (NUM_GROUPS * GROUP_SIZE) + experts, real, -float("inf"))
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    biased = scores if biases is None else scores + tl.load(biases + experts, real, 0)
    biased = tl.where(real, tl.where(biased == biased, biased, 0), -float("inf"))  # no NaN
    if NUM_GROUPS > 1:
        best, at = tl.max(biased, 1, return_indices=True)
        totals = best + tl.max(tl.where(members[None, :] == at[:, None], -float("inf"), biased), 1)
        is_tie = (totals[None, :] == totals[:, None]) & (groups[None, :] < groups[:, None])
        num_better = tl.sum(((totals[None, :] > totals[:, None]) | is_tie).to(tl.int32), 1)
        biased = tl.where((num_better < TOP_K_GROUPS)[:, None], biased, -float("inf"))

    ranks = tl.arange(0, PADDED_K)
    chosen, chosen_scores = tl.zeros([PADDED_K], tl.int32), tl.zeros([PADDED_K], tl.float32)
    for rank in tl.static_range(TOP_K):
        expert = tl.min(tl.where(biased == tl.max(biased), experts, NUM_GROUPS * GROUP_SIZE - 1))
        is_chosen = real & (experts == expert)
        chosen = tl.where(ranks == rank, expert, chosen)
        chosen_scores += tl.where(ranks == rank, tl.sum(tl.where(is_chosen, scores, 0)), 0)
        biased = tl.where(is_chosen, -float("inf"), biased)
    if RENORMALIZE:
        chosen_scores /= tl.sum(chosen_scores) + 1e-20
    tl.store(weights + token * TOP_K + ranks, chosen_scores * SCALE, ranks < TOP_K)
    tl.store(ids + token * TOP_K + ranks, chosen, ranks < TOP_K)


@triton.jit(do_not_specialize=["num_choices", "num_tiles"])
def _group_choices(
    tile_experts,
    tile_rows,
    ids,
    num_choices,
    num_tiles,
    PADDED_EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program fills in one expert's tiles. Each counts all choices, to know where those start."""
    expert, experts, lanes = tl.program_id(0), tl.arange(0, PADDED_EXPERTS), tl.arange(0, BLOCK)
    counts = tl.zeros([PADDED_EXPERTS], tl.int32)
    for first in range(0, num_choices, BLOCK):
        inside = first + lanes < num_choices
        counts += tl.histogram(tl.load(ids + first + lanes, inside, 0), PADDED_EXPERTS, inside)
    tile_counts = tl.cdiv(counts, TILE_ROWS)
    first_tile = tl.sum(tl.where(experts < expert, tile_counts, 0))
    end_tile = tl.sum(tl.where(experts <= expert, tile_counts, 0))
    for tile in range(tl.sum(tile_counts) + expert, num_tiles, tl.num_programs(0)):
        tl.store(tile_experts + tile, -1)
    if first_tile == end_tile:
        return

    for tile in range(first_tile, end_tile):
        tl.store(tile_experts + tile, expert)
    end = first_tile * TILE_ROWS
    for first in range(0, num_choices, BLOCK):
        is_own = tl.load(ids + first + lanes, first + lanes < num_choices, -1) == expert
        tl.store(tile_rows + end - 1 + tl.cumsum(is_own.to(tl.int32)), first + lanes, is_own)
        end += tl.sum(is_own.to(tl.int32))
    spare = end + tl.arange(0, TILE_ROWS)
    tl.store(tile_rows + spare, -1, spare < end_tile * TILE_ROWS)


@triton.jit
def _sum_choices(
    out, outputs, weights, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = token * TOP_K + rank
        row = tl.load(outputs + choice * WIDTH + columns, columns < WIDTH, 0)
        total += row.to(tl.float32) * tl.load(weights + choice)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)
