"""Does one request stall the others? Each limit at ten times its value, and just below it.

    python -m benchmarks.limits [--only WORD ...]

The model is tiny and random. Another process reads a stream throughout, and notes its longest
pause. A refusal should take under 1 s and 200 MB, and no pause should exceed 0.25 s; a figure
that does has a `!`. A request below one limit may be refused for another, such as the context.
"""

import argparse
import multiprocessing
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import grpc
import httpx
import psutil

from benchmarks.limit_cases import CONTEXT, TEMPLATE, TEXT, Call, Case, list_cases

MAX_REFUSAL_S, MAX_REFUSAL_MB, MAX_PAUSE_S = 1.0, 200, 0.25
_SAMPLE_PERIOD_S = 0.02
_TIMEOUT_S = 120


class Neighbour:
    """Reads one stream after another, in a process of its own."""

    def __init__(self, url: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._longest_s, self._has_chunk = context.Value("d", 0.0), context.Event()
        shared = self._longest_s, self._has_chunk
        self._process = context.Process(target=_read_streams, args=(url, *shared), daemon=True)
        self._process.start()

    def take_longest_pause(self) -> float:
        """Since the last call. A pause that is under way is waited for."""
        self._has_chunk.clear()
        if not self._has_chunk.wait(_TIMEOUT_S):
            raise TimeoutError("the neighbouring stream has stopped")
        with self._longest_s.get_lock():
            longest_s, self._longest_s.value = self._longest_s.value, 0.0
        return longest_s

    def stop(self) -> None:
        self._process.kill()


def _read_streams(url: str, longest_s: Any, has_chunk: Any) -> None:
    # With logprobs, even a token that adds no text gets a chunk.
    body = {"prompt": "Hi", "max_tokens": CONTEXT, "ignore_eos": True, "logprobs": 0}
    with httpx.Client(base_url=url, timeout=_TIMEOUT_S) as http:
        while True:
            with http.stream("POST", TEXT, json=body | {"stream": True}) as reply:
                last = None
                for _ in reply.raise_for_status().iter_raw():
                    now = time.monotonic()
                    with longest_s.get_lock():
                        longest_s.value = max(longest_s.value, now - (last or now))
                    last = now
                    has_chunk.set()


class PeakMemory:
    """How far the processes' resident memory, summed, rises within a `with` block."""

    def __init__(self, processes: list[psutil.Process]) -> None:
        self._processes, self._ended = processes, threading.Event()
        self._start = self._peak = self._measure()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "PeakMemory":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._thread.join()
        self.growth_mb = (max(self._peak, self._measure()) - self._start) / 1e6

    def _watch(self) -> None:
        while not self._ended.wait(_SAMPLE_PERIOD_S):
            self._peak = max(self._peak, self._measure())

    def _measure(self) -> int:
        return sum(each.memory_info().rss for each in self._processes if each.is_running())


def send(server: Any, call: Call) -> tuple[bool, str]:
    """Whether it was answered, and the reply's size or the reason why not."""
    if call.target.startswith("/"):
        # Given the body whole, httpx copies its rest after each write.
        size, step = len(call.content), 1 << 18
        parts = (call.content[start : start + step] for start in range(0, size, step))
        reply = server.http.post(call.target, content=parts, headers={"content-length": str(size)})
        if reply.is_success:
            return True, f"{len(reply.content):,} bytes"
        return False, f"{reply.status_code} {reply.json()['error']['message']}"
    options = [("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(server.grpc_address, options) as channel:
        method = channel.unary_stream(f"/specray.v1.Inference/{call.target}")
        try:
            return True, f"{sum(map(len, method(call.content, timeout=_TIMEOUT_S))):,} bytes"
        except grpc.RpcError as error:
            return False, f"{error.code().name} {error.details()}"


def run_case(server: Any, neighbour: Neighbour, case: Case) -> bool:
    """Prints a row, and returns whether it meets the aims."""
    call = case.build()
    neighbour.take_longest_pause()
    with PeakMemory(server.process.children(recursive=True)) as memory:
        start = time.monotonic()
        is_answered, outcome = send(server, call)
        seconds = time.monotonic() - start
    pause_s = neighbour.take_longest_pause()
    misses = [
        case.is_past_limit and seconds > MAX_REFUSAL_S,
        case.is_past_limit and memory.growth_mb > MAX_REFUSAL_MB,
        pause_s > MAX_PAUSE_S,
        case.is_past_limit and is_answered,
    ]
    figures = f"{seconds:6.2f}", f"{memory.growth_mb:5.0f}", f"{pause_s:6.2f}", f" {outcome:.75}"
    marked = (text + " !"[is_miss] for text, is_miss in zip(figures, misses, strict=True))
    print(f"{case.name:33}", *marked, flush=True)
    return not any(misses)


def main() -> None:
    # Not at the top, where the neighbour's process would import torch too.
    from tests.support.server import Server
    from tests.support.tiny import save_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the cases' names")
    words = parser.parse_args().only
    cases = [case for case in list_cases() if any(word in case.name for word in words)]
    with tempfile.TemporaryDirectory() as name:
        model = save_model(Path(name, "model"), max_position_embeddings=CONTEXT)
        Path(model, "chat_template.jinja").write_text(TEMPLATE)
        flags = ["--max-queued-requests", "2000", "--kv-cache-tokens", str(16 * CONTEXT)]
        with Server(Path(name), model, *flags) as server:
            neighbour = Neighbour(server.url)
            try:
                neighbour.take_longest_pause()
                time.sleep(5)
                print(f"The longest pause in 5 s alone: {neighbour.take_longest_pause():.2f} s")
                print(f"{'':33} {'s':>6}  {'MB':>5}  {'pause':>6}")
                num_met = sum(run_case(server, neighbour, case) for case in cases)
            finally:
                neighbour.stop()
    print(f"{num_met} of {len(cases)} meet the aims.")


if __name__ == "__main__":
    main()
