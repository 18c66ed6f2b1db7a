"""An arm is one server with one setting."""

import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple, Protocol

from specray.errors import SpecrayError

Chat = list[dict[str, str]]


class Counts(NamedTuple):
    """What a server has said of an answer so far; None for what it has not."""

    tokens: int | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    steps: int | None = None

    def updated(self, latest: "Counts") -> "Counts":
        return Counts(*(old if new is None else new for old, new in zip(self, latest, strict=True)))


class Event(NamedTuple):
    has_tokens: bool
    counts: Counts


class Totals(NamedTuple):
    """The counters of a server's /status, since it started."""

    target_passes: float
    verify_s: float
    draft_s: float

    @classmethod
    def of(cls, status: Mapping[str, Any]) -> "Totals":
        return cls(*(sum(each[name] for each in status["replicas"]) for name in cls._fields))


class Arm(Protocol):
    name: str

    async def open(self) -> None:
        """Connect, within the event loop that will use it."""

    def stream(self, chat: Chat, settings: Mapping[str, Any]) -> AsyncIterator[Event]:
        """`settings` are request fields, and the arm's own override them."""

    async def totals(self) -> Totals | None:
        return None

    async def close(self) -> None: ...


class RequestTiming(NamedTuple):
    """One request. Times count from when it was sent."""

    first_s: float
    last_s: float
    first_tokens: int  # those that came at `first_s`
    tokens: int
    prompt_tokens: int | None
    cached_tokens: int | None
    steps: int | None


async def read(events: AsyncIterator[Event]) -> RequestTiming:
    """Tokens are the server's count, not chunks, which may hold a whole draft."""
    start, times, counts, first_tokens = time.perf_counter(), [], Counts(), 0
    async for event in events:
        counts = counts.updated(event.counts)
        if event.has_tokens:
            times.append(time.perf_counter() - start)
            first_tokens = first_tokens or counts.tokens or 1
    if not times or not counts.tokens:
        raise SpecrayError("the stream had no tokens, or no usage to count them by")
    return RequestTiming(times[0], times[-1], first_tokens, counts.tokens, *counts[1:])
