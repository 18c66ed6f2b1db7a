"""Does anything pile up? Mixed requests through a server, and the engine at ten times the size.

    python -m benchmarks.soak

The model is tiny and random. A fifth of the requests are cancelled.
"""

import argparse
import asyncio
import random
import tempfile
import time
import tracemalloc
from contextlib import aclosing
from pathlib import Path

import httpx

from benchmarks.free_workers import make_engine
from specray import AsyncClient, SamplingParams
from specray.protocol.jobs import Job, Speculation
from tests.support.server import Server, wait_for
from tests.support.tiny import save_model, save_similar

FIXED = Speculation(("draft", "lookup"), 4)  # under `auto`, a larger batch takes more steps
NUM_CLIENTS = 24
NUM_ROUNDS = 10
HELD = ("running", "waiting", "kv_cache_tokens_used", "draft_requests")
KINDS = [{}, {"logprobs": 3}, {"n": 2}, {"stop": ["e"]}, {"frequency_penalty": 1}, {"top_p": 0.8}]


async def ask(number: int, grpc: AsyncClient, http: httpx.AsyncClient) -> None:
    draw, cancelled = random.Random(number), number % 5 == 0
    prompt = f"{draw.randrange(20):040}" + draw.randbytes(draw.randrange(60)).hex()
    settings = draw.choice(KINDS) | {"max_tokens": 300 if cancelled else draw.randrange(1, 40)}
    if draw.random() < 0.5:
        options = {"structured_outputs": {"regex": "[a-z ]+"}} if draw.random() < 0.2 else {}
        async with aclosing(grpc.stream(prompt, SamplingParams(**settings), **options)) as pieces:
            async for _ in pieces:
                if cancelled:
                    return
    else:
        body = {"prompt": prompt, "stream": cancelled or draw.random() < 0.5, **settings}
        async with http.stream("POST", "/v1/completions", json=body) as reply:
            reply.raise_for_status()
            if not cancelled:
                await reply.aread()


async def run_round(server: Server, numbers: range) -> None:
    async def keep_asking() -> None:
        for number in remaining:
            await ask(number, grpc, http)

    remaining = iter(numbers)
    async with (
        AsyncClient(server.grpc_address) as grpc,
        httpx.AsyncClient(base_url=server.url, timeout=120) as http,
    ):
        await asyncio.gather(*(keep_asking() for _ in range(NUM_CLIENTS)))


def megabytes(server: Server) -> dict[str, float]:
    """Each process's resident memory, without mapped files, by its name and pid."""
    sizes = {}
    for process in [server.process, *server.process.children(recursive=True)]:
        words = process.cmdline()
        script = next((word for word in words[:3] if word.endswith(".py")), words[0])
        name = Path(script).stem.rpartition(":")[2] if process != server.process else "command"
        memory = process.memory_info()
        sizes[f"{name} {process.pid}"] = (memory.rss - memory.shared) / 1e6
    return sizes


def soak(num_requests: int) -> None:
    def idle() -> bool:
        status = server.status()
        return not status["requests"] and not any(status["replicas"][0][name] for name in HELD)

    with tempfile.TemporaryDirectory() as name:
        target = save_model(Path(name, "target"))
        flags = ["--speculative-model", save_similar(Path(name, "draft"), target)]
        # Small enough that the cache and the store are full, and evict, after the first round.
        flags += ["--kv-cache-tokens", "2048", "--lookup-store-tokens", "4096"]
        with Server(Path(name), target, *flags, "--num-speculative-tokens", "3") as server:
            size, rounds = num_requests // NUM_ROUNDS, []
            for end in range(size, num_requests + 1, size):
                asyncio.run(run_round(server, range(end - size, end)))
                wait_for(idle, 10, "every block and request to be released")
                rounds.append(megabytes(server))
                sizes = ", ".join(f"{name} {mb:.1f}" for name, mb in rounds[-1].items())
                print(f"After {end} requests nothing is held. MB: {sizes}", flush=True)
            first, last = rounds[0], rounds[-1]
            for name in sorted(first.keys() & last.keys()):
                growth = last[name] / first[name] - 1
                print(f"{name:32} {first[name]:6.1f} to {last[name]:6.1f} MB: {growth:+.1%}")
            print(f"Preemptions: {server.metrics()['num_preemptions_total']:.0f}")


def host_cost(num_requests: int, prompt_len: int, traced: bool) -> float:
    """Seconds, or peak bytes, for each token of prompts and answers, with a model that is free."""
    engine, draw = make_engine(num_requests), random.Random(0)
    prompts = [draw.choices(range(50_000), k=prompt_len) for _ in range(num_requests)]
    if traced:
        tracemalloc.start()
    start = time.process_time()
    for number, prompt in enumerate(prompts):
        engine.add(Job(str(number), prompt, prompt_len // 2, speculation=FIXED))
    while engine.has_work:
        engine.step()
    total = tracemalloc.get_traced_memory()[1] if traced else time.process_time() - start
    tracemalloc.stop()
    return total / (num_requests * prompt_len * 1.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000)
    soak(parser.parse_args().requests)
    for size in [(16, 256), (160, 256), (16, 2560), (160, 2560)]:
        seconds, peak = (host_cost(*size, traced) for traced in (False, True))
        print(f"{size[0]} requests of {size[1]}: {1e6 * seconds:.1f} us and {peak:.0f} B a token")


if __name__ == "__main__":
    main()
