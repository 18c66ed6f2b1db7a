"""Times single steps of a runner with random weights, and the memory's floor under them.

A step is timed whole: planning its input, the pass, sampling, and the wait at its end.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median

import torch

from specray.models.specs.mlps import MoeSpec
from specray.models.specs.model import ModelSpec
from specray.protocol.caches import RECURRENT
from specray.protocol.drafts import Draft
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Admission, BlockUpdate, Chunk, Plan
from specray.synthetic.models import make_runner
from specray.worker.runner import Runner
from specray.worker.target import Target
from specray_kernels import select_ops

CONTEXT = 256
MAX_LEN = 2 * CONTEXT  # the context grows while steps are timed
BLOCKS_EACH = MAX_LEN // 16
_NUM_WARM_UPS = 3


def seconds(step: Callable[[], object], repeats: int) -> float:
    """The median, for a step that ends by waiting for the device."""
    times = []
    for _ in range(_NUM_WARM_UPS + repeats):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return median(times[_NUM_WARM_UPS:])


def measure_bandwidth(device: torch.device, num_bytes: int, repeats: int) -> float:
    memory = torch.ones(num_bytes // 4, device=device)
    return num_bytes / seconds(lambda: memory.sum().item(), repeats)


def bytes_per_step(spec: ModelSpec) -> int:
    """The 16-bit weights that one token needs: its own experts, and no input embeddings."""
    layers = tuple(
        replace(x, mlp=replace(x.mlp, num_experts=x.mlp.top_k)) if isinstance(x.mlp, MoeSpec) else x
        for x in spec.layers
    )
    return 2 * replace(spec, layers=layers, tied_embeddings=True).num_parameters


def load(spec: ModelSpec, device: torch.device, num_requests: int) -> Runner:
    runner = make_runner(spec, select_ops(device, torch.bfloat16, 2), dtype="bfloat16")
    runner.allocate({x: num_requests * _count_blocks(x) for x in runner.caches.groups})
    return runner


def admissions(size: int, sampling: Sampling) -> list[Admission]:
    return [
        Admission(i, [i] * CONTEXT, CONTEXT, sampling._replace(seed=i), MAX_LEN)
        for i in range(size)
    ]


def time_target(
    runner: Runner, size: int, sampling: Sampling, draft_ids: Sequence[int], repeats: int
) -> tuple[float, float]:
    """A plain step of `size` requests, and one that verifies these tokens for each."""
    target, sequences = Target(runner), runner.table.sequences
    for i, admission in enumerate(admissions(size, sampling)):
        counts = {group: _count_blocks(group) for group in runner.caches.groups}
        blocks = [BlockUpdate(i, x, 0, [*range(i * n, (i + 1) * n)]) for x, n in counts.items()]
        target.execute(Plan([], [admission], blocks, chunks=[Chunk(i, CONTEXT, True)]))

    def step(nodes: list[int]) -> None:
        drafts = [Draft(i, len(sequences[i].token_ids), nodes) for i in range(size)]
        target.execute(Plan(chunks=[Chunk(d.seq_id, 1, True, len(nodes), d) for d in drafts]))

    times = seconds(lambda: step([]), repeats), seconds(lambda: step([*draft_ids]), repeats)
    target.execute(Plan(released=range(size)))
    return times


def _count_blocks(group: int) -> int:
    return 1 if group == RECURRENT else BLOCKS_EACH
