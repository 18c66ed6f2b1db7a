"""One request through the server on a CPU: plain decoding against the memory's floor, the cost of
verifying five tokens, and the gain from drafts of four.

    python -m benchmarks.speculation PATH/TO/question.jsonl
"""

import argparse
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.harness import PLAIN, Chat, read_spec_bench, serving, timed
from specray import Client, SamplingParams, SpeculationParams
from specray.config import DEFAULT_MODEL
from specray.models import hub
from specray.models.config import read_spec
from specray_kernels.cpu.arena import Arena

DRAFTED = SpeculationParams(num_tokens=4, proposers=["draft"])
# Forced to repeat one token, the target verifies four of lookup's, which cost nothing, each step.
VERIFYING = SpeculationParams(num_tokens=4, proposers=["lookup"])
REPEATING = SamplingParams(temperature=0, max_tokens=44, logit_bias={1000: 100})


def measure_bandwidth(memory: torch.Tensor) -> float:
    """Bytes per second, by the fastest of five sums in PyTorch, on all cores and huge pages."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        memory.sum()
        times.append(time.perf_counter() - start)
    return memory.nbytes / min(times)


def measure_verify_step(client: Client, chat: Chat) -> float:
    times = [
        (time.perf_counter(), piece.speculation.drafted_tokens)
        for piece in client.stream(chat, REPEATING, VERIFYING)
    ]
    steps = pairwise(times)
    return median(end - start for (start, before), (end, after) in steps if after - before == 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--per-task", type=int, default=2)
    parser.add_argument("--max-tokens", type=int, default=64)
    options = parser.parse_args()

    weight_bytes = 2 * read_spec(DEFAULT_MODEL, hub.fetch_metadata(DEFAULT_MODEL)).num_parameters
    memory = Arena().empty([1 << 28], torch.float32).fill_(1)
    sampling = SamplingParams(temperature=0, max_tokens=options.max_tokens)
    figures = defaultdict(list)
    with serving([]) as client:
        for task, chats in read_spec_bench(options.questions, options.per_task).items():
            for number, chat in enumerate(chats):
                # Both models then have the prompt cached, whichever arm comes first.
                cold = timed(client.stream(chat, SamplingParams(max_tokens=3), DRAFTED))
                bandwidth = measure_bandwidth(memory)
                arms = [PLAIN, DRAFTED][:: -1 if number % 2 else 1]
                runs = {arm: timed(client.stream(chat, sampling, arm)) for arm in arms}
                plain, drafted = runs[PLAIN], runs[DRAFTED]
                assert plain.answer.token_ids == drafted.answer.token_ids, "the tokens differ"
                usage = cold.answer.usage
                figures[task].append(
                    {
                        "prefill tokens/s": (usage.prompt_tokens - usage.cached_tokens)
                        / cold.first_token_s,
                        "memory GB/s": bandwidth / 1e9,
                        "plain tokens/s": plain.tokens_per_s,
                        "floor / plain step": weight_bytes / bandwidth / plain.step_s,
                        "verify 5 / plain step": measure_verify_step(client, chat) / plain.step_s,
                        "k=4 tokens/s": drafted.tokens_per_s,
                        "tokens per step": drafted.decode_tokens / drafted.decode_steps,
                        "speed-up": drafted.tokens_per_s / plain.tokens_per_s,
                    }
                )

    figures["all"] = [row for rows in figures.values() for row in rows]
    table = Table("task", *figures["all"][0], title="Geometric means; the tokens were identical")
    for task, rows in figures.items():
        table.add_row(task, *(f"{geometric_mean(row[n] for row in rows):.2f}" for n in rows[0]))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
