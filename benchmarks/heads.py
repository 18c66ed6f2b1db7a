"""Trains Medusa heads with `specray train-head`, and tries them on prompts that they have not seen.

    python -m benchmarks.heads PATH/TO/question.jsonl

It takes Spec-Bench's four tasks with short prompts, and keeps every fifth question unseen.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import PLAIN, SHORT_TASKS, Chat, read_spec_bench
from specray import LLM, SamplingParams, SpeculationParams

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=96)


def try_heads(folder: Path, unseen: dict[str, list[Chat]]) -> None:
    llm = LLM(MODEL, speculative_model=folder, proposers="head")
    num_tokens = num_steps = 0
    for task, chats in unseen.items():
        answers = llm.generate(chats, GREEDY, SpeculationParams(num_tokens=3))
        tokens = sum(len(answer.token_ids) - 1 for answer in answers)  # less the prefill's
        steps = sum(answer.speculation.target_steps - 1 for answer in answers)
        num_tokens, num_steps = num_tokens + tokens, num_steps + steps
        seconds = []
        for arm in (PLAIN, None):
            start = time.perf_counter()
            alone = [llm.generate([chat], GREEDY, arm)[0].token_ids for chat in chats[:2]]
            seconds.append(time.perf_counter() - start)
            assert alone == [answer.token_ids for answer in answers[:2]], "the tokens differ"
        print(
            f"{task}: {tokens / steps:.2f} tokens a step; auto {seconds[0] / seconds[1]:.2f}x plain"
        )
    print(f"All: {num_tokens / num_steps:.2f} tokens a step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    questions = read_spec_bench(parser.parse_args().questions, 40)
    seen = [chat for task in SHORT_TASKS for i, chat in enumerate(questions[task]) if i % 5]
    with tempfile.TemporaryDirectory() as name:
        prompts, folder = Path(name, "prompts.json"), Path(name, "head")
        prompts.write_text(json.dumps([{"messages": chat} for chat in seen]))
        start = time.perf_counter()
        command = [
            sys.executable,
            "-m",
            "specray",
            "train-head",
            MODEL,
            prompts,
            "--output",
            folder,
        ]
        subprocess.run(command, check=True)
        print(
            f"Training on {len(seen)} prompts took {(time.perf_counter() - start) / 60:.1f} minutes"
        )
        try_heads(folder, {task: questions[task][::5] for task in SHORT_TASKS})


if __name__ == "__main__":
    main()
