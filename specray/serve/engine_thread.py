"""Runs the engine beside an event loop, so that streaming overlaps the next step."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Callable
from functools import partial

from specray.engine.engine import Engine
from specray.engine.request import Job, Output
from specray.serve.metrics import ReplicaMetrics

# Streams together send about this many messages a second; beyond it, they send larger ones.
_MESSAGES_PER_SECOND = 1000


class _Mailbox:
    def __init__(self, streams: bool) -> None:
        self.streams = streams
        self.outputs: list[Output] = []
        self.ready = asyncio.Event()


class EngineThread:
    """Its methods belong to the event loop. The engine is touched only between its steps."""

    def __init__(
        self, engine: Engine, heartbeat_s: float, on_failure: Callable[[BaseException], None]
    ) -> None:
        self._engine = engine
        self._heartbeat_s = heartbeat_s
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._mailboxes: dict[str, _Mailbox] = {}  # by job id
        self.metrics = ReplicaMetrics()
        threading.Thread(target=self._run, daemon=True, name="engine").start()

    async def generate(self, jobs: list[Job], streams: bool) -> AsyncGenerator[list[Output], None]:
        """Without `streams`, it yields when a job ends.

        Either way it yields at least once a beat, if only nothing: silence means a hang.
        """
        for job in jobs:
            self._engine.check(job)
        mailbox, unfinished = _Mailbox(streams), {job.id for job in jobs}
        for job in jobs:
            self.metrics.begin(job)
            self._mailboxes[job.id] = mailbox
            self._commands.put(partial(self._engine.add, job))
        try:
            while unfinished:
                beat = self._loop.call_later(self._heartbeat_s, mailbox.ready.set)
                await mailbox.ready.wait()
                beat.cancel()
                mailbox.ready.clear()
                outputs, mailbox.outputs = mailbox.outputs, []
                unfinished -= {output.id for output in outputs if output.finish_reason}
                yield outputs
                if unfinished:
                    await asyncio.sleep(
                        min(len(self._mailboxes) / _MESSAGES_PER_SECOND, self._heartbeat_s)
                    )
        finally:
            self.abort(list(unfinished))

    def abort(self, job_ids: list[str]) -> None:
        for job_id in job_ids:
            if self._mailboxes.pop(job_id, None):
                self.metrics.end(job_id, "abort")
                self._commands.put(partial(self._engine.abort, job_id))

    def _run(self) -> None:
        try:
            while True:
                while not self._engine.has_work or not self._commands.empty():
                    self._commands.get()()
                if outputs := self._engine.step():
                    self._loop.call_soon_threadsafe(self._deliver, outputs)
        except BaseException as error:
            self._on_failure(error)

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if mailbox := self._mailboxes.get(output.id):
                mailbox.outputs.append(output)
                self.metrics.note(output)
                if output.finish_reason:
                    del self._mailboxes[output.id]
                    self.metrics.end(output.id, output.finish_reason)
                if output.finish_reason or mailbox.streams:
                    mailbox.ready.set()
