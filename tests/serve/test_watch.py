import asyncio
import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import ray

from specray.models.specs.model import Source
from specray.serve import actors, startup
from specray.serve.activity import Activity, Progress, read_activity
from specray.serve.actors import Process, WorkerHandle
from specray.serve.startup import StartupHangError, StartupWatch
from specray.serve.watch import first_of, until_idle, until_stalled
from tests.support.server import wait_for

MIB = 1 << 20
NUM_READINGS = 60  # five times as many as make an idle process a hang


def verdict(next_awaited):
    async def watch():
        channel = SimpleNamespace(awaited=next_awaited(0))

        async def work():
            for tick in range(200):
                channel.awaited = next_awaited(tick)
                await asyncio.sleep(0.001)

        return await first_of({"hung": until_stalled(channel, 0.04, 0), "well": work()})

    return asyncio.run(watch())


def test_one_endless_step_is_a_hang_but_idleness_and_many_steps_are_not():
    assert verdict(lambda tick: 7) == "hung"
    assert verdict(lambda tick: None) == "well"
    assert verdict(lambda tick: tick) == "well"


def idle(tick):
    """Every 5 s. Ray's threads take 2% of a core in turns, and move a few bytes."""
    return Activity(5.0 * tick, False, 0.1 * tick, 9000 * tick, 0, frozenset({tick % 7}), 0)


def stopped(tick):
    return idle(0)._replace(time_s=5.0 * tick, is_stopped=True, runnable=frozenset())


def computing(tick):
    return idle(tick)._replace(cpu_s=1.0 * tick)


def judge(*ranks):
    """The cause of the hang, or None. A rank is a function from a reading's number to it."""

    def reader(rank):
        readings = map(rank, range(NUM_READINGS))

        async def read():
            for reading in readings:
                return reading
            raise EOFError

        return read

    readers = {f"rank {number}": reader(rank) for number, rank in enumerate(ranks)}
    with contextlib.suppress(EOFError):
        return asyncio.run(until_idle(readers, 2**-10, 3 * 2**-10))


@pytest.mark.parametrize(
    "rank",
    [
        pytest.param(computing, id="compiling"),
        pytest.param(lambda t: idle(t)._replace(runnable=frozenset({9})), id="starved"),
        pytest.param(lambda t: idle(t)._replace(io_bytes=t * MIB // 8), id="slow disk"),
        pytest.param(lambda t: idle(t)._replace(resident_bytes=t * MIB // 8), id="mapped file"),
        pytest.param(lambda t: idle(t)._replace(downloaded_bytes=t // 10), id="download in bursts"),
        pytest.param(lambda t: computing(t)._replace(is_stopped=t % 5 > 0), id="short pauses"),
        pytest.param(lambda t: None, id="no reading"),
    ],
)
def test_a_slow_start_is_no_hang_nor_is_waiting_for_it(rank):
    assert judge(rank) is None
    assert judge(idle, rank) is None


def test_ranks_that_all_wait_hang():
    assert judge(idle, idle).endswith("by rank 0, rank 1")
    assert judge(lambda tick: computing(min(tick, 30))._replace(time_s=tick, runnable=frozenset()))


def test_a_stopped_rank_hangs_though_another_spins_in_a_collective():
    assert judge(computing, stopped).startswith("rank 1 has been stopped")


@contextlib.contextmanager
def running(program):
    """It runs `program` for each line of its input, and then answers with a line."""
    loop = f"import os, subprocess, sys\nfor _ in sys.stdin:\n {program}\n print(flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-S", "-c", loop], bufsize=0, **pipes) as process:

        def run():
            process.stdin.write(b"\n")
            process.stdout.readline()
            wait_for(lambda: process.status() == psutil.STATUS_SLEEPING, 30, "it to sleep")

        run()
        yield process, run


def test_a_real_process_that_reads_advances_and_one_that_waits_does_not():
    with running(f"open('/dev/zero', 'rb').read({2 * MIB})") as (process, run):
        progress = Progress()
        progress.advances(read_activity(process.pid))
        assert not progress.advances(read_activity(process.pid))
        run()
        assert progress.advances(read_activity(process.pid))


def test_a_reading_shows_a_compiler_that_has_ended_and_a_stop():
    compiler = "import time\nwhile time.process_time() < 0.2: pass"
    with running(f"subprocess.run([sys.executable, '-S', '-c', {compiler!r}])") as (process, run):
        before = read_activity(process.pid)
        run()
        process.suspend()
        try:
            wait_for(lambda: read_activity(process.pid).is_stopped, 30, "the stop")
        finally:
            process.resume()
        assert not before.is_stopped
        assert read_activity(process.pid).cpu_s - before.cpu_s > 0.15


def test_a_reading_shows_a_child_that_wants_a_core():
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as child:
        try:
            wait_for(lambda: child.pid in read_activity(os.getpid()).runnable, 30, "the child")
        finally:
            child.kill()


def test_waiting_for_the_download_of_another_process_advances(tmp_path):
    downloads = [Source("org/model", "0" * 40, download_dir=str(tmp_path))]
    with running("pass") as (process, _):
        progress = Progress()
        progress.advances(read_activity(process.pid, downloads))
        (blobs := tmp_path / "models--org--model/blobs").mkdir(parents=True)
        (blobs / "abc.incomplete").write_bytes(os.urandom(10_000))
        assert progress.advances(read_activity(process.pid, downloads))
        assert not progress.advances(read_activity(process.pid, downloads))


def actor(**methods):
    return SimpleNamespace(**{name: SimpleNamespace(remote=f) for name, f in methods.items()})


def test_a_download_may_stall_for_longer_than_any_other_stage(monkeypatch):
    async def stall(downloads):
        ticks, recovered = iter(range(10_000)), asyncio.Event()

        async def read(*_):
            if (tick := next(ticks)) == NUM_READINGS:
                recovered.set()
            return idle(tick)

        monkeypatch.setattr(startup, "_read", read)
        rank = WorkerHandle("target", "rank 0", actor, Process("0123456789", 7))
        return await StartupWatch(2**-10).run([rank], "waiting", recovered.wait(), downloads)

    assert asyncio.run(stall([Source("org/model", "0" * 40)]))
    with pytest.raises(StartupHangError, match=r"while waiting: .* \(pid 7 on node 01234567\)"):
        asyncio.run(stall([]))


def test_a_worker_that_never_answers_is_asked_for_again(monkeypatch):
    killed, process = [], Process("node", 7)
    monkeypatch.setattr(ray, "kill", killed.append)
    silent = actor(locate=lambda: asyncio.Event().wait())
    spawn = iter([silent, actor(locate=lambda: asyncio.sleep(0, process))]).__next__
    worker = WorkerHandle("target", "rank 0", spawn)
    assert asyncio.run(StartupWatch(2**-10).locate(worker)) == process
    assert killed == [silent]


def test_niced_workers_cause_one_warning_with_the_remedy(caplog):
    def check(added):
        answering = actor(added_niceness=lambda: asyncio.sleep(0, added))
        asyncio.run(WorkerHandle("target", "rank 0", lambda: answering).check_niceness())

    actors._warn_of_niceness.cache_clear()
    for added in (0, 15, 15):
        check(added)
    (line,) = caplog.messages
    assert "by 15" in line
    assert "RAY_worker_niceness=0" in line
