"""The default pair through the server, beside another checkout's: the same text, and how fast.

    python -m benchmarks.compare PATH/TO/question.jsonl OTHER_CHECKOUT/.venv/bin/python

Both servers run at once and take turns. Prompts are cached beforehand, so only decoding is timed.
"""

import argparse
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

from benchmarks.harness import SHORT_TASKS, Chat, Served, read_spec_bench, serving
from specray import SamplingParams

MAX_TOKENS = 48
SAMPLINGS = [
    SamplingParams(temperature=0, max_tokens=MAX_TOKENS, ignore_eos=True),
    SamplingParams(temperature=0.7, top_p=0.9, seed=1, max_tokens=MAX_TOKENS, ignore_eos=True),
]


def answer(server: Served, chats: list[Chat], sampling: SamplingParams) -> tuple[list, float]:
    """The tokens, and the seconds for all of these at once."""
    with ThreadPoolExecutor(len(chats)) as pool:
        start = time.perf_counter()
        answers = list(pool.map(lambda chat: server.generate(chat, sampling), chats))
        return [each.token_ids for (each,) in answers], time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("other", help="the Python of another checkout")
    parser.add_argument("--per-task", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2, help="at 8 requests")
    arguments = parser.parse_args()
    by_task = read_spec_bench(arguments.questions, arguments.per_task)
    chats = [chat for row in zip(*map(by_task.get, SHORT_TASKS), strict=True) for chat in row]
    batches = [[chat] for chat in chats]
    batches += [chats[at : at + 8] for at in range(0, len(chats) - 7, 8)] * arguments.rounds

    flags, ratios = ["--kv-cache-tokens", 8192], defaultdict(list)
    with serving(flags) as ours, serving(flags, arguments.other) as theirs:
        for server in (ours, theirs):  # long enough for the drafter to read each prompt too
            for chat in chats:
                next(iter(server.stream(chat, SAMPLINGS[0])))
        for number, batch in enumerate(batches):
            for sampling in SAMPLINGS:
                turns = (ours, theirs) if number % 2 else (theirs, ours)
                results = {server: answer(server, batch, sampling) for server in turns}
                if results[ours][0] != results[theirs][0]:
                    sys.exit(f"the texts differ, at temperature {sampling.temperature}: {batch}")
                ratios[len(batch)].append(results[theirs][1] / results[ours][1])
    print(f"All {len(SAMPLINGS) * sum(map(len, batches))} texts are the same.")
    for size, own in ratios.items():
        spread = f"{min(own):.2f}-{max(own):.2f}, {len(own)} pairs"
        print(f"{size} at once: {geometric_mean(own):.3f} times the other's speed ({spread})")


if __name__ == "__main__":
    main()
