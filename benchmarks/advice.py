"""The speed-up that `specray advise` predicts, against the one measured on other prompts.

python -m benchmarks.advice PATH/TO/question.jsonl
"""

import argparse
from pathlib import Path

from benchmarks.harness import PLAIN, read_spec_bench, serving, timed
from specray import SamplingParams, SpeculationParams
from specray.advise.study import study
from specray.prompts import Sample

SAMPLING = SamplingParams(temperature=0, max_tokens=48)
PLAIN_SAMPLING = SamplingParams(temperature=0, max_tokens=12)  # its steps are all alike
LONG_TASKS = ("summarization", "rag")  # they get half as many prompts, for their prefill's sake


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--per-task", type=int, default=6, help="to advise on, and again to check")
    options = parser.parse_args()
    with serving(["--proposers", "draft"]) as client:
        for task, chats in read_spec_bench(options.questions, 2 * options.per_task).items():
            chats = chats[: options.per_task] if task in LONG_TASKS else chats
            samples = [Sample(line, task, chat) for line, chat in enumerate(chats[::2])]
            (advice,) = study(client, samples, SAMPLING, lambda: None).advice
            advised = SpeculationParams(num_tokens=advice.best.num_tokens)
            drafted_s = plain_s = 0.0
            for chat in chats[1::2]:
                drafted = timed(client.stream(chat, SAMPLING, advised))
                plain = timed(client.stream(chat, PLAIN_SAMPLING, PLAIN))
                if plain.decode_steps:
                    drafted_s += drafted.decode_s
                    plain_s += drafted.decode_tokens * plain.step_s
            predicted, measured = advice.best.speed_up, plain_s / drafted_s
            print(
                f"{task:16}k={advised.num_tokens}: predicted {predicted:.2f}, "
                f"measured {measured:.2f}, off by {predicted / measured - 1:+.0%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
