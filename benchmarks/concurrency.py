"""Draws the default pair's speed-up over plain decoding against the number of requests at once.

    python -m benchmarks.concurrency PATH/TO/question.jsonl

Prompts are from Spec-Bench's four short tasks, and are cached beforehand.
"""

import argparse
import asyncio
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import SHORT_TASKS, Chat, read_spec_bench, serving
from specray import SamplingParams
from specray.bench.figures import measure
from specray.bench.remote import GrpcArm
from specray.bench.runs import Load, compare

SIZES = (1, 2, 4, 8, 16)
NUM_REPEATS = 2
SETTINGS = {"max_tokens": 40, "temperature": 0}
WARM = {"cache_salt": "warm"}


async def speed_ups(url: str, chats: list[Chat], size: int) -> list[float]:
    plain = WARM | {"speculation": {"enabled": False}}
    arms = [GrpcArm("auto", url, WARM), GrpcArm("plain", url, plain)]
    rates: dict[str, list[float]] = {"auto": [], "plain": []}
    tasks = {"short": chats[: max(size, len(SHORT_TASKS))]}
    async for run in compare(arms, tasks, [Load(size)], SETTINGS, NUM_REPEATS):
        rates[run.arm].append(measure(run)["total_tokens_per_s"])
    return list(np.divide(rates["auto"], rates["plain"]))


def draw(ratios: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes, middle = figure.subplots(), np.median(ratios, axis=1)
    axes.errorbar(SIZES, middle, np.abs([ratios.min(1), ratios.max(1)] - middle), marker="o")
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="requests at once", ylabel="total tokens/s, auto / plain")
    axes.set_xticks(SIZES, map(str, SIZES))
    axes.minorticks_off()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--output", type=Path, default=Path("docs/speed-up.png"))
    options = parser.parse_args()
    questions = read_spec_bench(options.questions, 4, skip=3)
    chats = [questions[task][number] for number in range(4) for task in SHORT_TASKS]
    ratios = []
    with serving([]) as server:
        for chat in chats:
            server.generate(chat, SamplingParams(max_tokens=1), **WARM)
        for size in SIZES:
            ratios.append(asyncio.run(speed_ups(server.url, chats, size)))
            print(f"{size} at once:", ", ".join(f"{each:.2f}" for each in ratios[-1]), flush=True)
    draw(np.array(ratios), options.output)


if __name__ == "__main__":
    main()
