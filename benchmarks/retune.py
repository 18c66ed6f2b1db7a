"""Changes k under 32 running seeded streams: by SIGUSR1, and by `serve deploy`.

    python -m benchmarks.retune

The model is tiny and random. A change has taken effect once a new request's drafts have the new
length. Each stream is compared with the same request answered in this process, without speculation.
"""

import asyncio
import json
import math
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from specray import LLM, AsyncClient, SamplingParams
from specray.api.completion import join
from tests.support.cluster import Cluster
from tests.support.server import Server, Service
from tests.support.tiny import save_model, save_similar

NUM_TOKENS = 3000
SAMPLINGS = [SamplingParams(seed=n, max_tokens=NUM_TOKENS, ignore_eos=True) for n in range(32)]
PROBE = SamplingParams(seed=0, max_tokens=24, ignore_eos=True)
SETTINGS = {"proposers": "draft", "max_num_seqs": 33, "num_speculative_tokens": 4}


async def change_under_load(
    server: Service, change: Callable[[int], object], expected: list[list[int]]
) -> str:
    async def read(sampling: SamplingParams) -> list[int]:
        pieces = []
        async for piece in client.stream("hi", sampling):
            if not pieces:
                begun.release()
            pieces.append(piece)
        return join(pieces)[0].token_ids

    async def draft_length() -> int:
        stats = (await client.generate("hi", PROBE))[0].speculation
        return math.ceil(stats.drafted_tokens / stats.target_steps)

    begun = asyncio.Semaphore(0)
    async with AsyncClient(server.grpc_address) as client:
        streams = [asyncio.create_task(read(each)) for each in SAMPLINGS]
        for _ in streams:
            await begun.acquire()
        assert await draft_length() > 1
        start = time.monotonic()
        await asyncio.to_thread(change, 1)
        returned_s = time.monotonic() - start
        while await draft_length() != 1:
            assert time.monotonic() < start + 120
        seconds, num_running = time.monotonic() - start, sum(not each.done() for each in streams)
        answers = await asyncio.gather(*streams)
    num_different = sum(a != b for a, b in zip(answers, expected, strict=True))
    return (
        f"in effect after {seconds:.2f} s (the command took {returned_s:.2f}), with {num_running} "
        f"streams still running; {num_different} differ"
    )


def measure(
    name: str,
    server: Service,
    change: Callable[[int], object],
    processes: Callable[[], list[psutil.Process]],
    expected: list[list[int]],
) -> None:
    def serving() -> set[int]:
        titles = {each.pid: " ".join(each.cmdline()) for each in processes()}
        kinds = ("ray::ServeReplica", "ray::Proxy", "ray::Target", "ray::Draft")
        return {pid for pid, title in titles.items() if title.startswith(kinds)}

    before = serving()
    result = asyncio.run(change_under_load(server, change, expected))
    print(f"{name}: {result}; {len(before - serving())} of {len(before)} processes restarted")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        target = save_model(Path(name, "target"), max_position_embeddings=4096)
        draft = save_similar(Path(name, "draft"), target)
        settings = SETTINGS | {"model": target, "speculative_model": draft}
        plain = LLM(target, proposers="none").generate(["hi"] * len(SAMPLINGS), SAMPLINGS)
        expected = [each.token_ids for each in plain]

        def by_signal(length: int) -> None:
            config.write_text(json.dumps(settings | {"num_speculative_tokens": length}))
            server.process.send_signal(signal.SIGUSR1)

        def by_deploy(length: int) -> None:
            cluster.deploy(user_config={"num_speculative_tokens": length}, **settings)

        def in_cluster() -> list[psutil.Process]:
            return [process for node in cluster.nodes for process in node.processes()]

        config = Path(name, "config.yaml")
        config.write_text(json.dumps(settings))
        with Server(Path(name), "--config", config) as server:
            measure("SIGUSR1", server, by_signal, lambda: server.process.children(True), expected)
        with Cluster(1, 9) as cluster:
            cluster.deploy(**settings)
            cluster.wait_for_workers(3)
            measure("serve deploy", cluster, by_deploy, in_cluster, expected)


if __name__ == "__main__":
    main()
