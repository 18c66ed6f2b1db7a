"""Runs the engine beside an event loop, so that streaming overlaps the next step."""

import asyncio
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from functools import partial

from specray.engine.engine import Engine
from specray.protocol.jobs import Job, Output
from specray.serve.metrics import ReplicaMetrics

_MESSAGE_INTERVAL_S = 0.001  # Serve carries about a thousand messages a second
_MAX_PAUSE_S = 0.25


class MessagePacer:
    """Limits the rate of all calls' messages together. A call that pauses sends larger ones."""

    def __init__(self, max_pause_s: float) -> None:
        self._max_pause_s = max_pause_s
        self._busy_until = 0.0

    def pause_after_message(self, now: float) -> float:
        """Counts one message, and returns how long its sender should wait before the next."""
        backlog_s = max(self._busy_until - now, 0.0)
        pause_s = min(backlog_s + _MESSAGE_INTERVAL_S, self._max_pause_s)
        self._busy_until = now + pause_s
        return pause_s


class _OutputBuffer:
    """The outputs of one call's jobs that have not been sent yet."""

    def __init__(self, streams: bool) -> None:
        self.streams = streams
        self.outputs: list[Output] = []
        self.ready = asyncio.Event()
        self.admitted_at = self.first_token_at = 0.0
        self._has_sent = False

    def take(self) -> list[Output]:
        """At most one prompt's logprobs, since a message is pickled without a break."""
        scored = (end for end, output in enumerate(self.outputs, 1) if output.prompt_logprobs)
        end = next(scored, len(self.outputs))
        outputs, self.outputs = self.outputs[:end], self.outputs[end:]
        if not self.outputs:
            self.ready.clear()
        if outputs and not self._has_sent:
            self._has_sent, now = True, time.monotonic()
            ages_s = now - self.admitted_at, now - self.first_token_at
            outputs[0] = outputs[0]._replace(ages_s=ages_s)
        return outputs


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
        self._buffers: dict[str, _OutputBuffer] = {}  # by job id
        self._pacer = MessagePacer(min(_MAX_PAUSE_S, heartbeat_s))
        self.metrics = ReplicaMetrics()
        engine.on_admission = self._note_admission
        threading.Thread(target=self._run, daemon=True, name="engine").start()

    async def generate(self, jobs: list[Job], streams: bool) -> AsyncGenerator[list[Output], None]:
        """Yields the jobs' new outputs; without `streams`, only when a job ends.

        It yields an empty list after `heartbeat_s` without any, since the Gateway takes silence
        for a hang.
        """
        for job in jobs:
            self._engine.check(job)
        buffer, unfinished = _OutputBuffer(streams), {job.id for job in jobs}
        for job in jobs:
            self.metrics.begin(job)
            self._buffers[job.id] = buffer
        # One command, so that no step runs between two of the jobs.
        self._commands.put(partial(self._add, jobs))
        try:
            while unfinished:
                heartbeat = self._loop.call_later(self._heartbeat_s, buffer.ready.set)
                await buffer.ready.wait()
                heartbeat.cancel()
                outputs = buffer.take()
                unfinished -= {output.id for output in outputs if output.finish_reason}
                yield outputs
                if outputs and unfinished:
                    await asyncio.sleep(self._pacer.pause_after_message(self._loop.time()))
        finally:
            self.abort(list(unfinished))

    def abort(self, job_ids: list[str]) -> None:
        running = [job_id for job_id in job_ids if self._buffers.pop(job_id, None)]
        for job_id in running:
            self.metrics.end(job_id, "abort")
        if running:
            self._commands.put(partial(self._abort, running))

    def _add(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._engine.add(job)

    def _abort(self, job_ids: list[str]) -> None:
        for job_id in job_ids:
            self._engine.abort(job_id)

    def _note_admission(self, job: Job) -> None:
        if (buffer := self._buffers.get(job.id)) and not buffer.admitted_at:
            buffer.admitted_at = time.monotonic()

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
            if buffer := self._buffers.get(output.id):
                buffer.outputs.append(output)
                buffer.first_token_at = buffer.first_token_at or time.monotonic()
                self.metrics.record(output)
                if output.finish_reason:
                    del self._buffers[output.id]
                    self.metrics.end(output.id, output.finish_reason)
                if output.finish_reason or buffer.streams:
                    buffer.ready.set()
