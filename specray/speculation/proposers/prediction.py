"""Predicted outputs: the caller says what most of the answer will be, such as a file to edit."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from specray.engine.request import Request
from specray.protocol.drafts import Draft
from specray.speculation.proposers import ngrams

# Suffix lengths to realign by. One token is enough after an edit, since the place is roughly known.
_SIZES = (8, 4, 2, 1)
# Added to a match's length: a prediction is likelier to go on than a repetition of that length.
_MATCH_BONUS = 2


class PredictionProposer:
    def __init__(self) -> None:
        self._alignments: dict[int, _Alignment] = {}  # by seq_id

    def propose(self, request: Request, limit: int) -> Draft | None:
        self.prefill(request)
        alignment = self._alignments[request.seq_id]
        end = alignment.follow(request)
        guess = [] if end is None else alignment.prediction[end : end + limit]
        if not guess:
            return None
        confidences = ngrams.confidences(alignment.matched + _MATCH_BONUS, len(guess))
        return Draft(request.seq_id, len(request.token_ids), guess, confidences, "prediction")

    def prefill(self, request: Request) -> None:
        if request.seq_id not in self._alignments:
            self._alignments[request.seq_id] = _Alignment(request)

    def release(self, seq_ids: Sequence[int]) -> None:
        for seq_id in seq_ids:
            self._alignments.pop(seq_id, None)


class _Alignment:
    """Which place in the prediction the answer has reached."""

    def __init__(self, request: Request) -> None:
        self.prediction = prediction = list(request.job.prediction)
        self.matched = 0  # how many of the answer's last tokens stand before `_end`
        self._end: int | None = 0  # None within an edit
        self._anchor = 0  # the last place that was certain
        self._num_seen = len(request.job.prompt_ids)
        self._ends: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for size in _SIZES:
            for end in range(size, len(prediction)):
                self._ends[tuple(prediction[end - size : end])].append(end)

    def follow(self, request: Request) -> int | None:
        for token in request.token_ids[self._num_seen :]:
            if self._end is not None and self.prediction[self._end : self._end + 1] == [token]:
                self._end, self.matched = self._end + 1, self.matched + 1
                if self.matched >= _SIZES[0]:
                    self._anchor = self._end
            else:
                self._end, self.matched = None, 0
        self._num_seen = len(request.token_ids)
        for size in _SIZES:
            if self.matched < size <= request.num_generated and self._realign(request, size):
                break
        return self._end

    def _realign(self, request: Request, size: int) -> bool:
        """Go to the next place that has the answer's last tokens, or else to the one before."""
        ends = self._ends.get(tuple(request.token_ids[-size:]))
        if ends:
            self._end = ends[min(bisect_left(ends, self._anchor + 1), len(ends) - 1)]
            self.matched = size
        return bool(ends)
