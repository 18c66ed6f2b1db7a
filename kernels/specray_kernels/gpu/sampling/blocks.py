"""Spreads each row of 32-bit values over programs: the grid is rows by blocks.

A vector load must start at a multiple of 16 bytes, and the rows of a vocabulary of odd size do not.
So a row's first block starts up to 3 columns early. Which block has a column then depends on the
row's place, and results may be combined only in ways that ignore order: maxima, and integer sums.
"""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(4096)
NUM_WARPS = 8
NEG_INF = tl.constexpr(-float("inf"))


def block_grid(rows: Tensor) -> tuple[int, int]:
    return len(rows), triton.cdiv(rows.shape[1] + 3, BLOCK.value)


@triton.jit
def _locate(start, width):
    """This program's offsets and columns, in the row at offset `start`, and if all are inside."""
    first = start // 4 * 4 + tl.program_id(1) * BLOCK
    first_column, lanes = (first - start).to(tl.int32), tl.arange(0, BLOCK)
    is_whole = (first_column >= 0) & (first_column + BLOCK <= width)
    return first + lanes, first_column + lanes, is_whole


@triton.jit
def load_block(base, start, width, outside):
    """This program's values and their columns. Columns beyond the row's ends read as `outside`."""
    offsets, columns, is_whole = _locate(start, width)
    if is_whole:  # a mask that may end anywhere rules out vector loads
        values = tl.load(base + offsets)
    else:
        values = tl.load(base + offsets, (columns >= 0) & (columns < width), outside)
    return values, columns


@triton.jit
def store_block(base, start, width, values):
    offsets, columns, is_whole = _locate(start, width)
    if is_whole:
        tl.store(base + offsets, values)
    else:
        tl.store(base + offsets, values, (columns >= 0) & (columns < width))
