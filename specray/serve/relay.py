"""The Gateway's calls to the Routers. A request that loses its replica goes on at another."""

import asyncio
import itertools
import logging
import time
import uuid
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from specray.api.completion import Completion
from specray.api.generation import Generation
from specray.errors import SpecrayError, UnavailableError

logger = logging.getLogger(__name__)

_BROADCAST_TIMEOUT_S = 3.0
_LOSSES = (RayError, RayServeException, StopAsyncIteration)


class Patience(NamedTuple):
    hang_timeout_s: float
    max_retries: int
    recovery_timeout_s: float


class Relay:
    def __init__(self, router: Any, model: str, patience: Patience) -> None:
        self.num_resumed = 0
        self._router = router
        self._model = model
        self._patience = patience

    async def generate(
        self, generation: Generation, streams: bool
    ) -> AsyncGenerator[list[Completion], None]:
        streams = streams or generation.has_stop_strings
        request_id, num_losses, heard_at = uuid.uuid4().hex, 0, time.monotonic()
        for attempt in itertools.count():
            call = self._router.generate.options(stream=True, session_id=f"{request_id}-{attempt}")
            messages, heard = call.remote(generation.jobs, streams, self._model), False
            try:
                while not generation.finished:
                    async with asyncio.timeout(self._patience.hang_timeout_s):
                        message = await anext(messages)
                    if isinstance(message, SpecrayError):
                        raise message
                    if pieces := generation.feed(message):
                        yield pieces
                    if (stopped := generation.take_stopped()) and not generation.finished:
                        await self.ask_all("abort", stopped)
                    heard, heard_at = True, time.monotonic()
                return
            except TimeoutError:  # with no replica ready, Serve holds the call
                lost = heard
            except _LOSSES as error:
                logger.warning("A request lost its replica: %s", type(error).__name__)
                lost, heard_at = True, time.monotonic()
            finally:
                messages.cancel()
            num_losses += lost
            self._check_patience(num_losses, time.monotonic() - heard_at)
            self.num_resumed += lost
            generation.resume()

    async def ask_all(self, method: str, *arguments: object) -> list[Any]:
        """The answers of the Routers that give one in time."""
        try:
            async with asyncio.timeout(_BROADCAST_TIMEOUT_S):
                # The public `results_async` would drop all answers if one Router hangs.
                results = await self._router.broadcast(
                    method, *arguments
                )._fetch_replica_results_async()
        except (RayError, RayServeException, TimeoutError):
            return []
        answers = await asyncio.gather(
            *(asyncio.wait_for(result.get_async(), _BROADCAST_TIMEOUT_S) for result in results),
            return_exceptions=True,
        )
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    def _check_patience(self, num_losses: int, waited_s: float) -> None:
        if num_losses > self._patience.max_retries:
            raise UnavailableError(
                f"the request lost its replica {num_losses} time(s), which it may have caused"
            )
        if waited_s > self._patience.recovery_timeout_s:
            raise UnavailableError(f"no replica has been ready for {waited_s:.0f} s")
