"""SYNTHETIC: the time that rank 0 is idle between two passes, in a real server.

    python -m benchmarks.host [--beside OTHER_CHECKOUT/.venv/bin/python]

The models are tiny and random. The target's passes are padded to 5 ms and a drafter's to 1 ms, as
they might take on a GPU. The drafter's passes are subtracted; all else that happens between two of
the target's counts: sampling, acceptance, messages, planning, lookup and the next pass's inputs.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from benchmarks.harness import PLAIN, Served, serving
from specray import SamplingParams, SpeculationParams
from tests.support.heads import Medusa
from tests.support.tiny import load_oracle, save_model, save_similar

PROMPT = [(7 * i * i + i) % 241 for i in range(128)]
NUM_STEPS = 100  # about, in each round
SHAPE = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
SHAPE |= {"num_hidden_layers": 1, "intermediate_size": 32, "max_position_embeddings": 1024}
FIXED = SpeculationParams(num_tokens=4, proposers="draft")
# By kind of drafter: each arm's settings, and about how many tokens a step gives a request.
ARMS = {
    "draft": {"plain": (PLAIN, 1), "k=4": (FIXED, 3), "auto": (SpeculationParams(), 3)},
    "head": {"head, k=4": (SpeculationParams(num_tokens=4), 1)},
}


class Gap(NamedTuple):
    seconds: float  # without the drafter's passes
    num_draft_passes: int
    waited: bool  # for a message from the Router


def read_gaps(log: Path, since: float) -> list[Gap]:
    """From the middle of a run, where the batch is full."""
    passes = defaultdict(list)
    for role, start, end, waited in map(str.split, log.read_text().splitlines()):
        if float(start) > since:
            passes[role].append((float(start), float(end), waited == "1"))
    targets, gaps = passes["target"], []
    for (_, end, _), (start, _, waited) in pairwise(
        targets[len(targets) // 4 :][: len(targets) // 2]
    ):
        drafts = [to - at for at, to, _ in passes["drafter"] if end <= at < start]
        gaps.append(Gap(start - end - sum(drafts), len(drafts), waited))
    return gaps


def run(client: Served, log: Path, size: int, arm: tuple[SpeculationParams, int], seed: int):
    speculation, tokens_per_step = arm
    length, since = NUM_STEPS * tokens_per_step, time.perf_counter()
    sampling = SamplingParams(n=size, seed=seed, max_tokens=length, ignore_eos=True)
    client.generate(PROMPT, sampling, speculation)
    return read_gaps(log, since)


def describe(gaps: list[Gap]) -> str:
    times = sorted(1e3 * gap.seconds for gap in gaps)
    return (
        f"{median(times):6.2f} ms (p90 {times[len(times) * 9 // 10]:5.2f}), "
        f"{fmean(gap.num_draft_passes for gap in gaps):.1f} draft passes, "
        f"waited in {fmean(gap.waited for gap in gaps):4.0%}"
    )


def measure(folder: Path, kind: str, pythons: dict[str, str], num_rounds: int) -> None:
    flags = [folder / "target", "--speculative-model", folder / kind, "--max-num-seqs", 64]
    flags += ["--max-num-batched-tokens", 1024]
    with contextlib.ExitStack() as stack:
        servers = {}
        for name, python in pythons.items():
            log = folder / f"{name}-{kind}.log"
            log.touch()
            probe = {"PYTHONPATH": Path(__file__).with_name("host_probe"), "HOST_PROBE_LOG": log}
            servers[name] = stack.enter_context(serving(flags, python, os.environ | probe)), log
        for label, arm in ARMS[kind].items():
            for size in (1, 64):
                gaps = defaultdict(list)
                for seed in range(num_rounds):
                    for name, server in servers.items():
                        gaps[name] += run(*server, size, arm, seed)
                for name, own in gaps.items():
                    print(f"{label:10} {size:2} requests, {name:6} {describe(own)}", flush=True)
                if len(gaps) == 2:
                    ours, theirs = (median(gap.seconds for gap in own) for own in gaps.values())
                    print(f"{label:10} {size:2} requests, ratio  {ours / theirs:6.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", help="the Python of another checkout, to take turns with")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--drafters", nargs="+", choices=ARMS, default=list(ARMS))
    arguments = parser.parse_args()
    pythons = {"this": sys.executable} | ({"other": arguments.beside} if arguments.beside else {})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        target = save_model(folder / "target", **SHAPE)
        save_similar(folder / "draft", target, noise=0.02)
        (folder / "head").mkdir()
        Medusa(load_oracle(target)).save(folder / "head", folder / "target")
        for kind in arguments.drafters:
            measure(folder, kind, pythons, arguments.rounds)


if __name__ == "__main__":
    main()
