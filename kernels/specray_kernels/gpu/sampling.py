"""Truncation without a sort, the Gumbel argmax, and the `rejection` rule."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.jit import jit_unspecialized
from specray_kernels.gpu.noise import gumbel, uniform

_BLOCK = 4096
_USUAL_MAX_COUNT = 8  # `rank` is compiled once for all counts up to this
_NEG_INF = tl.constexpr(-float("inf"))
_CERTAIN = tl.constexpr(1e30)  # still finite when divided by the lowest temperature


def truncate(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> None:
    num_rows, width = logits.shape
    _truncate[num_rows,](logits, temperature, top_k, top_p, min_p, width, _BLOCK, num_warps=16)


def sample(
    logits: Tensor, temperature: Tensor, keys: Tensor, first_id: int
) -> tuple[Tensor, Tensor]:
    return _find_best(logits, temperature, keys, first_id, (len(logits),), rescale=False)


def rank(logits: Tensor, temperature: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return _find_best(logits, temperature, keys, 0, (len(logits), count), rescale=True)


def _find_best(
    logits: Tensor,
    temperature: Tensor,
    keys: Tensor,
    first_id: int,
    shape: tuple[int, ...],  # of the results: [R] for only the best, or [R, count]
    rescale: bool,
) -> tuple[Tensor, Tensor]:
    """One kernel finds the best candidates of each block of a row, and a second ranks those."""
    (num_rows, width), count = logits.shape, math.prod(shape[1:])
    num_blocks = triton.cdiv(width, _BLOCK)
    scores = logits.new_empty(shape)
    ids = torch.empty_like(scores, dtype=torch.int32)
    candidates = [each.new_empty(num_rows, num_blocks, count) for each in (scores, ids)]
    _sample[num_rows, num_blocks](
        *candidates, logits, temperature, keys, width, first_id, count, _BLOCK, num_warps=8
    )
    padded = triton.next_power_of_2(num_blocks * max(count, _USUAL_MAX_COUNT))
    _rank[num_rows,](scores, ids, *candidates, temperature, num_blocks, count, int(rescale), padded)
    return scores, ids


def reject(
    logits: Tensor,
    temperature: Tensor,
    keys: Tensor,
    drafted: Tensor,
    draft_ids: Tensor,
    draft_probs: Tensor,
) -> None:
    (num_rows, width), size = logits.shape, draft_ids.shape[1]
    tensors = logits, temperature, keys, drafted, draft_ids, draft_probs
    _reject[num_rows,](*tensors, width, size, triton.next_power_of_2(size), _BLOCK, num_warps=16)


@triton.jit
def _take_best(values, indices, last):
    """The greatest value, the lowest index that has it, and the values without that one.

    If NaN leaves no such index, it is `last`.
    """
    best = tl.max(values)
    index = tl.min(tl.where(values == best, indices, last))
    return best, index, tl.where(indices == index, _NEG_INF, values)


@triton.jit(
    do_not_specialize=["first_id", "count"], do_not_specialize_on_alignment=["temperatures", "keys"]
)
def _sample(scores, ids, logits, temperatures, keys, width, first_id, count, BLOCK: tl.constexpr):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * width + columns, columns < width, _NEG_INF)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        values = values / temperature + gumbel(tl.load(keys + row), first_id + columns)
    first_cell = (row * tl.num_programs(1) + block) * count
    for place in range(count):
        best, column, values = _take_best(values, columns, width - 1)
        tl.store(scores + first_cell + place, best)
        tl.store(ids + first_cell + place, first_id + column)


@jit_unspecialized
def _rank(
    scores,
    ids,
    candidate_scores,  # [R, num_blocks, count]; of equal scores, the lowest id comes first
    candidate_ids,
    temperatures,
    num_blocks,
    count,
    rescale,
    PADDED: tl.constexpr,
):
    row, size, indices = tl.program_id(0).to(tl.int64), num_blocks * count, tl.arange(0, PADDED)
    values = tl.load(candidate_scores + row * size + indices, indices < size, _NEG_INF)
    temperature = tl.load(temperatures + row)
    scale = tl.where((rescale != 0) & (temperature > 0), temperature, 1.0)
    for place in range(count):
        best, index, values = _take_best(values, indices, size - 1)
        tl.store(scores + row * count + place, best * scale)
        tl.store(ids + row * count + place, tl.load(candidate_ids + row * size + index))


@triton.jit
def _row_max(row, width, BLOCK: tl.constexpr):
    tops = tl.full([BLOCK], _NEG_INF, tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        tops = tl.maximum(tops, tl.load(row + columns, columns < width, _NEG_INF))
    return tl.max(tops)


@triton.jit
def _mass_above(row, width, cutoffs, top, temperature, BLOCK: tl.constexpr):
    """For each cutoff, the softmax numerators of the logits that reach it, summed.

    If `temperature` is None, it counts those logits instead.
    """
    totals = tl.zeros([cutoffs.shape[0], BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < width, _NEG_INF)
        weights = (columns < width).to(tl.float32)
        if temperature is not None:
            weights = tl.exp((values - top) / temperature)
        totals += tl.where(values[None, :] >= cutoffs[:, None], weights[None, :], 0.0)
    return tl.sum(totals, 1)


@triton.jit
def _flip_negatives(bits):
    """Turns a float's bits into an integer that sorts as the float does. It is its own inverse."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _find_cutoff(row, width, low, top, temperature, wanted, BLOCK: tl.constexpr):
    """The highest cutoff in [low, top] that keeps the mass `wanted`. A pass finds two bits."""
    enough = _flip_negatives(low.to(tl.int32, bitcast=True)).to(tl.int64)
    highest = _flip_negatives(top.to(tl.int32, bitcast=True)).to(tl.int64)
    for shift in range(30, -2, -2):
        tries = tl.minimum(enough + (tl.arange(0, 4).to(tl.int64) << shift), highest)
        cutoffs = _flip_negatives(tries.to(tl.int32)).to(tl.float32, bitcast=True)
        weights = _mass_above(row, width, cutoffs, top, temperature, BLOCK)
        enough = tl.max(tl.where(weights >= wanted, tries, enough))
    return _flip_negatives(enough.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps", "min_ps"])
def _truncate(logits, temperatures, top_ks, top_ps, min_ps, width, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    row, temperature = logits + index * width, tl.load(temperatures + index)
    top_k, top_p, min_p = tl.load(top_ks + index), tl.load(top_ps + index), tl.load(min_ps + index)
    if (temperature == 0) | ((top_k == 0) & (top_p >= 1) & (min_p == 0)):
        return
    top, cutoff = _row_max(row, width, BLOCK), tl.full([], _NEG_INF, tl.float32)
    if top_k > 0:
        cutoff = _find_cutoff(row, width, cutoff, top, None, top_k, BLOCK)
    if top_p < 1:
        kept = _mass_above(row, width, cutoff + tl.zeros([1], tl.float32), top, temperature, BLOCK)
        cutoff = _find_cutoff(row, width, cutoff, top, temperature, top_p * tl.sum(kept), BLOCK)
    if min_p > 0:
        cutoff = tl.maximum(cutoff, top + temperature * tl.log(min_p))
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < width, 0)
        tl.store(row + columns, tl.where(values < cutoff, _NEG_INF, values), columns < width)


@triton.jit(
    do_not_specialize_on_alignment=["temperatures", "keys", "drafted", "draft_ids", "draft_probs"]
)
def _reject(
    logits,
    temperatures,
    keys,
    drafted,
    draft_ids,
    draft_probs,
    width,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Rewrites only the logits of `draft_ids`, since elsewhere the residual equals the target."""
    index = tl.program_id(0).to(tl.int64)
    token = tl.load(drafted + index)
    if token < 0:
        return
    row, temperature = logits + index * width, tl.load(temperatures + index)
    top = _row_max(row, width, BLOCK)
    total = tl.sum(
        _mass_above(row, width, tl.full([1], _NEG_INF, tl.float32), top, temperature, BLOCK)
    )

    entries = tl.arange(0, PADDED_SIZE)
    ids = tl.load(draft_ids + index * SIZE + entries, entries < SIZE, 0)
    draft = tl.load(draft_probs + index * SIZE + entries, entries < SIZE, 0)
    target = tl.exp((tl.load(row + ids) - top) / temperature) / total
    threshold = uniform(tl.load(keys + index), entries * 0)
    residual = top + temperature * tl.log(tl.maximum(target - draft, 0.0) * total)
    # A rejected token keeps a finite logit, so that it is picked if rounding left no residual.
    verdict = tl.where(threshold * draft < target, _CERTAIN, -_CERTAIN)
    tl.debug_barrier()  # every thread must have read the logits before any is overwritten
    tl.store(row + ids, tl.where(ids == token, verdict, residual), draft > 0)
