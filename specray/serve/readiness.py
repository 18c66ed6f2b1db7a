"""Whether another process can serve, known quickly even while that process is busy."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable


class Readiness:
    def __init__(self, ask: Callable[[], Awaitable[bool]], wait_s: float) -> None:
        self.last_answer: bool | None = None
        self._ask = ask
        self._wait_s = wait_s
        self._asking: asyncio.Task[None] | None = None

    async def get(self) -> bool:
        """If the answer takes longer than `wait_s`, this gives the one before."""
        timeout = None if self.last_answer is None else self._wait_s
        await asyncio.wait([self.refresh()], timeout=timeout)
        return bool(self.last_answer)

    def refresh(self) -> asyncio.Task[None]:
        """All callers share one question."""
        if not self._asking or self._asking.done():
            # In an empty context, or Serve would take its call for part of the current request.
            self._asking = asyncio.create_task(self._update(), context=contextvars.Context())
        return self._asking

    async def _update(self) -> None:
        self.last_answer = await self._ask()
