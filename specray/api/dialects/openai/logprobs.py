"""Log-probabilities in their three shapes: chat's, completions', and vLLM's for a prompt."""

from collections import deque
from dataclasses import replace

from specray.api.completion import Candidate, Completion, TokenLogprob
from specray.api.dialects.http import Json


def describe_chat(entries: list[TokenLogprob]) -> Json:
    def describe(each: Candidate) -> Json:
        return {"token": _decode(each), "logprob": each.logprob, "bytes": list(each.token)}

    return {
        "content": [
            {**describe(entry), "top_logprobs": list(map(describe, entry.top))} for entry in entries
        ]
    }


def describe_prompt(entries: list[TokenLogprob]) -> list[Json | None]:
    """For each token but the first: it and its alternatives, by id. It comes first."""

    def describe(each: Candidate, rank: int | None) -> Json:
        return {"logprob": each.logprob, "rank": rank, "decoded_token": _decode(each)}

    return [
        {str(entry.token_id): describe(entry, entry.rank)}
        | {str(each.token_id): describe(each, rank) for rank, each in enumerate(entry.top, 1)}
        if entry.logprob is not None
        else None
        for entry in entries
    ]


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
            "top_logprobs": list(map(_key_by_text, entries)),
        }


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
