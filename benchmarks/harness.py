"""What the benchmarks share: questions, a server, and timed requests."""

import contextlib
import json
import math
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, stdev
from typing import Any

from cluster.local import free_ports
from specray import Client, Completion, SpeculationParams
from specray.api.completion import join

# Spec-Bench's other categories together form its sixth task.
TASKS = ("conversation", "translation", "summarization", "qa", "math_reasoning", "rag")
SHORT_TASKS = ("conversation", "translation", "qa", "math_reasoning")  # in their prompts

# Arms repeat each other's answers, which lookup would otherwise find in its store.
NO_STORE = ("--lookup-store-tokens", "0")
PLAIN = SpeculationParams(enabled=False)

Chat = list[dict[str, str]]


def read_spec_bench(path: Path, per_task: int, skip: int = 0) -> dict[str, list[Chat]]:
    """Each task's questions, evenly spaced over the file, as their first turn."""
    by_task = defaultdict(list)
    for line in path.read_text().splitlines():
        row = json.loads(line)
        task = row["category"] if row["category"] in TASKS else TASKS[0]
        by_task[task].append([{"role": "user", "content": row["turns"][0]}])
    return {
        task: by_task[task][skip :: len(by_task[task]) // per_task][:per_task] for task in TASKS
    }


class Served(Client):
    def __init__(self, port: str, grpc_port: str, pid: int) -> None:
        super().__init__(f"127.0.0.1:{grpc_port}")
        self.pid = pid
        self.url = f"grpc://127.0.0.1:{grpc_port}"
        self._metrics_url = f"http://127.0.0.1:{port}/metrics"

    def metric(self, name: str) -> float:
        """Summed over its labels."""
        with urllib.request.urlopen(self._metrics_url) as page:
            lines = page.read().decode().splitlines()
        return sum(
            float(each.split()[-1]) for each in lines if each.startswith(f"specray:{name}{{")
        )


@contextlib.contextmanager
def serving(
    flags: Sequence[object],
    python: str = sys.executable,
    environment: Mapping[str, Any] | None = None,
) -> Iterator[Served]:
    """With `python`, the server is that environment's specray, even from within this checkout."""
    port, grpc_port = map(str, free_ports(2))
    command = [python, "-P", "-m", "specray", "serve", "--port", port, "--grpc-port", grpc_port]
    if python == sys.executable:  # another release may lack the flag
        command.append("--no-log-requests")
    with subprocess.Popen(
        [*command, *NO_STORE, *map(str, flags)],
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
        cwd=Path(python).parent,
    ) as server:
        try:
            if not any(line.startswith("Ready") for line in server.stdout or ()):
                sys.exit("the server did not start")
            with Served(port, grpc_port, server.pid) as client:
                yield client
        finally:
            server.terminate()
            server.communicate()


def find_interval(ratios: Sequence[float]) -> tuple[float, float]:
    """Two standard errors to each side of their geometric mean."""
    factor = math.exp(2 * stdev(map(math.log, ratios)) / math.sqrt(len(ratios)))
    return geometric_mean(ratios) / factor, geometric_mean(ratios) * factor


def describe_interval(ratios: Sequence[float]) -> str:
    low, high = find_interval(ratios)
    return f"{geometric_mean(ratios):.2f} ± {(high - low) / 2:.2f}"


@dataclass(frozen=True)
class Timed:
    answer: Completion
    first_token_s: float
    decode_s: float  # from the first piece to the last
    decode_tokens: int
    decode_steps: int

    @property
    def tokens_per_s(self) -> float:
        return self.decode_tokens / self.decode_s

    @property
    def step_s(self) -> float:
        return self.decode_s / self.decode_steps


def timed(stream: Iterable[Completion]) -> Timed:
    start = time.perf_counter()
    pieces, times = zip(*((piece, time.perf_counter()) for piece in stream), strict=True)
    first, (answer,) = pieces[0], join(pieces)
    return Timed(
        answer,
        times[0] - start,
        times[-1] - times[0],
        len(answer.token_ids) - len(first.token_ids),
        answer.speculation.target_steps - first.speculation.target_steps,
    )
