"""Under a burst, does the excess get a quick refusal, and does /health still answer?

    python -m benchmarks.burst [--deploy]

The model is tiny and random. Then comes a request of ten times the largest size, on each protocol.
"""

import argparse
import asyncio
import contextlib
import json
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import grpc
import httpx
import psutil

from specray.api.limits import MAX_BODY_BYTES
from specray.api.proto.inference_pb2 import GenerateRequest
from tests.support.cluster import Cluster
from tests.support.server import KEY, Server, wait_for
from tests.support.tiny import save_model

SAMPLING = {"max_tokens": 16, "ignore_eos": True}
SHORT = json.dumps({"prompt": "a", "stream": True, **SAMPLING}).encode()
PROBE_PAUSE_S = 0.1
PART = b" " * (1 << 20)
NUM_PARTS = 10 * MAX_BODY_BYTES // len(PART)


async def exchange(server: Any, head: str, parts: list[bytes]) -> str:
    """The reply's status, once the reply has ended. httpx would cost more than the server does."""

    async def write() -> None:
        with contextlib.suppress(ConnectionError):
            for part in [f"{head}Host: x\r\nConnection: close\r\n\r\n".encode(), *parts]:
                writer.write(part)
                await writer.drain()

    reader, writer = await asyncio.open_connection("127.0.0.1", int(server.url.rsplit(":")[-1]))
    writing = asyncio.create_task(write())
    status = "a reset"
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        status = (await reader.readline()).decode()[9:12]
        await reader.read()
    writing.cancel()
    return status


def post(server: Any, parts: list[bytes], key: str = KEY, chunked: bool = False) -> Awaitable[str]:
    framing = f"Content-Length: {sum(map(len, parts))}"
    if chunked:
        framing = "Transfer-Encoding: chunked"
        parts = [x for part in [*parts, b""] for x in (b"%x\r\n" % len(part), part, b"\r\n")]
    head = f"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer {key}\r\n{framing}\r\n"
    return exchange(server, head, parts)


async def stream(method: Any, request: bytes, key: str = KEY) -> str:
    call = method(request, metadata=[("authorization", f"Bearer {key}")])
    with contextlib.suppress(grpc.RpcError):
        async for _ in call:
            pass
    return str((await call.code()).name)


async def timed(call: Awaitable[str]) -> tuple[str, float]:
    start = time.perf_counter()
    return await call, time.perf_counter() - start


async def burst(server: Any, name: str, ask: Callable[[], Awaitable[str]], count: int) -> None:
    await ask()
    before = server.metrics(code="queue_full")
    answers = asyncio.gather(*(timed(ask()) for _ in range(count)))
    probes = []
    while not answers.done():
        await asyncio.sleep(PROBE_PAUSE_S)
        probes.append(asyncio.create_task(timed(exchange(server, "GET /health HTTP/1.1\r\n", []))))
    for label, results in [(name, await answers), ("/health", await asyncio.gather(*probes))]:
        by_status = defaultdict(list)
        for status, seconds in results:
            by_status[status].append(seconds)
        for status, times in sorted(by_status.items()):
            print(
                f"{label:8} {len(times):5} x {status:18} median {median(times):5.2f} s, "
                f"slowest {max(times):5.2f} s"
            )
    await asyncio.sleep(2)  # for the proxy's last report
    counted = (server.metrics(code="queue_full") - before)["request_errors_total"]
    print(f"/metrics {counted:5.0f} x queue_full\n")


async def oversized(name: str, call: Awaitable[str], processes: list[psutil.Process]) -> None:
    def memory() -> int:
        return sum(process.memory_info().rss for process in processes)

    before = peak = memory()
    answer = asyncio.create_task(timed(call))
    while not answer.done():
        await asyncio.sleep(0.01)
        peak = max(peak, memory())
    status, seconds = answer.result()
    print(f"160 MiB, {name:26} {status:18} {seconds:5.2f} s, {(peak - before) / 1e6:4.0f} MB more")


async def measure(server: Any, processes: list[psutil.Process], count: int) -> None:
    ingress = [p for p in processes if any(x in p.cmdline()[0] for x in ("Proxy", "Gateway"))]
    async with grpc.aio.insecure_channel(server.grpc_address) as channel:
        # Messages stay bytes, so that the client's work on them is not timed.
        method = channel.unary_stream("/specray.v1.Inference/GenerateStream")
        short = GenerateRequest(prompt="a", sampling=SAMPLING).SerializeToString()
        await burst(server, "HTTP", lambda: post(server, [SHORT]), count)
        await burst(server, "gRPC", lambda: stream(method, short), count)
        parts, large = (
            [PART] * NUM_PARTS,
            GenerateRequest(prompt=PART * NUM_PARTS).SerializeToString(),
        )
        for key, with_key in [(KEY, "the key"), ("wrong", "a wrong key")]:
            await oversized(f"HTTP, {with_key}", post(server, parts, key), ingress)
            await oversized(f"chunked, {with_key}", post(server, parts, key, True), ingress)
            await oversized(f"gRPC, {with_key}", stream(method, large, key), ingress)


@contextlib.contextmanager
def serving(deploy: bool, max_queued: int) -> Iterator[tuple[Any, list[psutil.Process]]]:
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder, "model"))
        if not deploy:
            flags = f"--max-queued-requests={max_queued}", f"--api-key={KEY}"
            with Server(Path(folder), model, *flags, key=KEY) as server:
                yield server, server.process.children(recursive=True)
            return
        with Cluster(1, 9) as cluster:
            cluster.key = KEY
            settings = {"max_queued_requests": max_queued, "api_key": KEY, "cpus_per_worker": 1}
            cluster.deploy(model=model, speculative_model=None, **settings)
            cluster.wait_until()
            wait_for(lambda: httpx.get(f"{cluster.url}/health").is_success, 60, "the proxy")
            yield cluster, cluster.nodes[0].processes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="streams in a burst")
    parser.add_argument("--max-queued-requests", type=int, default=200)
    parser.add_argument("--deploy", action="store_true", help="`serve deploy` on a local cluster")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with serving(options.deploy, options.max_queued_requests) as (server, processes):
        asyncio.run(measure(server, processes, options.requests))


if __name__ == "__main__":
    main()
