"""Notices a process that is alive but does nothing.

Watchers count their own wake-ups instead of reading the clock, so that a pause of the whole
machine is not mistaken for a hang.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from specray.serve.channel import Channel

CHECKS_PER_TIMEOUT = 4  # pings, heartbeats and checks of progress


async def until_closed(channel: Channel[Any, Any]) -> None:
    await asyncio.shield(asyncio.wrap_future(channel.closed))


async def until_stalled(channel: Channel[Any, Any], timeout_s: float, step_s: float) -> None:
    """Returns when one plan has taken `timeout_s` longer than `step_s`."""
    waited_s, last = 0.0, None
    while waited_s < timeout_s + step_s:
        await asyncio.sleep(timeout_s / CHECKS_PER_TIMEOUT)
        waited_s = (
            waited_s + timeout_s / CHECKS_PER_TIMEOUT
            if channel.awaited == last is not None
            else 0.0
        )
        last = channel.awaited


async def until_silent(actor: Any, timeout_s: float) -> None:
    """Returns when the actor leaves a ping unanswered. This also covers an idle engine."""
    while True:
        await asyncio.sleep(timeout_s / CHECKS_PER_TIMEOUT)
        ping = asyncio.ensure_future(actor.ping.remote())
        for _ in range(CHECKS_PER_TIMEOUT):
            await asyncio.wait([ping], timeout=timeout_s / CHECKS_PER_TIMEOUT)
        if not ping.done() or ping.exception():
            return


async def first_of(causes: Mapping[str, Awaitable[None]]) -> str:
    """The name of the coroutine that returns first. The others are cancelled."""
    tasks = {asyncio.ensure_future(coroutine): name for name, coroutine in causes.items()}
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(name for task, name in tasks.items() if task in done)
    finally:
        for task in tasks:
            task.cancel()


class PingWatchdog:
    """Calls `on_silence` once `reset` has not been called for `timeout_s`."""

    def __init__(self, timeout_s: float, on_silence: Callable[[], None]) -> None:
        self._num_missed = 0
        threading.Thread(target=self._watch, args=(timeout_s, on_silence), daemon=True).start()

    def reset(self) -> None:
        self._num_missed = 0

    def _watch(self, timeout_s: float, on_silence: Callable[[], None]) -> None:
        while self._num_missed <= CHECKS_PER_TIMEOUT:
            time.sleep(timeout_s / CHECKS_PER_TIMEOUT)
            self._num_missed += 1
        on_silence()
