"""Notices a rank or drafter that hangs while it starts. No stage has a deadline while they work."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any, TypeVar

import psutil
import ray
from ray.exceptions import RayError

from specray.models.specs.model import Source
from specray.serve.activity import Activity, read_activity
from specray.serve.actors import Process, WorkerHandle
from specray.serve.watch import CHECKS_PER_TIMEOUT, until_idle
from specray.worker.settings import WorkerSettings

logger = logging.getLogger(__name__)

T = TypeVar("T")
# Both are in units of `hang_timeout_s`.
_IDLE_TIMEOUTS = 3
_DOWNLOAD_IDLE_TIMEOUTS = 30  # long enough for the hub's client to retry a stalled connection


class StartupHangError(Exception):
    """Its message names the stage and the processes."""


class StartupWatch:
    def __init__(self, hang_timeout_s: float) -> None:
        self._timeout_s = hang_timeout_s

    async def locate(self, worker: WorkerHandle) -> Process:
        """Returns once Ray has started the worker, however long that takes.

        Until then there is no process to look at, so a hang looks like a cluster without room.
        Nothing has been loaded yet, so the worker is simply asked for again, at longer intervals.
        """
        num_timeouts = _IDLE_TIMEOUTS
        while not worker.process:
            answer = asyncio.ensure_future(worker.actor.locate.remote())
            try:
                for _ in range(num_timeouts * CHECKS_PER_TIMEOUT):
                    await asyncio.wait([answer], timeout=self._timeout_s / CHECKS_PER_TIMEOUT)
                if answer.done():
                    worker.process = answer.result()
                    continue
            finally:
                answer.cancel()
            logger.warning(
                "Ray has not started %s in %g s: there is no room, or it hangs. Asking again.",
                worker.name,
                num_timeouts * self._timeout_s,
            )
            worker.replace()
            num_timeouts = min(2 * num_timeouts, _DOWNLOAD_IDLE_TIMEOUTS)
        return worker.process

    async def download(self, workers: Sequence[WorkerHandle], settings: WorkerSettings) -> None:
        """Fetches the weights that are on the hub."""
        if sources := [each for each in (settings.model, settings.head) if each and each.revision]:
            fetching = asyncio.gather(*(each.actor.download.remote(sources) for each in workers))
            await self.run(workers, "downloading the weights", fetching, sources)

    async def run(
        self,
        workers: Sequence[WorkerHandle],
        stage: str,
        work: Awaitable[T],
        downloads: Sequence[Source] = (),
    ) -> T:
        """The result of `work`, which these workers do together. Raises if they hang."""
        readers = {
            f"{each.name} (pid {at.pid} on node {at.node[:8]})": partial(_read, at, downloads)
            for each in workers
            if (at := each.process)
        }
        idle_timeout_s = self._timeout_s * (
            _DOWNLOAD_IDLE_TIMEOUTS if downloads else _IDLE_TIMEOUTS
        )
        working = asyncio.ensure_future(work)
        watching = asyncio.create_task(until_idle(readers, self._timeout_s, idle_timeout_s))
        try:
            await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise StartupHangError(f"the start hangs while {stage}: {watching.result()}")
            return working.result()
        finally:
            working.cancel()
            watching.cancel()


async def _read(process: Process, downloads: Sequence[Source]) -> Activity | None:
    try:
        if process.node == Process.current().node:
            return await asyncio.to_thread(read_activity, process.pid, downloads)
        task: Any = ray.remote(read_activity).options(
            num_cpus=0,
            scheduling_strategy="DEFAULT",  # outside the Router's placement group
            label_selector={"ray.io/node-id": process.node},
        )
        reading: Activity = await task.remote(process.pid, downloads)
        return reading
    except (psutil.Error, RayError):  # Ray itself reports a process or node that is gone
        return None
