"""Lookup: guess that the text goes on as it did the last time that it ended this way."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from specray.engine.request import Request
from specray.protocol.drafts import Draft
from specray.speculation.proposers import ngrams

# Where the matched ending reaches back into the prompt, only this many of those tokens raise the
# confidence. A chat's prompt ends with the template's markers, which precede every reply alike.
_COUNTED_OF_PROMPT = 2
# A dict whose keys come and go is rebuilt from time to time. With one for the whole store, that
# would hold up a step for 20 ms, and leave holes of megabytes in the heap.
_NUM_SHARDS = 256


class _Match(NamedTuple):
    length: int
    source: list[int]
    end: int


class LookupProposer:
    """Searches a request's own text, also as escaped, and the latest `store_tokens` of answers."""

    def __init__(self, store_tokens: int = 0) -> None:
        self._indexes: dict[int, _RequestIndex] = {}  # by seq_id
        self._store = _AnswerStore(store_tokens)

    def propose(self, request: Request, limit: int) -> Draft | None:
        return self.propose_after(request, [], limit)

    def propose_after(self, request: Request, assumed: list[int], limit: int) -> Draft | None:
        """What would follow if `assumed` were committed next."""
        tokens, own = request.token_ids, self._index(request, len(request.token_ids))
        ending = tokens[-ngrams.MAX_MATCH :] + assumed
        for suffix in ngrams.suffix_hashes(ending):
            places = [
                (tokens, own.ends.get(suffix)),
                (own.escaped, own.escaped_ends.get(suffix)),
                self._store.find(request.job.cache_salt, suffix),
            ]
            matches = [
                _Match(ngrams.match_length(ending, source, end), source, end)
                for source, end in places
                if end is not None
            ]
            if matches:
                length, source, end = max(matches, key=lambda match: match.length)
                guess = source[end : end + limit]
                if source is tokens:  # a match close to the end is a repetition, which goes on
                    guess += assumed
                    guess = (guess * (limit // len(guess) + 1))[:limit]
                most = request.num_generated + len(assumed) + _COUNTED_OF_PROMPT
                confidences = ngrams.confidences(min(length, most), len(guess))
                position = len(tokens) + len(assumed)
                return Draft(request.seq_id, position, guess, confidences, "lookup")
        return None

    def prefill(self, request: Request) -> None:
        self._index(request, min(request.num_scheduled, len(request.token_ids)))

    def release(self, seq_ids: Sequence[int]) -> None:
        for seq_id in seq_ids:
            if own := self._indexes.pop(seq_id, None):
                job = own.request.job
                self._store.add(job.cache_salt, own.request.token_ids[len(job.prompt_ids) :])

    def _index(self, request: Request, num_tokens: int) -> "_RequestIndex":
        if request.seq_id not in self._indexes:
            self._indexes[request.seq_id] = _RequestIndex(request)
        own = self._indexes[request.seq_id]
        if num_tokens > own.num_indexed:
            own.ends.update(ngrams.runs(request.token_ids, own.num_indexed, num_tokens))
            own.num_indexed = num_tokens
        return own


class _RequestIndex:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.ends: dict[int, int] = {}  # by a run's hash: where it was last followed by a token
        self.num_indexed = 0
        self.escaped = list(request.job.escaped_ids)
        self.escaped_ends = dict(ngrams.runs(self.escaped, 0, len(self.escaped)))


class _AnswerStore:
    """Recent answers. One is found only under the salt that it was stored with."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self._answers: deque[tuple[str, list[int]]] = deque()
        # By the salt and a run's hash: the latest answer that has the run, and where it ends.
        self._shards: list[dict[tuple[str, int], tuple[list[int], int]]] = [
            {} for _ in range(_NUM_SHARDS)
        ]

    def find(self, salt: str, suffix: int) -> tuple[list[int], int | None]:
        return self._shards[suffix % _NUM_SHARDS].get((salt, suffix), ([], None))

    def add(self, salt: str, tokens: list[int]) -> None:
        if not min(ngrams.SIZES) < len(tokens) <= self._capacity:
            return
        self._answers.append((salt, tokens))
        self._size += len(tokens)
        for run, end in ngrams.runs(tokens, 0, len(tokens)):
            self._shards[run % _NUM_SHARDS][salt, run] = tokens, end
        while self._size > self._capacity:
            salt, oldest = self._answers.popleft()
            self._size -= len(oldest)
            for run, _ in ngrams.runs(oldest, 0, len(oldest)):
                if self.find(salt, run)[0] is oldest:
                    del self._shards[run % _NUM_SHARDS][salt, run]
