"""Postpones full garbage collections while a request has very many objects.

A full collection visits every object while it holds the GIL, and Python starts several as the heap
grows. They would free nothing of the request's, whose objects form no cycles.
"""

import asyncio
import gc

# A request beyond either of these can have enough objects for a collection to take 50 ms.
_MANY_BYTES = 1 << 20
_MANY_LOGPROBS = 50_000
_PERIOD_S = 15.0  # longer than such a request takes to be read, or its reply to be written
# Collections of the middle generation, or about 4 million objects. So one still comes in the end.
_THRESHOLD = 500


class FullCollections:
    """Its methods belong to the event loop."""

    def __init__(self) -> None:
        self._usual = gc.get_threshold()
        self._timer: asyncio.TimerHandle | None = None

    def note_request(self, num_bytes: int) -> None:
        if num_bytes > _MANY_BYTES:
            self._postpone()

    def note_reply(self, num_logprobs: int) -> None:
        """Takes the number so far, with their alternatives."""
        if num_logprobs > _MANY_LOGPROBS:
            self._postpone()

    def _postpone(self) -> None:
        if self._timer:
            self._timer.cancel()
        else:
            self._usual = young, middle, _ = gc.get_threshold()
            gc.set_threshold(young, middle, gc.get_count()[2] + _THRESHOLD)
        self._timer = asyncio.get_running_loop().call_later(_PERIOD_S, self._resume)

    def _resume(self) -> None:
        self._timer = None
        gc.set_threshold(*self._usual)


full_collections = FullCollections()  # one, like the collector itself
