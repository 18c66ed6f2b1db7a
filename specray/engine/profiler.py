"""Times made-up plans at start-up, so the curves include sampling, collectives and transport."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from specray.engine.costs import CostCurve
from specray.engine.messages import (
    Admission,
    Chunk,
    Draft,
    DraftOrder,
    DraftPlan,
    Executor,
    HeadOrder,
    Plan,
    Sampling,
    Verdict,
)
from specray.worker.settings import GRAPH_BUCKETS, WorkerSettings

_CPU_SIZES = (1, 2, 4, 5, 6, 8, 12, 18, 24, 48, 96)  # dense where memory gives way to compute
_REPEATS = 3
_SLOW_S = 0.3  # a larger pass is bound by compute, so its cost can be extrapolated


def profile_target(target: Executor[Plan, list[Verdict]], settings: WorkerSettings) -> CostCurve:
    """It writes into block 0, so must come before any request."""

    def verify(num_tokens: int) -> None:
        each = min(max(4, -(-num_tokens // settings.max_num_seqs)), settings.max_model_len)
        chunks = []
        for lease, start in enumerate(range(0, num_tokens, each)):
            draft = Draft(lease, 1, [0] * (min(each, num_tokens - start) - 1))
            chunks.append(Chunk(lease, 0, 1, 0, [0] * -(-each // settings.block_size), True, draft))
        target.submit(Plan([], _admissions(len(chunks)), chunks)).result()
        target.submit(Plan(list(range(len(chunks))), [], []))

    most = min(settings.max_num_batched_tokens, settings.max_num_seqs * settings.max_model_len)
    return _profile(verify, most, settings)


def profile_drafter(
    drafter: Executor[DraftPlan, list[Draft]], settings: WorkerSettings
) -> CostCurve:
    def draft(num_tokens: int) -> None:
        orders = [DraftOrder(lease, [], 1) for lease in range(num_tokens)]
        drafter.submit(DraftPlan([], _admissions(num_tokens), orders)).result()
        drafter.submit(DraftPlan(list(range(num_tokens)), [], []))

    return _profile(draft, min(settings.max_num_seqs, settings.max_num_batched_tokens), settings)


def profile_head(target: Executor[Plan, list[Verdict]], settings: WorkerSettings) -> CostCurve:
    def draft(num_tokens: int) -> None:
        orders = [HeadOrder(lease, 0, [0, 0], 1) for lease in range(num_tokens)]
        target.submit(Plan([], [], [], orders)).result()

    leases = list(range(settings.max_num_seqs))
    chunks = [Chunk(lease, 0, 1, 0, [0], True, None) for lease in leases]
    target.submit(Plan([], _admissions(len(leases)), chunks)).result()
    curve = _profile(draft, len(leases), settings, reads_context=False)  # of one layer at most
    target.submit(Plan(leases, [], []))
    return curve


def _admissions(count: int) -> list[Admission]:
    return [Admission(lease, [0], 1, Sampling()) for lease in range(count)]


def _profile(
    run: Callable[[int], None], most: int, settings: WorkerSettings, reads_context: bool = True
) -> CostCurve:
    on_gpu = settings.device == "cuda"
    sizes: Sequence[int] = [n for n in (GRAPH_BUCKETS if on_gpu else _CPU_SIZES) if n <= most]
    run(1)  # the first pass also maps memory
    seconds: list[float] = []
    for size in sizes:
        seconds.append(_time(partial(run, size)))
        if seconds[-1] > _SLOW_S and seconds[-1] > 2 * seconds[0]:
            break
    # In rounds, so that a disturbance hits each size once rather than one size every time.
    for _ in range(_REPEATS - 1):
        seconds = [min(s, _time(partial(run, n))) for n, s in zip(sizes, seconds, strict=False)]
    # One token's pass reads the weights, and context costs in proportion to its bytes.
    spec = settings.model
    kv_values = 2 * len(spec.windows) * spec.num_kv_heads * spec.head_dim
    share = reads_context * kv_values * (2 if on_gpu else 4) / settings.count_weight_bytes(2)
    return CostCurve(sizes[: len(seconds)], seconds, seconds[0] * share, staircase=on_gpu)


def _time(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
