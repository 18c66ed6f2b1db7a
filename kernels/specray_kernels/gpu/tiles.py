"""Maps programs to tiles of a ragged batch.

A run is a sequence of consecutive items, such as a request's tokens, and `starts` has each run's
first item. An item has GROUP rows, and each program takes TILE rows of one run. The grid needs
items * GROUP // TILE + runs programs, whatever the runs' lengths.
"""

import triton
import triton.language as tl


@triton.jit
def first_tile(start, run, GROUP: tl.constexpr, TILE: tl.constexpr):
    """A run's first tile. Each run gets a spare tile, so that this needs no prefix sum."""
    return start * GROUP // TILE + run


@triton.jit
def find_run(starts, num_runs, tile, GROUP: tl.constexpr, TILE: tl.constexpr):
    """The run that a tile belongs to, by binary search."""
    low, high = 0, num_runs
    while high - low > 1:
        middle = (low + high) // 2
        begun = first_tile(tl.load(starts + middle), middle, GROUP, TILE) <= tile
        low, high = tl.where(begun, middle, low), tl.where(begun, high, middle)
    return low


@triton.jit
def find_request(query_starts, num_requests, tokens):
    """For one token or a tensor of them, by binary search. Padding gets the last request."""
    requests, span = tokens * 0, num_requests
    while span > 1:
        half = span // 2
        requests += tl.where(tl.load(query_starts + requests + half) <= tokens, half, 0)
        span -= half
    return requests
