"""What fits on given GPUs. The engine's own sizing decides, from estimates of workers' reports."""

from dataclasses import replace

from specray.engine.sizing import size_target_caches
from specray.errors import ConfigError
from specray.inspection.footprint import Footprint
from specray.protocol.caches import MemoryReport
from specray.resolve import count_most_ranks

# What CUDA offers of an L4 or A10G, of an A100 or H100, and of an H200, by their nominal GB.
GPU_BYTES = {24: int(21.9 * 2**30), 80: 79 * 2**30, 141: 139 * 2**30}


def estimate_reports(gpu_bytes: int, *sharing: Footprint) -> list[MemoryReport]:
    """Of workers that share one GPU."""
    free_bytes = int(gpu_bytes * sharing[0].settings.memory_fraction)
    free_bytes -= sum(each.count_weights() + each.count_overhead() for each in sharing)
    return [
        MemoryReport("a GPU", free_bytes, each.count_peak(), each.count_blocks())
        for each in sharing
    ]


def count_gpus(
    target: Footprint, draft: Footprint | None, gpu_bytes: int, context: int
) -> int | None:
    """The fewest that hold one replica, if any number does.

    A draft model is not split. It shares a rank's GPU, or has its own if that takes fewer.
    """

    def fit(*sharing: Footprint) -> bool:
        own, *others = estimate_reports(gpu_bytes, *sharing)
        try:
            size_target_caches([own], others, sharing[0].settings.limits, context, context)
        except ConfigError:
            return False
        return True

    if draft and not fit(draft):
        return None
    for num_ranks in range(1, count_most_ranks(target.settings.model) + 1):
        if fit(rank := replace(target, num_ranks=num_ranks)):
            return num_ranks + bool(draft and not fit(rank, draft))
    return None
