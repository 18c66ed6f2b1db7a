"""The `rejection` rule."""

import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.jit import jit_specialized_on, jit_unspecialized
from specray_kernels.gpu.noise import uniform
from specray_kernels.gpu.sampling.blocks import NEG_INF, NUM_WARPS, block_grid, load_block
from specray_kernels.gpu.sampling.masses import (
    FULL_MASS,
    TALLY_LEN,
    TOTAL,
    load_top,
    mass,
    start_tallies,
)

_CERTAIN = tl.constexpr(1e30)  # still finite when divided by the lowest temperature


def reject(
    logits: Tensor,
    temperature: Tensor,
    keys: Tensor,
    drafted: Tensor,
    draft_ids: Tensor,
    draft_probs: Tensor,
) -> None:
    (num_rows, width), size = logits.shape, draft_ids.shape[1]
    rows = logits, start_tallies(logits, temperature), temperature, drafted, width
    _sum_masses[block_grid(logits)](*rows, num_warps=NUM_WARPS)
    padded_size = triton.next_power_of_2(size)
    _reject[num_rows,](*rows, keys, draft_ids, draft_probs, size, padded_size, num_warps=1)


@jit_specialized_on("logits")
def _sum_masses(logits, tallies, temperatures, drafted, width):
    row = tl.program_id(0).to(tl.int64)
    if tl.load(drafted + row) >= 0:
        values, _ = load_block(logits, row * width, width, NEG_INF)
        tally = tallies + row * TALLY_LEN
        masses = mass(values, load_top(tally), tl.load(temperatures + row))
        tl.atomic_add(tally + TOTAL, tl.sum(masses), sem="relaxed")


@jit_unspecialized
def _reject(
    logits,
    tallies,
    temperatures,
    drafted,
    width,
    keys,
    draft_ids,
    draft_probs,
    size,
    PADDED_SIZE: tl.constexpr,
):
    """Rewrites only the logits of `draft_ids`, since elsewhere the residual equals the target."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(drafted + row)
    if token < 0:
        return
    tally, temperature = tallies + row * TALLY_LEN, tl.load(temperatures + row)
    top, total = load_top(tally), tl.load(tally + TOTAL).to(tl.float32) / FULL_MASS

    entries = tl.arange(0, PADDED_SIZE)
    ids = tl.load(draft_ids + row * size + entries, entries < size, 0)
    draft = tl.load(draft_probs + row * size + entries, entries < size, 0)
    cells = logits + row * width + ids
    target = tl.exp((tl.load(cells) - top) / temperature) / total
    threshold = uniform(tl.load(keys + row), entries * 0)
    residual = top + temperature * tl.log(tl.maximum(target - draft, 0.0) * total)
    # A rejected token keeps a finite logit, so that it is picked if rounding left no residual.
    verdict = tl.where(threshold * draft < target, _CERTAIN, -_CERTAIN)
    tl.debug_barrier()  # every thread must have read the logits before any is overwritten
    tl.store(cells, tl.where(ids == token, verdict, residual), draft > 0)
