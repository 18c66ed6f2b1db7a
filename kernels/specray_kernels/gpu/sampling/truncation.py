"""Top-k, top-p and min-p in four passes over a row, without a sort.

The passes find the row's extremes, weigh the bins between those, copy out the *candidates* from
the bin that holds the cutoff, and remove the logits below the cutoff. Before the last, one program
searches the candidates for the exact cutoff.

The bins only save time. If the candidates are too many, or rounding chose the wrong bin, the whole
row is searched, with the same result.
"""

import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.jit import jit_specialized_on, jit_unspecialized
from specray_kernels.gpu.sampling.blocks import (
    NEG_INF,
    NUM_WARPS,
    block_grid,
    load_block,
    store_block,
)
from specray_kernels.gpu.sampling.masses import (
    ABOVE,
    BINS,
    NUM_BINS,
    NUM_CANDIDATES,
    TALLY_LEN,
    TOTAL,
    float_mass,
    from_ordinal,
    load_bottom,
    load_top,
    mass,
    start_tallies,
    to_ordinal,
)

_MAX_SPAN = tl.constexpr(64.0)  # of the bins, so that one banned token does not widen them all
_SEARCH_TILE = tl.constexpr(2048)


def truncate(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> None:
    (num_rows, width), grid = logits.shape, block_grid(logits)
    capacity = triton.cdiv(width, 4)
    candidates, cutoffs = logits.new_empty(num_rows, capacity), logits.new_empty(num_rows)
    rows = logits, start_tallies(logits, temperature), temperature, top_k, top_p, width
    _weigh_bins[grid](*rows, num_warps=NUM_WARPS)
    _copy_candidates[grid](*rows, candidates, capacity, num_warps=NUM_WARPS)
    _find_cutoffs[num_rows,](*rows, candidates, capacity, min_p, cutoffs, num_warps=16)
    _remove_below[grid](logits, cutoffs, width, num_warps=NUM_WARPS)


@triton.jit
def _load_settings(temperatures, top_ks, top_ps, row):
    """The last result is whether the row's cutoff must be searched for."""
    temperature, top_k = tl.load(temperatures + row), tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    return temperature, top_k, top_p, (temperature > 0) & ((top_k > 0) | (top_p < 1))


@triton.jit
def _lower_edge(tally, bins):
    """Bin 0 has the greatest logits. An explicit `fma` rounds alike in every kernel."""
    top = load_top(tally)
    step = tl.minimum(top - load_bottom(tally), _MAX_SPAN) * (1 / NUM_BINS)
    return tl.where(bins < NUM_BINS - 1, tl.fma(-1.0 - bins, step, top), NEG_INF)


@triton.jit
def _share_of(total, top_p):
    return tl.maximum((top_p.to(tl.float64) * total.to(tl.float64)).to(tl.int64), 1)


@jit_specialized_on("logits")
def _weigh_bins(logits, tallies, temperatures, top_ks, top_ps, width):
    """For each bin and all above it: the exact count under top-k, and else roughly the mass."""
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, _, searches = _load_settings(temperatures, top_ks, top_ps, row)
    if not searches:
        return
    tally, bins = tallies + row * TALLY_LEN, tl.arange(0, NUM_BINS)
    values = load_block(logits, row * width, width, NEG_INF)[0][None, :]
    weights = tl.where(top_k > 0, 1.0, float_mass(values, load_top(tally), temperature))
    sums = tl.sum(tl.where(values >= _lower_edge(tally, bins)[:, None], weights, 0.0), 1)
    tl.atomic_add(tally + BINS + bins, sums.to(tl.int64), sem="relaxed")


@jit_specialized_on("logits")
def _copy_candidates(logits, tallies, temperatures, top_ks, top_ps, width, candidates, capacity):
    """In any order. Under top-k the higher bins are copied too, since top-p may cut there."""
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p, searches = _load_settings(temperatures, top_ks, top_ps, row)
    if not searches:
        return
    tally = tallies + row * TALLY_LEN
    weights = tl.load(tally + BINS + tl.arange(0, NUM_BINS))
    wanted = tl.where(top_k > 0, top_k.to(tl.int64), _share_of(tl.max(weights), top_p))
    chosen = tl.sum((weights < wanted).to(tl.int32))

    values, _ = load_block(logits, row * width, width, NEG_INF)
    upper_edge = tl.where((chosen > 0) & (top_k == 0), _lower_edge(tally, chosen - 1), -NEG_INF)
    is_above = values >= upper_edge
    is_candidate = (values >= _lower_edge(tally, chosen)) & (values > NEG_INF) & ~is_above
    masses = mass(values, load_top(tally), temperature)
    tl.atomic_add(tally + TOTAL, tl.sum(masses), sem="relaxed")
    tl.atomic_add(tally + ABOVE, tl.sum(tl.where(is_above, masses, 0)), sem="relaxed")
    ones = is_candidate.to(tl.int32)
    first = tl.atomic_add(tally + NUM_CANDIDATES, tl.sum(ones).to(tl.int64), sem="relaxed")
    places = first.to(tl.int32) + tl.cumsum(ones, 0) - 1
    tl.store(candidates + row * capacity + places, values, is_candidate & (places < capacity))


@jit_unspecialized
def _find_cutoffs(
    logits, tallies, temperatures, top_ks, top_ps, width, candidates, capacity, min_ps, cutoffs
):
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p, searches = _load_settings(temperatures, top_ks, top_ps, row)
    tally, cutoff = tallies + row * TALLY_LEN, tl.full([], NEG_INF, tl.float32)
    top = load_top(tally)
    if searches:
        source, size = candidates + row * capacity, tl.load(tally + NUM_CANDIDATES).to(tl.int32)
        above, wanted = tl.load(tally + ABOVE), _share_of(tl.load(tally + TOTAL), top_p)
        usable = size <= capacity
        if usable & (top_k == 0):
            inside = _mass_from(source, size, cutoff, top, temperature)
            usable = (above < wanted) & (wanted <= above + inside)
        if not usable:
            source, size, above = logits + row * width, width, tl.zeros_like(above)
        if top_k > 0:
            cutoff = _search(source, size, top_k, top, None)
            wanted = _share_of(_mass_from(source, size, cutoff, top, temperature), top_p)
        if top_p < 1:
            cutoff = _search(source, size, wanted - above, top, temperature)
    min_p = tl.load(min_ps + row)
    if (temperature > 0) & (min_p > 0):
        cutoff = tl.maximum(cutoff, top + temperature * tl.log(min_p))
    tl.store(cutoffs + row, cutoff)


@triton.jit
def _search(source, size, wanted, top, temperature):
    """The highest cutoff that keeps the weight `wanted`, or -inf. A round finds two bits."""
    enough, highest = to_ordinal(tl.full([], NEG_INF, tl.float32)), to_ordinal(top)
    for shift in range(30, -2, -2):
        tries = tl.minimum(enough + (tl.arange(0, 4).to(tl.int64) << shift), highest)
        weights = _weigh(source, size, from_ordinal(tries), top, temperature)
        enough = tl.max(tl.where(weights >= wanted, tries, enough))
    return from_ordinal(enough)


@triton.jit
def _mass_from(source, size, cutoff, top, temperature):
    return tl.sum(_weigh(source, size, cutoff + tl.zeros([1], tl.float32), top, temperature))


@triton.jit
def _weigh(source, size, cutoffs, top, temperature):
    """For each cutoff, the mass of the values that reach it; without a temperature, their count."""
    totals = tl.zeros([cutoffs.shape[0], _SEARCH_TILE], tl.int64)
    for start in range(0, size, _SEARCH_TILE):
        places = start + tl.arange(0, _SEARCH_TILE)[None, :]
        values = tl.load(source + places, places < size, NEG_INF)
        weights = (places < size).to(tl.int64)
        if temperature is not None:
            weights = mass(values, top, temperature)
        totals += tl.where(values >= cutoffs[:, None], weights, 0)
    return tl.sum(totals, 1)


@jit_specialized_on("logits")
def _remove_below(logits, cutoffs, width):
    row = tl.program_id(0).to(tl.int64)
    cutoff = tl.load(cutoffs + row)
    if cutoff > NEG_INF:
        values, _ = load_block(logits, row * width, width, NEG_INF)
        store_block(logits, row * width, width, tl.where(values < cutoff, NEG_INF, values))
