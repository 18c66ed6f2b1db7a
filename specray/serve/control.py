"""Calls from a command to the Gateways of the Ray that it has joined."""

import asyncio
import functools
from typing import Any

from ray import serve


def call_gateways(method: str, *arguments: object, timeout_s: float) -> list[Any]:
    """Each Gateway's answer. Raises TimeoutError."""

    async def call(names: list[str]) -> list[Any]:
        async with asyncio.timeout(timeout_s):
            calls = (serve.get_app_handle(name).broadcast(method, *arguments) for name in names)
            by_application = await asyncio.gather(*(each.results_async() for each in calls))
        return [answer for answers in by_application for answer in answers]

    applications = serve.status().applications.items()
    ours = [name for name, each in applications if {"Gateway", "Router"} <= set(each.deployments)]
    return _runner().run(call(ours))


@functools.cache
def _runner() -> asyncio.Runner:
    """In Serve's throughput mode, a handle stays bound to the loop that first used it."""
    return asyncio.Runner()
