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
from specray.api.record import RequestRecord
from specray.errors import SpecrayError, UnavailableError
from specray.serve.ray_compat import results_by_replica

logger = logging.getLogger(__name__)

_BROADCAST_TIMEOUT_S = 3.0
_PROBATION_S = 0.5  # of answering, which takes a request past the point where its replica died
_REPLICA_LOST = (RayError, RayServeException, StopAsyncIteration)


class RetryPolicy(NamedTuple):
    hang_timeout_s: float
    max_retries: int
    recovery_timeout_s: float


class _Probation:
    """Requests begin their last attempt one at a time, so one that kills replicas fails alone."""

    def __init__(self, lock: asyncio.Lock) -> None:
        self.is_passed = False
        self._lock = lock
        self._holds = False
        self._timer: asyncio.TimerHandle | None = None

    async def begin(self) -> None:
        self._holds = await self._lock.acquire()

    def pass_soon(self) -> None:
        if self._holds and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_PROBATION_S, self._pass)

    def end(self) -> None:
        if self._holds:
            self._holds = False
            self._lock.release()

    def _pass(self) -> None:
        self.is_passed = self._holds
        self.end()


class Relay:
    def __init__(self, router: Any, model: str, retries: RetryPolicy) -> None:
        self.num_resumed = 0
        self._router = router
        self._model = model
        self._retries = retries
        self._last_attempt = asyncio.Lock()
        self._num_blamed = 0  # requests that have failed for losing too many replicas

    async def generate(
        self, generation: Generation, streams: bool
    ) -> AsyncGenerator[list[Completion], None]:
        streams, record = streams or generation.needs_streaming, RequestRecord.current()
        request_id, num_losses, last_message_at = uuid.uuid4().hex, 0, time.monotonic()
        for attempt in itertools.count():
            probation = _Probation(self._last_attempt)
            if 0 < num_losses == self._retries.max_retries:
                await probation.begin()
                streams = True
            num_blamed = self._num_blamed
            call = self._router.generate.options(stream=True, session_id=f"{request_id}-{attempt}")
            messages, answered = call.remote(generation.jobs, streams, self._model), False
            try:
                while not generation.finished:
                    async with asyncio.timeout(self._retries.hang_timeout_s):
                        message = await anext(messages)
                    if isinstance(message, SpecrayError):
                        raise message
                    if message:
                        probation.pass_soon()
                        if ages_s := message[0].ages_s:
                            record.note_start(*ages_s)
                    if pieces := await generation.feed_async(message):
                        record.note_pieces(pieces)
                        yield pieces
                    if (stopped := generation.take_stopped()) and not generation.finished:
                        await self.ask_all("abort", stopped)
                    answered, last_message_at = True, time.monotonic()
                return
            except TimeoutError:  # with no replica ready, Serve holds the call
                lost = answered
            except _REPLICA_LOST as error:
                details = {"fields": {"id": record.id, "cause": type(error).__name__}}
                logger.warning("A request lost its replica.", extra=details)
                lost, last_message_at = True, time.monotonic()
            finally:
                probation.end()
                messages.cancel()
            # After a passed probation, a loss is blamed on a later request's probation, if any.
            has_other_suspect = self._last_attempt.locked() or self._num_blamed > num_blamed
            num_losses += lost and not (probation.is_passed and has_other_suspect)
            self._check_retries(num_losses, time.monotonic() - last_message_at)
            self.num_resumed += lost
            record.num_resumed += lost
            generation.resume()

    async def ask_all(
        self, method: str, *arguments: object, timeout_s: float = _BROADCAST_TIMEOUT_S
    ) -> list[Any]:
        """The answers of the Routers that give one in time."""
        try:
            async with asyncio.timeout(timeout_s):
                results = await results_by_replica(self._router.broadcast(method, *arguments))
        except (RayError, RayServeException, TimeoutError):
            return []
        answers = await asyncio.gather(
            *(asyncio.wait_for(result(), timeout_s) for result in results), return_exceptions=True
        )
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    def _check_retries(self, num_losses: int, waited_s: float) -> None:
        if num_losses > self._retries.max_retries:
            self._num_blamed += 1
            raise UnavailableError(
                f"the request lost its replica {num_losses} time(s), which it may have caused"
            )
        if waited_s > self._retries.recovery_timeout_s:
            raise UnavailableError(f"no replica has been ready for {waited_s:.0f} s")
