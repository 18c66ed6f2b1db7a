"""Sends the load. Arms take turns on the same prompts, so that a slow minute hits them all."""

import asyncio
import random
import secrets
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack
from itertools import product
from typing import Any, NamedTuple

from specray.bench.arm import Arm, Chat, RequestTiming, Totals, read
from specray.errors import SpecrayError

_WARM_UP = [{"role": "user", "content": "Count from one to ten."}]


class Load(NamedTuple):
    concurrency: int | None = None
    rate: float | None = None  # requests a second, at random times, however many are under way

    def __str__(self) -> str:
        return f"{self.concurrency} at once" if self.concurrency else f"{self.rate:g}/s"


class Run(NamedTuple):
    """One arm on one task's prompts, once."""

    arm: str
    load: Load
    task: str
    repeat: int
    seconds: float
    readings: list[RequestTiming]
    errors: list[str]
    totals: Totals | None  # what the run added


async def compare(
    arms: Sequence[Arm],
    tasks: Mapping[str, Sequence[Chat]],
    loads: Sequence[Load],
    settings: Mapping[str, Any],
    num_repeats: int,
) -> AsyncIterator[Run]:
    async with AsyncExitStack() as stack:
        for arm in arms:
            stack.push_async_callback(arm.close)
            try:
                await arm.open()
                await read(arm.stream(_WARM_UP, {**settings, "max_tokens": 16}))
            except SpecrayError as error:
                raise SpecrayError(f"the arm {arm.name} does not answer: {error}") from None
        for turn, (repeat, load, task) in enumerate(product(range(num_repeats), loads, tasks)):
            for arm in arms[:: -1 if turn % 2 else 1]:
                outcome = await _run(arm, tasks[task], load, settings)
                yield Run(arm.name, load, task, repeat, *outcome)


async def _run(
    arm: Arm, chats: Sequence[Chat], load: Load, settings: Mapping[str, Any]
) -> tuple[float, list[RequestTiming], list[str], Totals | None]:
    """Prompts are used again if there are too few to reach the concurrency."""
    count = max(len(chats), load.concurrency or 0)
    readings: dict[int, RequestTiming] = {}
    errors, slots = [], asyncio.Semaphore(load.concurrency or count)

    async def ask(number: int) -> None:
        # A new salt keeps a server from finding an earlier run's prompts, or its answers.
        fields = {**settings, "seed": number, "cache_salt": secrets.token_hex(8)}
        async with slots:
            try:
                readings[number] = await read(arm.stream(chats[number % len(chats)], fields))
            except SpecrayError as error:
                errors.append(error.brief)

    before, arrivals = await _totals(arm), random.Random(0)
    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for number in range(count):
            if load.rate and number:
                await asyncio.sleep(arrivals.expovariate(load.rate))
            group.create_task(ask(number))
    seconds, after = time.perf_counter() - start, await _totals(arm)
    added = before and after and Totals(*(b - a for a, b in zip(before, after, strict=True)))
    return seconds, [readings[number] for number in sorted(readings)], errors, added


async def _totals(arm: Arm) -> Totals | None:
    try:
        return await arm.totals()
    except SpecrayError:  # if the server is down, the run's requests report that
        return None
