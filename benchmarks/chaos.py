"""Seeded streams on two replicas, while drafters, ranks, Routers and nodes are killed or paused.

    python -m benchmarks.chaos

The model is tiny, random and in float32. Each stream is compared with the same request answered in
this process, without speculation.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from specray import LLM, AsyncClient, Completion, SamplingParams
from specray.api.completion import join
from tests.support.cluster import Cluster
from tests.support.server import is_alive, wait_for
from tests.support.tiny import save_model, save_similar

NODE_CPUS = 9  # room for one replica
HANG_TIMEOUT_S = 5
VICTIMS = ("draft", "target", "router", "node")
FAULTS = [(victim, how) for how in ("killed", "paused") for victim in VICTIMS]


class Ask(NamedTuple):
    prompt: str
    sampling: SamplingParams
    options: dict[str, Any]


class Wave(NamedTuple):
    num_different: int
    num_resumed: int
    longest_pause_s: float
    recovery_s: float  # until all workers were ready again


def make_ask(seed: int) -> Ask:
    """Each kind has some state that a resumed request must rebuild."""
    kinds: list[tuple[dict[str, Any], dict[str, Any]]] = [
        ({"ignore_eos": True, "top_p": 0.9}, {}),
        ({"ignore_eos": True, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "n": 2}, {}),
        ({"min_tokens": 300, "stop": ["ab", "e"]}, {}),
        ({}, {"structured_outputs": {"regex": "([a-z]{3}[0-9] ){70}"}}),
    ]
    settings, options = kinds[seed % len(kinds)]
    prompt = random.Random(seed).randbytes(10).hex()
    return Ask(prompt, SamplingParams(seed=seed, max_tokens=400, **settings), options)


@contextlib.contextmanager
def fault(cluster: Cluster, worker: dict[str, Any], victim: str, how: str) -> Iterator[None]:
    number = signal.SIGKILL if how == "killed" else signal.SIGSTOP
    if victim != "node":
        process = psutil.Process(worker["pid"])
        os.kill(process.pid, number)
        yield
        wait_for(lambda: not is_alive(process), 120, f"the end of the {how} {victim}")
        return
    node = cluster.node_of(worker["pid"])
    node.send(signal.SIGSTOP)
    if how == "killed":
        node.kill()
    yield
    if how == "killed":
        cluster.add_worker(NODE_CPUS)
    node.send(signal.SIGCONT)


async def disturb(
    cluster: Cluster, asks: Sequence[Ask], victim: str, how: str
) -> tuple[list[list[Completion]], float, float]:
    """The answers, the longest pause in any, and when the fault came."""
    worker = random.choice(cluster.workers("router" if victim == "node" else victim))
    begun, pauses = asyncio.Semaphore(0), [0.0]

    async def read(ask: Ask) -> list[Completion]:
        pieces, times = [], []
        async for piece in client.stream(ask.prompt, ask.sampling, timeout=300, **ask.options):
            if not pieces:
                begun.release()
            pieces.append(piece)
            times.append(time.monotonic())
        pauses.extend(after - before for before, after in itertools.pairwise(times))
        return join(pieces)

    async with AsyncClient(cluster.grpc_address) as client:
        reading = asyncio.gather(*map(read, asks))
        for _ in range(len(asks) * 3 // 4):
            await asyncio.wait_for(begun.acquire(), 120)
        struck = time.monotonic()
        with fault(cluster, worker, victim, how):
            return await reading, max(pauses), struck


def run_wave(cluster: Cluster, plain: LLM, asks: Sequence[Ask], victim: str, how: str) -> Wave:
    before = cluster.metrics()["requests_resumed_total"]
    answers, pause_s, struck = asyncio.run(disturb(cluster, asks, victim, how))
    cluster.wait_for_workers(6)
    recovery_s = time.monotonic() - struck
    expected = [plain.generate(ask.prompt, ask.sampling, **ask.options) for ask in asks]
    num_different = sum(_content(a) != _content(b) for a, b in zip(answers, expected, strict=True))
    num_resumed = cluster.metrics()["requests_resumed_total"] - before
    return Wave(num_different, int(num_resumed), pause_s, recovery_s)


def _content(choices: list[Completion]) -> list[tuple[object, ...]]:
    return [(c.text, c.token_ids, c.finish_reason, c.usage.completion_tokens) for c in choices]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--streams", type=int, default=40, help="during each fault")
    options = parser.parse_args()
    seeds, waves = itertools.count(), []
    with tempfile.TemporaryDirectory() as folder, Cluster(2, NODE_CPUS) as cluster:
        target = save_model(Path(folder, "target"))
        draft = save_similar(Path(folder, "draft"), target)
        cluster.deploy(
            model=target,
            speculative_model=draft,
            num_speculative_tokens=2,
            num_replicas=2,
            hang_timeout_s=HANG_TIMEOUT_S,
        )
        plain = LLM(target, proposers="none")
        cluster.wait_for_workers(6)
        for victim, how in itertools.islice(itertools.cycle(FAULTS), options.faults):
            asks = list(map(make_ask, itertools.islice(seeds, options.streams)))
            waves.append(wave := run_wave(cluster, plain, asks, victim, how))
            print(
                f"{victim:6} {how}: {wave.num_different} differ, {wave.num_resumed:2} resumed, "
                f"longest pause {wave.longest_pause_s:4.1f} s, whole after {wave.recovery_s:.0f} s",
                flush=True,
            )
    print(
        f"{sum(wave.num_different for wave in waves)} of {len(waves) * options.streams} streams "
        f"differ; {sum(wave.num_resumed for wave in waves)} resumed; the longest pause was "
        f"{max(wave.longest_pause_s for wave in waves):.1f} s"
    )


if __name__ == "__main__":
    main()
