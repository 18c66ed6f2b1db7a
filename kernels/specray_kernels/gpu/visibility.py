"""Which entries of its request's context a token sees."""

import triton
import triton.language as tl


@triton.jit
def visible_entries(positions, ancestors, WINDOW: tl.constexpr, FIRST_POSITION: tl.constexpr):
    """A query sees the entries from `first` to before `fork`, and `fork + i` for each bit i of
    `branch`. A committed token or a node of a chain has no branch."""
    ends = positions + 1
    firsts = tl.maximum(ends - WINDOW if WINDOW else ends * 0, FIRST_POSITION)
    branches = tl.where((ancestors & (ancestors + 1)) == 0, 0, ancestors)
    forks = ends - _count_bits(branches)
    if WINDOW or FIRST_POSITION:
        num_hidden = tl.where(branches != 0, firsts - forks, 0)  # ancestors before `first`
        for i in range(tl.max(num_hidden)):
            branches = tl.where(i < num_hidden, branches & (branches - 1), branches)
    return firsts, forks, branches


@triton.jit
def find_entries(at, position, ancestors):
    """The entries that hold the positions `at` on the path of one token."""
    fork = position + 1 - _count_bits(ancestors)
    entries = at
    for ancestor_position in range(fork, position + 1):
        node = _count_bits(~ancestors & (ancestors - 1))  # the lowest bit's index
        entries = tl.where(at == ancestor_position, fork + node, entries)
        ancestors &= ancestors - 1
    return entries


@triton.jit
def _count_bits(x):
    """Of a non-negative int64. Triton's interpreter lacks libdevice's `popc`."""
    x -= (x >> 1) & 0x5555555555555555
    x = (x & 0x3333333333333333) + ((x >> 2) & 0x3333333333333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F
    return ((x * 0x0101010101010101) >> 56).to(tl.int32)
