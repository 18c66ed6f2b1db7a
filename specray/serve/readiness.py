"""Whether any replica can serve, known quickly even while the replicas are busy."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

logger = logging.getLogger(__name__)

_WAIT_S = 0.3


class Readiness:
    def __init__(self, ask_replicas: Callable[[], Awaitable[Sequence[object]]]) -> None:
        self._ask_replicas = ask_replicas
        self._asking: asyncio.Task[None] | None = None
        self._is_ready: bool | None = None

    async def get(self) -> bool:
        """All callers share one question. If its answer is late, they get the one before."""
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        await asyncio.wait([self._asking], timeout=None if self._is_ready is None else _WAIT_S)
        return bool(self._is_ready)

    async def _ask(self) -> None:
        was_ready, self._is_ready = self._is_ready, bool(await self._ask_replicas())
        if was_ready and not self._is_ready:
            logger.error("No replica can serve.")
        elif was_ready is False and self._is_ready:
            logger.info("A replica can serve again.")
