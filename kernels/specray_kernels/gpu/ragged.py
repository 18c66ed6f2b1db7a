"""Maps a ragged batch's tokens to their requests."""

import triton
import triton.language as tl


@triton.jit
def find_request(query_starts, num_requests, tokens):
    """For one token or a tensor of them, by binary search. Padding gets the last request."""
    requests, span = tokens * 0, num_requests
    while span > 1:
        half = span // 2
        requests += tl.where(tl.load(query_starts + requests + half) <= tokens, half, 0)
        span -= half
    return requests
