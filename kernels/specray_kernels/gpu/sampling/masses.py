"""A row's softmax in integers, whose sums do not depend on their order.

A logit's *mass* is its softmax numerator, scaled so that the greatest logit has 2^42. The masses
of a vocabulary below 2^21 add up within an int64.

A row's programs combine what they find in its *tally*, a row of int64 that starts as zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.jit import jit_specialized_on
from specray_kernels.gpu.sampling.blocks import NEG_INF, NUM_WARPS, block_grid, load_block

FULL_MASS = tl.constexpr(2.0**42)
NUM_BINS = tl.constexpr(32)

# The places in a tally.
_TOP = tl.constexpr(0)  # the `to_ordinal` of the greatest logit
_BOTTOM = tl.constexpr(1)  # that of minus the least finite logit
TOTAL = tl.constexpr(2)  # the row's mass
ABOVE = tl.constexpr(3)  # the mass above truncation's candidates
NUM_CANDIDATES = tl.constexpr(4)
BINS = tl.constexpr(5)
TALLY_LEN = tl.constexpr(BINS.value + NUM_BINS.value)


def start_tallies(logits: Tensor, temperature: Tensor) -> Tensor:
    """With the extremes of each row that is not greedy."""
    tallies = logits.new_zeros(len(logits), TALLY_LEN.value, dtype=torch.int64)
    width = logits.shape[1]
    _find_extremes[block_grid(logits)](logits, tallies, temperature, width, num_warps=NUM_WARPS)
    return tallies


@jit_specialized_on("logits")
def _find_extremes(logits, tallies, temperatures, width):
    row = tl.program_id(0).to(tl.int64)
    if tl.load(temperatures + row) > 0:
        values, _ = load_block(logits, row * width, width, NEG_INF)
        negated, tally = tl.where(values > NEG_INF, -values, NEG_INF), tallies + row * TALLY_LEN
        tl.atomic_max(tally + _TOP, to_ordinal(tl.max(values)), sem="relaxed")
        tl.atomic_max(tally + _BOTTOM, to_ordinal(tl.max(negated)), sem="relaxed")


@triton.jit
def load_top(tally):
    return from_ordinal(tl.load(tally + _TOP))


@triton.jit
def load_bottom(tally):
    return -from_ordinal(tl.load(tally + _BOTTOM))


@triton.jit
def float_mass(values, top, temperature):
    return tl.exp((values - top) / temperature) * FULL_MASS


@triton.jit
def mass(values, top, temperature):
    return float_mass(values, top, temperature).to(tl.int64)


@triton.jit
def to_ordinal(values):
    """Numbers all float32 in their order, from 0 to 2^32, as int64."""
    return _flip_negatives(values.to(tl.int32, bitcast=True)).to(tl.int64) + 2**31


@triton.jit
def from_ordinal(ordinals):
    return _flip_negatives((ordinals - 2**31).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _flip_negatives(bits):
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
