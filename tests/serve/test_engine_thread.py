"""The hand-over between the event loop and the engine's thread, with an engine that only echoes."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from specray.protocol.jobs import Job, Output
from specray.serve.engine_thread import EngineThread, MessagePacer


class EchoEngine:
    """Each step gives a token to the first job only, and waits for the test's permission."""

    def __init__(self):
        self.job_ids, self.batch_sizes = [], []
        self.may_step = threading.Semaphore(0)

    @property
    def has_work(self):
        return bool(self.job_ids)

    def check(self, job):
        pass

    def add(self, job):
        self.job_ids.append(job.id)

    def abort(self, job_id):
        self.job_ids.remove(job_id)

    def step(self):
        self.batch_sizes.append(len(self.job_ids))
        self.may_step.acquire()
        return [Output(self.job_ids[0], [1], [], None, 0, 0, 0)]


def jobs(name, count):
    return [Job(f"{name}{number}", [1], 9) for number in range(count)]


def test_a_thousand_waiting_jobs_do_not_slow_a_stream(monkeypatch):
    pauses, engine = [], EchoEngine()

    async def sleep(seconds):
        pauses.append(seconds)
        clock.now += seconds

    async def stream():
        thread, loop = EngineThread(engine, 60, pytest.fail), asyncio.get_running_loop()
        batches = thread.generate(jobs("stream", 1), streams=True)
        engine.may_step.release()
        await anext(batches)
        waiting = asyncio.ensure_future(anext(thread.generate(jobs("wait", 1024), streams=True)))
        await asyncio.sleep(0)
        with monkeypatch.context() as patch:
            clock.now = loop.time()
            patch.setattr(loop, "time", lambda: clock.now)
            # Only for this module: a server of other tests may be sleeping on its own thread.
            patch.setattr("specray.serve.engine_thread.asyncio", SimpleNamespace(sleep=sleep))
            for _ in range(5):
                engine.may_step.release()
                await anext(batches)
        waiting.cancel()

    clock = SimpleNamespace()
    asyncio.run(stream())
    assert engine.batch_sizes[-1] == 1025
    assert pauses == pytest.approx([0.001] * 5)


def test_streams_share_a_thousand_messages_a_second_and_no_pause_is_long():
    pacer, due = MessagePacer(max_pause_s=0.25), [0.0] * 50
    for _ in range(2000):  # each stream sends as soon as it may
        now = due.pop(due.index(min(due)))
        due.append(now + pacer.pause_after_message(now))
    assert max(due) == pytest.approx(2.0)
    assert max(pacer.pause_after_message(10.0) for _ in range(5000)) == 0.25
    assert pacer.pause_after_message(10.3) == 0.001


def test_no_step_runs_between_two_jobs_of_one_call():
    async def ask():
        thread = EngineThread(engine, 60, pytest.fail)
        put = thread._commands.put

        def put_and_wait_for_a_step(command):
            put(command)
            assert stepping.wait(60)

        thread._commands = SimpleNamespace(
            put=put_and_wait_for_a_step, get=thread._commands.get, empty=thread._commands.empty
        )
        engine.may_step.release()
        await anext(thread.generate(jobs("choice", 8), streams=True))

    def step():
        outputs = EchoEngine.step(engine)
        stepping.set()
        return outputs

    engine, stepping = EchoEngine(), threading.Event()
    engine.step = step
    asyncio.run(ask())
    assert engine.batch_sizes[0] == 8
