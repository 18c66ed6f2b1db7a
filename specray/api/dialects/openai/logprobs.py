"""Log-probabilities in their three shapes: chat's, completions', and vLLM's for a prompt."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from specray.api.completion import Candidate, Completion, TokenLogprob
from specray.api.dialects.http import Json

Deferred = Callable[[], Json | None]


def describe_chat(entries: list[TokenLogprob]) -> Json:
    return {"content": _defer(_describe_for_chat, entries)}


def describe_prompt(entries: list[TokenLogprob]) -> list[Deferred]:
    return _defer(_key_by_id, entries)


class CompletionLogprobs:
    """One choice's. A token waits until the text has reached it, as a stop string may cut that."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[TokenLogprob, int]] = deque()  # with their offsets
        self._num_chars = 0

    def describe(self, piece: Completion) -> Json:
        for entry, offset in zip(piece.logprobs, piece.text_offsets, strict=True):
            is_in_piece = 0 <= (start := offset - self._num_chars) < len(piece.text)
            # SentencePiece puts a space before a prompt, which the echo does not have.
            if is_in_piece and entry.token.startswith(b" ") and piece.text[start] != " ":
                self._waiting.append((replace(entry, token=entry.token[1:]), offset))
            else:
                self._waiting.append((entry, offset))
        self._num_chars += len(piece.text)

        entries, offsets = [], []
        while self._waiting and (piece.finish_reason or self._waiting[0][1] <= self._num_chars):
            entry, offset = self._waiting.popleft()
            entries.append(entry)
            offsets.append(min(offset, self._num_chars))
        return {
            "tokens": list(map(_spell, entries)),
            "text_offset": offsets,
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": _defer(_key_by_text, entries),
        }


def _defer(
    describe: Callable[[TokenLogprob], Json | None], entries: list[TokenLogprob]
) -> list[Deferred]:
    """Each token's objects then exist only while the encoder writes them."""
    return [partial(describe, entry) for entry in entries]


def _describe_for_chat(entry: TokenLogprob) -> Json:
    def describe(each: Candidate) -> Json:
        return {"token": _decode(each), "logprob": each.logprob, "bytes": list(each.token)}

    return {**describe(entry), "top_logprobs": list(map(describe, entry.top))}


def _key_by_id(entry: TokenLogprob) -> Json | None:
    """The token, and then its alternatives. None for a prompt's first token."""

    def describe(each: Candidate, rank: int | None) -> Json:
        return {"logprob": each.logprob, "rank": rank, "decoded_token": _decode(each)}

    if entry.logprob is None:
        return None
    top = {str(each.token_id): describe(each, rank) for rank, each in enumerate(entry.top, 1)}
    return {str(entry.token_id): describe(entry, entry.rank)} | top


def _key_by_text(entry: TokenLogprob) -> Json | None:
    """Of tokens with one text, the chosen or else the likeliest has it. The others go by id."""
    if entry.logprob is None:
        return None
    owners: dict[str, Candidate] = {_spell(entry): entry}
    logprobs = {}
    for each in [*entry.top, entry]:
        text = _spell(entry if each.token_id == entry.token_id else each)
        is_owner = owners.setdefault(text, each).token_id == each.token_id
        logprobs[text if is_owner else f"token_id:{each.token_id}"] = each.logprob
    return logprobs


def _spell(candidate: Candidate) -> str:
    """OpenAI's spelling, in which parts of different characters stay different."""
    try:
        return candidate.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + candidate.token.decode("ascii", errors="backslashreplace")


def _decode(candidate: Candidate) -> str:
    return candidate.token.decode(errors="replace")
