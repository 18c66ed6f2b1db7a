"""An answer, or a streamed piece of one, as every interface returns it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple


@dataclass(frozen=True, slots=True)
class Candidate:
    token_id: int
    token: bytes  # may be part of a character
    logprob: float | None  # None for the first token of an echoed prompt


@dataclass(frozen=True, slots=True)
class TokenLogprob(Candidate):
    top: list[Candidate]
    rank: int | None = None  # among all tokens, from 1; None where `logprob` is


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt's, those found in the prefix cache
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    reasoning_tokens: int = 0  # of the completion's


@dataclass(frozen=True, slots=True)
class SpeculationStats:
    target_steps: int  # the target's passes that gave the request a token
    drafted_tokens: int
    accepted_tokens: int


@dataclass(frozen=True, slots=True)
class ToolCall:
    index: int
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Origin:
    text: str  # what one token added
    source: str  # the proposer that drafted it, or "target"


class Delta(NamedTuple):
    """More of one part of an answer. A part's deltas follow each other without a gap.

    A call is complete once its id is in `tool_calls`. If the answer is cut off or the model breaks
    the format, that never happens, and the arguments so far are not valid JSON.
    """

    kind: Literal["reasoning", "text", "call"]
    text: str  # never empty; of a call, its arguments
    call_id: str = ""
    name: str = ""


@dataclass(frozen=True, slots=True)
class Completion:
    """In a stream, the texts and lists are what is new; the counts are totals so far."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    finish_reason: str | None  # stop, length or tool_calls, once it has ended
    usage: Usage
    speculation: SpeculationStats
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)  # for each token, if traced
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)  # with the first piece
    # Only the HTTP dialects read these three. The deltas are in the order that the model wrote.
    deltas: list[Delta] = field(default_factory=list, compare=False, repr=False)
    stop_string: str | None = field(default=None, compare=False, repr=False)  # that ended it
    text_offsets: list[int] = field(default_factory=list, compare=False, repr=False)  # of logprobs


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
            reasoning="".join(part.reasoning for part in parts),
            tool_calls=[call for part in parts for call in part.tool_calls],
            origins=[origin for part in parts for origin in part.origins],
            prompt_logprobs=parts[0].prompt_logprobs,
            deltas=[delta for part in parts for delta in part.deltas],
            text_offsets=[offset for part in parts for offset in part.text_offsets],
        )
        for _, parts in sorted(by_index.items())
    ]
