"""Bounds the work that a request's own schema can cause."""

import time


class TooComplexError(Exception):
    """The work was given up, which says nothing on whether the schema or the value is valid."""


class Deadline:
    """Counts this thread's processor time, so that a busy machine changes no outcome."""

    def __init__(self, seconds: float) -> None:
        self._end = time.thread_time() + seconds

    @property
    def has_passed(self) -> bool:
        return time.thread_time() >= self._end

    def check(self) -> float:
        """Returns the seconds that are left, and raises if none are."""
        if (left := self._end - time.thread_time()) <= 0:
            raise TooComplexError("it takes too long")
        return left
