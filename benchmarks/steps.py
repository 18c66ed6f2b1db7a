"""Times single steps of models with random weights in bfloat16."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch

from specray.models.parallel import Group
from specray.models.specs.model import ModelSpec
from specray.protocol.drafts import DraftOrder
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Admission, DraftPlan
from specray.selftest.timing import seconds, time_steps
from specray.synthetic.models import load_random_runner, make_settings
from specray.worker.checks.requests import Requests
from specray.worker.drafters.draft_model import DraftModel
from specray.worker.resources import usable_cores
from specray.worker.runner import Runner

CONTEXT = 256
MAX_LEN = 2 * CONTEXT  # the context grows while steps are timed
K = 4
DRAFT_IDS = [1] * K


def load(spec: ModelSpec, device: str, group: Group | None = None, **changes: Any) -> Runner:
    """Not yet allocated. `changes` are fields of WorkerSettings."""
    free_memory()
    group = group or Group()
    settings = make_settings(spec, device, dtype="bfloat16", **changes)
    return load_random_runner(settings, group, max(1, usable_cores() // group.size))


def free_memory() -> None:
    gc.collect()  # a runner is in a cycle of references
    torch.cuda.empty_cache()


def time_prompt(requests: Requests, length: int, repeats: int) -> float:
    """From its admission to its first token."""

    def read() -> None:
        requests.admit(0, [1] * length, Sampling())
        requests.read_prompt(0)

    return seconds(read, repeats)


def time_drafter(drafter: DraftModel, size: int, sampling: Sampling, repeats: int) -> float:
    """One of a draft's K passes."""
    for i in range(size):
        admission = Admission(i, [i] * CONTEXT, CONTEXT, sampling._replace(seed=i), MAX_LEN)
        drafter.execute(DraftPlan([], [admission], [], [DraftOrder(i, 0)]))
    plan = DraftPlan(
        [], [], [(i, []) for i in range(size)], [DraftOrder(i, K) for i in range(size)]
    )
    time_s = seconds(lambda: drafter.execute(plan), repeats) / K
    drafter.execute(DraftPlan(released=range(size)))
    return time_s


def time_rank(
    load_shard: Callable[[Group], Runner],
    sizes: Sequence[int],
    repeats: int,
    group: Group,
    send: Callable[[tuple[int, float, float]], None],
) -> None:
    """For `run_on_devices`. The first rank sends each batch size, with its `time_steps`."""
    requests = Requests(load_shard(group), max(sizes), MAX_LEN)
    for size in sizes:
        times = time_steps(requests, size, Sampling(), DRAFT_IDS, repeats)
        if not group.rank:
            send((size, *times))
