"""Calls from a command to the Gateways of the Ray that it has joined."""

import asyncio
import functools
import threading
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from specray.errors import UnavailableError


def call_gateways(method: str, *arguments: object, timeout_s: float) -> list[Any]:
    """Each Gateway's answer. Raises UnavailableError if one is gone, or is too late."""

    async def call(names: list[str]) -> list[Any]:
        async with asyncio.timeout(timeout_s):
            calls = (serve.get_app_handle(name).broadcast(method, *arguments) for name in names)
            by_application = await asyncio.gather(*(each.results_async() for each in calls))
        return [answer for answers in by_application for answer in answers]

    try:
        applications = serve.status().applications.items()
        ours = [name for name, app in applications if {"Gateway", "Router"} <= set(app.deployments)]
        return asyncio.run_coroutine_threadsafe(call(ours), _running_loop()).result()
    except (RayError, RayServeException, TimeoutError) as error:
        raise UnavailableError("the Gateway does not answer") from error


@functools.cache
def _running_loop() -> asyncio.AbstractEventLoop:
    """In Serve's throughput mode, a handle stays bound to the loop that first used it.

    If that loop is not running when a replica is replaced, the handle never learns of the new one.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True, name="control").start()
    return loop
