"""Drafting ahead, with target and drafter pinned to a core each, against the same without it.

python -m benchmarks.ahead PATH/TO/question.jsonl
"""

import argparse
import os
from pathlib import Path
from statistics import geometric_mean

import psutil

from benchmarks.harness import SHORT_TASKS, read_spec_bench, serving, timed
from specray import Client, SamplingParams, SpeculationParams

DRAFTS = SpeculationParams(proposers=["draft"])


def pin(client: Client) -> None:
    cores = dict(zip(("target", "draft"), sorted(os.sched_getaffinity(0)), strict=False))
    for worker in client.status()["workers"]:
        if worker["role"] in cores:
            for thread in psutil.Process(int(worker["pid"])).threads():
                os.sched_setaffinity(thread.id, {cores[worker["role"]]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--per-task", type=int, default=2)
    options = parser.parse_args()
    questions = read_spec_bench(options.questions, options.per_task)
    sampling, ratios = SamplingParams(temperature=0, max_tokens=64), []

    # Two workers of one core each are more than Ray would place beside its own on two cores.
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 3}'
    flags = ["--cpus-per-worker", "1", "--kv-cache-tokens", "4096", "--draft-ahead"]
    with serving([*flags, "true"]) as ahead, serving([*flags, "false"]) as in_turn:
        pin(ahead)
        pin(in_turn)
        for task in SHORT_TASKS:
            for number, chat in enumerate(questions[task]):
                arms = [ahead, in_turn][:: -1 if number % 2 else 1]
                runs = {arm: timed(arm.stream(chat, sampling, DRAFTS)) for arm in arms}
                assert runs[ahead].answer.token_ids == runs[in_turn].answer.token_ids
                rates = [runs[arm].tokens_per_s for arm in (ahead, in_turn)]
                ratios.append(rates[0] / rates[1])
                print(
                    f"{task:16}ahead {rates[0]:5.2f}, in turn {rates[1]:5.2f} tokens/s", flush=True
                )
        hits, misses = (ahead.metric(f"draft_ahead_{name}_total") for name in ("hits", "misses"))
        for name, arm in [("Ahead", ahead), ("In turn", in_turn)]:
            steps, target_s, waiting_s = (
                arm.metric(f"{each}_total")
                for each in ("target_passes", "verify_seconds", "draft_seconds")
            )
            print(
                f"{name}: {steps:.0f} steps, {target_s:.1f} s in the target, "
                f"{waiting_s:.1f} s waiting for drafts"
            )
    print(f"Hits: {hits:.0f} of {hits + misses:.0f} steps, {hits / (hits + misses):.0%}")
    print(f"Speed-up: {geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
