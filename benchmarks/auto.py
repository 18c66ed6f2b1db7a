"""`auto` against plain decoding at several loads, and against fixed settings for one request.

    python -m benchmarks.auto PATH/TO/question.jsonl

Rates are whole requests' tokens over their whole time. The target has the prompts cached; against
plain decoding the drafter does not, so reading them is part of what `auto` pays.
"""

import argparse
import shutil
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import torch
from safetensors.torch import load_file, save_file

from benchmarks.harness import PLAIN, Chat, Served, read_spec_bench, serving
from specray import Client, SamplingParams, SpeculationParams
from specray.config import DEFAULT_DRAFT_MODEL
from specray.models import hub
from specray.models.config import read_spec

VERIFIED = "spec_decode_num_draft_tokens_total"
AUTO = SpeculationParams()
FIXED = {f"draft {k}": SpeculationParams(num_tokens=k, proposers=["draft"]) for k in (2, 3, 4, 5)}
FIXED["both 4"] = SpeculationParams(num_tokens=4)
CREATIVE = [
    [{"role": "user", "content": f"Write a surreal {form} about {subject}."}]
    for form, subject in [
        ("poem", "a lighthouse that has forgotten the sea"),
        ("story", "two clocks that disagree"),
        ("monologue", "the last letter in a postbox"),
        ("fable", "a river that flows uphill on Sundays"),
    ]
]
# Requests at once: the rounds, and the tokens that each request generates.
LOADS = {1: (2, 48), 4: (2, 24), 16: (2, 12)}


def rate(
    client: Client, chats: list[Chat], max_tokens: int, temperature: float, arm: SpeculationParams
) -> float:
    def ask(seed: int) -> int:
        sampling = SamplingParams(temperature=temperature, seed=seed, max_tokens=max_tokens)
        return len(client.generate(chats[seed], sampling, arm)[0].token_ids)

    start = time.perf_counter()
    with ThreadPoolExecutor(len(chats)) as pool:
        return sum(pool.map(ask, range(len(chats)))) / (time.perf_counter() - start)


def against_plain(
    client: Served,
    name: str,
    chats: list[Chat],
    temperature: float = 0,
    arm: SpeculationParams = AUTO,
) -> None:
    rate(client, chats, 1, 0, PLAIN)
    cells = []
    for size, (num_rounds, max_tokens) in LOADS.items():
        ratios, before = [], client.metric(VERIFIED)
        for number in range(num_rounds):
            batch = [chats[(number + i) % len(chats)] for i in range(size)]
            arms = [PLAIN, arm][:: -1 if number % 2 else 1]
            rates = {each: rate(client, batch, max_tokens, temperature, each) for each in arms}
            ratios.append(rates[arm] / rates[PLAIN])
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        verified = f"{client.metric(VERIFIED) - before:.0f} verified"  # if 0, both arms were plain
        cells.append(f"{size}: {geometric_mean(ratios):.2f} ({spread}, {verified})")
    print(f"{name:16}auto / plain at", ", ".join(cells), flush=True)


def against_fixed(client: Client, chats: list[Chat], rates: dict[str, list[float]]) -> None:
    for number, chat in enumerate(chats):
        rate(client, [chat], 3, 0, FIXED["draft 2"])  # now both models have it cached
        arms = list((FIXED | {"auto": AUTO}).items())
        for name, arm in arms[:: -1 if number % 2 else 1]:
            rates[name].append(rate(client, [chat], 48, 0, arm))


def save_useless_drafter(folder: Path) -> None:
    """The default drafter with each matrix's rows shuffled: the same cost, and no idea."""
    source = hub.fetch_weights(
        read_spec(DEFAULT_DRAFT_MODEL, hub.fetch_metadata(DEFAULT_DRAFT_MODEL))
    )
    shutil.copytree(
        source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    torch.manual_seed(0)
    tensors = load_file(source / "model.safetensors")
    save_file(
        {n: t[torch.randperm(len(t))] for n, t in tensors.items()}, folder / "model.safetensors"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="Spec-Bench's question.jsonl")
    questions = read_spec_bench(parser.parse_args().questions, 4, skip=1)
    rates: dict[str, list[float]] = defaultdict(list)
    with serving([]) as client:
        for task, chats in questions.items():
            against_plain(client, task, chats)
            against_fixed(client, chats[:2], rates)
        against_plain(client, "creative", CREATIVE, temperature=1.2)
    print(
        "One request:",
        ", ".join(f"{n} {geometric_mean(r):.2f}" for n, r in rates.items()),
        "tokens/s",
    )
    with tempfile.TemporaryDirectory() as folder:
        save_useless_drafter(Path(folder))
        with serving(["--speculative-model", folder, "--proposers", "draft"]) as client:
            against_plain(client, "useless drafter", questions["qa"])


if __name__ == "__main__":
    main()
