"""Decides, in Serve's proxy, which requests go on to the Gateway, and when.

The Gateway's own limit comes too late for a burst. The proxy takes in one connection or call in
each turn of its event loop, and forwarding makes those turns long. A burst would wait in the
kernel, where nothing counts it, with /health behind it. So requests are forwarded a few at a time,
and in between the proxy takes in, and refuses, all that have arrived.
"""

import asyncio
import contextlib
import contextvars
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

from specray.errors import OverloadedError, SpecrayError
from specray.serve.readiness import Readiness

logger = logging.getLogger(__name__)

# The Gateway's max_ongoing_requests is its limit on answers plus this. Serve sends that option to
# every proxy, which so learns the limit; and Serve itself never holds up a call such as /health.
SPARE_REQUESTS = 100_000

WINDOW = 8  # requests that are forwarded together
_MAX_INTAKE = 256  # rounds of intake between two windows, so that a lasting flood stops no request
_TURNS_PER_ARRIVAL = 4  # of the event loop, from accepting a connection to having its request
_GATEWAY_WAIT_S = 10.0  # a Gateway that is silent for longer is not ready
_HEALTH_WAIT_S = 0.4
_REPORT_PERIOD_S = 0.5


class Admission:
    """For one Gateway, whose methods `call_gateway` calls by name."""

    def __init__(self, call_gateway: Callable[..., Awaitable[Any]]) -> None:
        self.readiness = Readiness(self._ask_readiness, _HEALTH_WAIT_S)
        self._call_gateway = call_gateway
        self._unanswered: set[object] = set()
        self._num_arrived = self._num_forwarded = 0
        self._turn = asyncio.Lock()  # first come, first served
        self._pause: asyncio.Task[None] | None = None
        self._refusals: Counter[str] = Counter()  # by code; those that the Gateway has yet to hear
        self._reporting: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def admit(self, limit: int) -> AsyncIterator[Callable[[], None]]:
        """Waits for a request's turn, or refuses it. Yields what to call when its reply begins.

        A stream under way is the Gateway's to count, so this refuses nothing that has room there.
        """
        self._num_arrived += 1
        if (num_waiting := len(self._unanswered)) >= limit:
            raise OverloadedError(
                f"the queue is full, with {num_waiting} answers under way; try again shortly"
            )
        if self.readiness.last_answer is None:
            self.readiness.refresh()  # so that the first probe finds an answer, even in a burst
        request = object()
        self._unanswered.add(request)
        try:
            await self._wait_for_turn()
            yield lambda: self._unanswered.discard(request)
        finally:
            self._unanswered.discard(request)

    def count_refusal(self, error: SpecrayError) -> None:
        self._refusals[error.code] += 1
        if not self._reporting or self._reporting.done():
            self._reporting = _start(self._report())

    async def _ask_readiness(self) -> bool:
        try:
            return bool(await asyncio.wait_for(self._call_gateway("is_ready"), _GATEWAY_WAIT_S))
        except Exception:
            return False

    async def _wait_for_turn(self) -> None:
        async with self._turn:
            if self._pause:
                await asyncio.shield(self._pause)
            self._num_forwarded += 1
            if self._num_forwarded % WINDOW == 0:
                self._pause = _start(self._catch_up())

    async def _catch_up(self) -> None:
        """Returns when the Gateway has taken in the last window, and the proxy all new arrivals."""
        # The Gateway takes calls in order, so this one ends after the window's have begun. If it
        # fails, so will the requests, each with its own error.
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self._call_gateway("ping"), _GATEWAY_WAIT_S)
        for _ in range(_MAX_INTAKE):
            before = self._num_arrived
            for _ in range(_TURNS_PER_ARRIVAL):
                await asyncio.sleep(0)
            if self._num_arrived == before:
                return

    async def _report(self) -> None:
        while self._refusals:
            refusals, self._refusals = self._refusals, Counter()
            for code, count in refusals.items():
                try:
                    await self._call_gateway("count_refusals", code, count)
                except Exception as error:
                    logger.warning("%d refusals (%s) were not counted: %r", count, code, error)
            await asyncio.sleep(_REPORT_PERIOD_S)


def _start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """In an empty context, or Serve would take its calls for part of the current request."""
    return asyncio.create_task(work, context=contextvars.Context())
