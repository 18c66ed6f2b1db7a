"""Keeps the work for a large request off the event loop, which all streams share.

A thread helps only while it runs Python code, or C code that releases the GIL. So such work must
also avoid any one long call into C.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import TypeVar

from specray.api.completion import Completion

T = TypeVar("T")

# Each takes a few milliseconds. For less, a thread would cost more than it saves.
LARGE_REQUEST_BYTES = 1 << 16
LARGE_NUM_TOKENS = 1000  # a logprob's alternative counts as a token too


async def offload_if(is_large: bool, function: Callable[..., T], *arguments: object) -> T:
    return await asyncio.to_thread(function, *arguments) if is_large else function(*arguments)


def are_large(pieces: Iterable[Completion]) -> bool:
    return sum(map(_count_tokens, pieces)) > LARGE_NUM_TOKENS


def _count_tokens(piece: Completion) -> int:
    """The last event of a Responses stream repeats the whole answer."""
    num_repeated = piece.usage.completion_tokens if piece.finish_reason else 0
    num_tokens = max(len(piece.token_ids), len(piece.logprobs), num_repeated)
    last_entries = [*piece.logprobs[-1:], *piece.prompt_logprobs[-1:]]
    num_top = max((len(entry.top) for entry in last_entries), default=0)
    return (num_tokens + len(piece.prompt_logprobs)) * (1 + num_top)
