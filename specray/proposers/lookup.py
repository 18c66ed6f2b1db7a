"""Prompt lookup: guess that the text goes on as it did the last time it ended this way."""

from collections.abc import Mapping

from specray.engine.messages import Draft
from specray.engine.request import Request

# Suffix lengths that are indexed, longest first. Only the first beats a draft model.
_SIZES = (6, 3, 2)


class LookupProposer:
    def __init__(self) -> None:
        self._indexes: dict[int, _Index] = {}  # by lease

    def propose(self, lengths: Mapping[Request, int], last_resort: set[Request]) -> list[Draft]:
        drafts = []
        for request, length in lengths.items():
            tokens = request.token_ids
            index = self._indexes.setdefault(request.lease, _Index())
            start = index.find(tokens, _SIZES if request in last_resort else _SIZES[:1])
            if start is not None:
                # A match close to the end is a repetition, which goes on repeating.
                guess = [tokens[start + i % (len(tokens) - start)] for i in range(length)]
                drafts.append(Draft(request.lease, len(tokens), guess))
        return drafts

    def prefill(self, requests: list[Request]) -> None:
        for request in requests:
            self._indexes.setdefault(request.lease, _Index()).extend(request.token_ids)

    def release(self, leases: list[int]) -> None:
        for lease in leases:
            self._indexes.pop(lease, None)


class _Index:
    """Where each run of tokens was last followed by another token."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._num_indexed = 0

    def extend(self, tokens: list[int]) -> None:
        for size in _SIZES:
            for end in range(max(size, self._num_indexed), len(tokens)):
                self._ends[tuple(tokens[end - size : end])] = end
        self._num_indexed = len(tokens)

    def find(self, tokens: list[int], sizes: tuple[int, ...]) -> int | None:
        self.extend(tokens)
        ends = (self._ends.get(tuple(tokens[-size:])) for size in sizes)
        return next((end for end in ends if end is not None), None)
