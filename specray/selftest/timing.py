"""Times steps, and the memory's floor under them.

A step is timed whole: planning its input, the pass, sampling, and the wait at its end.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median

import torch

from specray.models.specs.mlps import MoeSpec
from specray.protocol.jobs import Sampling
from specray.protocol.plans import Plan
from specray.worker.checks.requests import Requests
from specray.worker.settings import WorkerSettings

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
    """Bytes a second, of a sum over that many."""
    memory = torch.ones(num_bytes // 4, device=device)
    return num_bytes / seconds(lambda: memory.sum().item(), repeats)


def count_step_bytes(settings: WorkerSettings) -> int:
    """The weights that one token needs: its own experts, the LM head, and no embeddings."""
    spec, float_bytes = settings.model, int(getattr(torch, settings.dtype).itemsize)
    layers = tuple(
        replace(x, mlp=replace(x.mlp, num_experts=x.mlp.top_k)) if isinstance(x.mlp, MoeSpec) else x
        for x in spec.layers
    )
    spec = replace(spec, layers=layers)
    total = replace(settings, model=spec, head=None).count_weight_bytes(float_bytes)
    is_one_matrix = spec.tied_embeddings and not settings.quantization
    return total - (0 if is_one_matrix else spec.vocab_size * spec.hidden_size * float_bytes)


def time_steps(
    requests: Requests, size: int, sampling: Sampling, draft_ids: Sequence[int], repeats: int
) -> tuple[float, float]:
    """A plain step of `size` requests, and one that verifies these tokens for each.

    The contexts start at half of `requests.max_len`, and grow.
    """
    context, vocab_size = requests.max_len // 2, requests.runner.model.spec.vocab_size
    repeats = max(1, min(repeats, (context - 2) // (len(draft_ids) + 2) - _NUM_WARM_UPS))
    for seq_id in range(size):
        requests.admit(seq_id, [seq_id % vocab_size] * context, sampling._replace(seed=seq_id))
        requests.read_prompt(seq_id)

    def step(nodes: Sequence[int]) -> None:
        requests.step([requests.decode(seq_id, nodes) for seq_id in range(size)])

    times = seconds(lambda: step(()), repeats), seconds(lambda: step(draft_ids), repeats)
    requests.execute(Plan(released=range(size)))
    return times
