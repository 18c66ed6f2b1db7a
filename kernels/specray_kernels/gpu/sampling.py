"""Truncation without a sort, the Gumbel argmax, and the `rejection` rule."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels import noise

_BLOCK = 4096
_INCREMENT = tl.constexpr(noise.INCREMENT)
_FIRST_MULTIPLIER = tl.constexpr(noise.MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(noise.MULTIPLIERS[1])
_NEVER = tl.constexpr(-float("inf"))
_CERTAIN = tl.constexpr(1e30)  # still finite when divided by the lowest temperature


def truncate(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> None:
    num_rows, width = logits.shape
    _truncate[num_rows,](logits, temperature, top_k, top_p, min_p, width, _BLOCK, num_warps=16)


def sample(
    logits: Tensor, temperature: Tensor, keys: Tensor, first_id: int
) -> tuple[Tensor, Tensor]:
    num_rows, width = logits.shape
    scores = logits.new_empty(num_rows, triton.cdiv(width, _BLOCK))
    ids = torch.empty_like(scores, dtype=torch.int32)
    _sample[scores.shape](
        scores, ids, logits, temperature, keys, width, first_id, _BLOCK, num_warps=8
    )
    best, winners = scores.max(dim=1)
    return best, ids.gather(1, winners[:, None])[:, 0]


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
def _uniform(key, ids):
    """noise.uniform"""
    bits = key.to(tl.uint64, bitcast=True) + (ids.to(tl.uint64) + 1) * _INCREMENT
    bits = (bits ^ (bits >> 30)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 27)) * _SECOND_MULTIPLIER
    bits = bits ^ (bits >> 31)
    return tl.minimum(((bits >> 1) | 1).to(tl.float32) * 2.0**-63, 1 - 2.0**-24)


@triton.jit
def _gumbel(key, ids):
    """noise.gumbel. Triton has no log1p of its own, so small uniforms take its series."""
    u = _uniform(key, ids)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit(do_not_specialize=["first_id"])
def _sample(scores, ids, logits, temperatures, keys, width, first_id, BLOCK: tl.constexpr):
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = part * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * width + columns, columns < width, _NEVER)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        values = values / temperature + _gumbel(tl.load(keys + row), first_id + columns)
    best = tl.max(values)
    winner = tl.min(tl.where(values == best, columns, width - 1))
    tl.store(scores + row * tl.num_programs(1) + part, best)
    tl.store(ids + row * tl.num_programs(1) + part, first_id + winner)


@triton.jit
def _largest(row, width, BLOCK: tl.constexpr):
    tops = tl.full([BLOCK], _NEVER, tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        tops = tl.maximum(tops, tl.load(row + columns, columns < width, _NEVER))
    return tl.max(tops)


@triton.jit
def _weight_from(row, width, cutoffs, top, temperature, BLOCK: tl.constexpr):
    """For each cutoff, the weight of the logits from it up; their number, without a temperature."""
    totals = tl.zeros([cutoffs.shape[0], BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < width, _NEVER)
        weights = (columns < width).to(tl.float32)
        if temperature is not None:
            weights = tl.exp((values - top) / temperature)
        totals += tl.where(values[None, :] >= cutoffs[:, None], weights[None, :], 0.0)
    return tl.sum(totals, 1)


@triton.jit
def _reorder(bits):
    """Floats as integers in the same order, and back."""
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _find_cutoff(row, width, low, top, temperature, wanted, BLOCK: tl.constexpr):
    """The highest cutoff from `low` to `top` that keeps the weight `wanted`, two bits a pass."""
    enough = _reorder(low.to(tl.int32, bitcast=True)).to(tl.int64)
    highest = _reorder(top.to(tl.int32, bitcast=True)).to(tl.int64)
    for shift in range(30, -2, -2):
        tries = tl.minimum(enough + (tl.arange(0, 4).to(tl.int64) << shift), highest)
        cutoffs = _reorder(tries.to(tl.int32)).to(tl.float32, bitcast=True)
        weights = _weight_from(row, width, cutoffs, top, temperature, BLOCK)
        enough = tl.max(tl.where(weights >= wanted, tries, enough))
    return _reorder(enough.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _truncate(logits, temperatures, top_ks, top_ps, min_ps, width, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    row, temperature = logits + index * width, tl.load(temperatures + index)
    top_k, top_p, min_p = tl.load(top_ks + index), tl.load(top_ps + index), tl.load(min_ps + index)
    if (temperature == 0) | ((top_k == 0) & (top_p >= 1) & (min_p == 0)):
        return
    top, cutoff = _largest(row, width, BLOCK), tl.full([], _NEVER, tl.float32)
    if top_k > 0:
        cutoff = _find_cutoff(row, width, cutoff, top, None, top_k, BLOCK)
    if top_p < 1:
        kept = _weight_from(row, width, cutoff + tl.zeros([1], tl.float32), top, temperature, BLOCK)
        cutoff = _find_cutoff(row, width, cutoff, top, temperature, top_p * tl.sum(kept), BLOCK)
    if min_p > 0:
        cutoff = tl.maximum(cutoff, top + temperature * tl.log(min_p))
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(row + columns, columns < width, 0)
        tl.store(row + columns, tl.where(values < cutoff, _NEVER, values), columns < width)


@triton.jit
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
    """Only the draft's own few logits change: elsewhere the residual is the target."""
    index = tl.program_id(0).to(tl.int64)
    token = tl.load(drafted + index)
    if token < 0:
        return
    row, temperature = logits + index * width, tl.load(temperatures + index)
    top = _largest(row, width, BLOCK)
    total = tl.sum(
        _weight_from(row, width, tl.full([1], _NEVER, tl.float32), top, temperature, BLOCK)
    )

    entries = tl.arange(0, PADDED_SIZE)
    ids = tl.load(draft_ids + index * SIZE + entries, entries < SIZE, 0)
    draft = tl.load(draft_probs + index * SIZE + entries, entries < SIZE, 0)
    target = tl.exp((tl.load(row + ids) - top) / temperature) / total
    threshold = _uniform(tl.load(keys + index), entries * 0)
    residual = top + temperature * tl.log(tl.maximum(target - draft, 0.0) * total)
    # A rejected token stays just above the impossible ones, in case rounding left no residual.
    verdict = tl.where(threshold * draft < target, _CERTAIN, -_CERTAIN)
    tl.debug_barrier()  # every thread must have read the logits before any is overwritten
    tl.store(row + ids, tl.where(ids == token, verdict, residual), draft > 0)
