"""Shares out ragged runs of rows among programs, each of which takes one tile of one run.

`starts` has each run's first item, and an item has GROUP rows. A grid needs
items * GROUP // TILE + runs programs, whatever the runs' lengths.
"""

import triton
import triton.language as tl


@triton.jit
def first_tile(start, run, GROUP: tl.constexpr, TILE: tl.constexpr):
    """Each run gets one tile more than its rows fill, which saves a prefix sum."""
    return start * GROUP // TILE + run


@triton.jit
def find_run(starts, num_runs, tile, GROUP: tl.constexpr, TILE: tl.constexpr):
    low, high = 0, num_runs
    while high - low > 1:
        middle = (low + high) // 2
        begun = first_tile(tl.load(starts + middle), middle, GROUP, TILE) <= tile
        low, high = tl.where(begun, middle, low), tl.where(begun, high, middle)
    return low
