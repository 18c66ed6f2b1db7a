"""An answer, or a streamed piece of one, as every interface returns it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Candidate:
    token_id: int
    token: bytes  # may be part of a character
    logprob: float


@dataclass(frozen=True, slots=True)
class TokenLogprob(Candidate):
    top: list[Candidate]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt's, those found in the prefix cache
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


@dataclass(frozen=True, slots=True)
class SpeculationStats:
    target_steps: int  # the target's passes that gave the request a token
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True, slots=True)
class Completion:
    """In a stream, text, ids and logprobs are what is new; the counts are totals so far."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    finish_reason: str | None  # stop or length, once it has ended
    usage: Usage
    speculation: SpeculationStats


def join(pieces: Iterable[Completion]) -> list[Completion]:
    """One completion for each index, in order."""
    by_index = defaultdict(list)
    for piece in pieces:
        by_index[piece.index].append(piece)
    return [
        replace(
            parts[-1],
            text="".join(part.text for part in parts),
            token_ids=[token_id for part in parts for token_id in part.token_ids],
            logprobs=[logprob for part in parts for logprob in part.logprobs],
        )
        for _, parts in sorted(by_index.items())
    ]
