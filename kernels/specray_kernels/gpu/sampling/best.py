"""The Gumbel argmax, and the tokens that come next after it."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.jit import jit_specialized_on, jit_unspecialized
from specray_kernels.gpu.noise import gumbel
from specray_kernels.gpu.sampling.blocks import NEG_INF, NUM_WARPS, block_grid, load_block

_USUAL_MAX_COUNT = 8  # `rank` is compiled once for all counts up to this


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
    (num_rows, num_blocks), count = block_grid(logits), math.prod(shape[1:])
    scores = logits.new_empty(shape)
    ids = torch.empty_like(scores, dtype=torch.int32)
    candidates = [each.new_empty(num_rows, num_blocks, count) for each in (scores, ids)]
    _sample[num_rows, num_blocks](
        *candidates,
        logits,
        temperature,
        keys,
        logits.shape[1],
        first_id,
        count,
        num_warps=NUM_WARPS,
    )
    padded = triton.next_power_of_2(num_blocks * max(count, _USUAL_MAX_COUNT))
    _rank[num_rows,](scores, ids, *candidates, temperature, num_blocks, count, int(rescale), padded)
    return scores, ids


@triton.jit
def _take_best(values, indices, last):
    """The greatest value, the lowest index that has it, and the values without that one.

    If NaN leaves no such index, or if it is greater than `last`, it is `last`.
    """
    best = tl.max(values)
    index = tl.min(tl.where(values == best, tl.minimum(indices, last), last))
    return best, index, tl.where(indices == index, NEG_INF, values)


@jit_specialized_on("logits")
def _sample(scores, ids, logits, temperatures, keys, width, first_id, count):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    values, columns = load_block(logits, row * width, width, NEG_INF)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        values = values / temperature + gumbel(tl.load(keys + row), first_id + columns)
    first_cell = (row * tl.num_programs(1) + block) * count
    for place in range(count):
        best, column, values = _take_best(values, columns, width - 1)
        tl.store(scores + first_cell + place, best)
        tl.store(ids + first_cell + place, first_id + tl.maximum(column, 0))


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
    values = tl.load(candidate_scores + row * size + indices, indices < size, NEG_INF)
    temperature = tl.load(temperatures + row)
    scale = tl.where((rescale != 0) & (temperature > 0), temperature, 1.0)
    for place in range(count):
        best, index, values = _take_best(values, indices, size - 1)
        tl.store(scores + row * count + place, best * scale)
        tl.store(ids + row * count + place, tl.load(candidate_ids + row * size + index))
