"""Notices a process that is alive but does nothing.

Watchers count their own wake-ups instead of reading the clock, so that a pause of the whole
machine is not mistaken for a hang.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from specray.serve.activity import Activity, Progress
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


async def until_idle(
    readers: Mapping[str, Callable[[], Awaitable[Activity | None]]],
    timeout_s: float,
    idle_timeout_s: float,
) -> str:
    """Returns the cause once one process is stopped for `timeout_s`, or none of them works.

    They are judged together, since ranks wait for the slowest. `readers` has one for each process,
    by its name. A reading that fails is no sign of a hang.
    """
    period_s, idle_s = timeout_s / CHECKS_PER_TIMEOUT, 0.0
    progress = {name: Progress() for name in readers}
    num_stopped = dict.fromkeys(readers, 0)  # readings in a row
    while idle_s < idle_timeout_s:
        await asyncio.sleep(period_s)
        idle_s += period_s
        readings = await asyncio.gather(*(read() for read in readers.values()))
        for name, now in zip(readers, readings, strict=True):
            if not now or progress[name].advances(now):
                idle_s = 0.0
            num_stopped[name] = num_stopped[name] + 1 if now and now.is_stopped else 0
            if num_stopped[name] > CHECKS_PER_TIMEOUT:
                return f"{name} has been stopped for {timeout_s:g} s"
    return f"nothing has been computed or read for {idle_timeout_s:g} s by {', '.join(readers)}"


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
