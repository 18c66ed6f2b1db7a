"""How large the caches are, given what the loaded workers report."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from specray.errors import ConfigError
from specray.protocol.caches import FULL_CONTEXT, RECURRENT, Limits, MemoryReport
from specray.protocol.drafts import MAX_NODES

_STATES_PER_SEQ = 3  # a request's own, and snapshots for the prefix cache


class CacheSize(NamedTuple):
    num_tokens: int  # that the requests of a batch can hold together
    num_blocks: dict[int, int]  # by group


def size_for(num_blocks: int, report: MemoryReport, limits: Limits) -> CacheSize:
    """The caches in which a group without a window would have `num_blocks`."""
    size, counts = limits.block_size, {}
    for group, block_bytes in report.block_bytes.items():
        if group == FULL_CONTEXT:
            counts[group] = num_blocks
        elif group == RECURRENT:  # the states get about as much memory as the paged caches
            paged_bytes = sum(report.block_bytes.values()) - block_bytes
            count = num_blocks * paged_bytes // block_bytes if paged_bytes else num_blocks
            counts[group] = max(2, min(count, _STATES_PER_SEQ * limits.max_num_seqs))
        else:  # beside its window, a request holds two drafts in flight and its head's next one
            each = (group + 3 * MAX_NODES) // size + 2
            prompts = 2 * limits.max_num_batched_tokens // size
            counts[group] = min(num_blocks, limits.max_num_seqs * each + prompts)
    return CacheSize(num_blocks * size, counts)


def size_target_caches(
    ranks: Sequence[MemoryReport],
    drafters: Sequence[MemoryReport],
    limits: Limits,
    least: int,
    most: int,
) -> CacheSize:
    """One size for all ranks: room for `most` tokens, or as many as fit, but `least` at least."""
    everyone, size = [*ranks, *drafters], limits.block_size
    fitting = [_count_fitting(rank, everyone, limits, -(-most // size)) for rank in ranks]
    if min(fitting) * size < least:
        tightest = ranks[fitting.index(min(fitting))]
        missing = _count_missing_bytes(tightest, everyone, limits, -(-least // size))
        raise ConfigError(
            f"{missing / 2**30:.2f} GiB of memory are missing for a KV cache of {least} tokens on "
            f"{tightest.device}: lower --max-model-len or --kv-cache-tokens, or on GPUs raise "
            "--gpu-memory-utilization or --tensor-parallel-size"
        )
    return size_for(min(fitting), ranks[0], limits)


def size_drafter_caches(
    own: MemoryReport, everyone: Sequence[MemoryReport], limits: Limits, most: int
) -> CacheSize:
    """For the target's `most` tokens, if they fit. With fewer, some requests go without drafts."""
    fitting = _count_fitting(own, everyone, limits, most // limits.block_size)
    return size_for(max(1, fitting), own, limits)


def _count_fitting(
    own: MemoryReport, everyone: Sequence[MemoryReport], limits: Limits, most_blocks: int
) -> int:
    def is_too_many(num_blocks: int) -> bool:
        return _count_missing_bytes(own, everyone, limits, num_blocks) > 0

    return bisect_left(range(1, most_blocks + 1), True, key=is_too_many)


def _count_missing_bytes(
    own: MemoryReport, everyone: Sequence[MemoryReport], limits: Limits, num_blocks: int
) -> int:
    """Workers on one device split it so that each holds equally many tokens."""
    sharing = [report for report in everyone if report.device == own.device]
    needed = sum(report.peak_bytes for report in sharing)
    for report in sharing:
        counts = size_for(num_blocks, report, limits).num_blocks
        needed += sum(count * report.block_bytes[group] for group, count in counts.items())
    return needed - min(report.free_bytes for report in sharing)
