"""Shares out a batch's attention among programs, by the lengths that are on the device.

Every program works out the same schedule, and finds its own place in it. A request's tiles get
their share of a budget of programs, by the spans that they read, and at least one each. So a CUDA
graph suits any contexts, and one long request among short ones is split alone.
"""

import triton
import triton.language as tl

_TILE_REQUESTS = tl.constexpr(256)


@triton.jit
def find_work(
    program,
    query_starts,
    context_lens,
    num_requests,
    budget,
    MEMBERS: tl.constexpr,
    TILE_QUERIES: tl.constexpr,
    MOST_SEEN: tl.constexpr,  # by one token; 0 for no limit
    SPAN: tl.constexpr,
    MOST_STRIPES: tl.constexpr,
    INVARIANT: tl.constexpr,
):
    """The program's request, which is `num_requests` or more if it has no work; its tile and its
    split of that tile; how many splits and stripes the tile has; and the request's first part."""
    lanes, total = tl.arange(0, _TILE_REQUESTS), tl.zeros([], tl.int64)
    for first in range(0, num_requests, _TILE_REQUESTS):
        counts, lens = _load_requests(first + lanes, query_starts, context_lens, num_requests)
        num_tiles = tl.cdiv(counts * MEMBERS, TILE_QUERIES)
        total += tl.sum(num_tiles.to(tl.int64) * _count_spans(lens, MOST_SEEN, SPAN))

    request, first_program, first_part, num_programs = 0, 0, 0, 0
    for first in range(0, num_requests, _TILE_REQUESTS):
        counts, lens = _load_requests(first + lanes, query_starts, context_lens, num_requests)
        splits, stripes = _split(lens, budget, total, MOST_SEEN, SPAN, MOST_STRIPES, INVARIANT)
        programs = tl.cdiv(counts * MEMBERS, TILE_QUERIES) * splits
        earlier = num_programs + tl.cumsum(programs, 0) <= program
        request += tl.sum(earlier.to(tl.int32))
        first_program += tl.sum(tl.where(earlier, programs, 0))
        first_part += tl.sum(tl.where(earlier & (splits > 1), counts * stripes, 0))
        num_programs += tl.sum(programs)

    count, length = _load_requests(request, query_starts, context_lens, num_requests)
    num_splits, num_stripes = _split(
        length, budget, total, MOST_SEEN, SPAN, MOST_STRIPES, INVARIANT
    )
    # A prompt's last tiles read the most, so they start first.
    tile = tl.cdiv(count * MEMBERS, TILE_QUERIES) - 1 - (program - first_program) // num_splits
    split = (program - first_program) % num_splits
    return request, tile, split, num_splits, num_stripes, first_part


@triton.jit
def _load_requests(requests, query_starts, context_lens, num_requests):
    """How many tokens they have in the batch, and how many entries in all."""
    real = requests < num_requests
    ends = tl.load(query_starts + requests + 1, real, 0)
    counts = ends - tl.load(query_starts + requests, real, 0)
    return counts, tl.load(context_lens + requests, real, 0)


@triton.jit
def _count_spans(lens, MOST_SEEN: tl.constexpr, SPAN: tl.constexpr):
    return tl.cdiv(tl.minimum(lens, MOST_SEEN) if MOST_SEEN else lens, SPAN)


@triton.jit
def _split(
    lens,
    budget,
    total,
    MOST_SEEN: tl.constexpr,
    SPAN: tl.constexpr,
    MOST_STRIPES: tl.constexpr,
    INVARIANT: tl.constexpr,
):
    """The numbers of programs and of stripes, for each tile of requests of these lengths."""
    spans = _count_spans(lens, MOST_SEEN, SPAN)
    shares = ((spans * budget) // tl.maximum(total, 1)).to(tl.int32)
    splits = tl.maximum(tl.minimum(shares, tl.minimum(spans, MOST_STRIPES)), 1)
    # Leaving out the stripes that a short context does not reach moves no span to another.
    return splits, tl.minimum(tl.cdiv(lens, SPAN), MOST_STRIPES) if INVARIANT else splits
