"""How large the caches are, given what the loaded workers report."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from specray.errors import ConfigError
from specray.protocol.caches import FULL_CONTEXT, RECURRENT, Limits, MemoryReport
from specray.protocol.drafts import MAX_NODES

_STATES_PER_SEQ = 3  # a request's own, and snapshots for the prefix cache
_MIN_STATES = 2
# A pass with more rows of logits is bound by compute, so longer drafts would gain little.
_LOGIT_ROWS_PER_SEQ, _MIN_LOGIT_ROWS = 4, 256


class CacheSize(NamedTuple):
    num_tokens: int  # that the requests of a batch can hold together
    num_blocks: dict[int, int]  # by group
    num_logit_rows: int | None = None  # of a step, if the workers have reserved memory for them


def count_logit_rows(num_seqs: int) -> int:
    """The most that a pass may have on a GPU, where each takes 4 bytes for every token id."""
    return max(_MIN_LOGIT_ROWS, _LOGIT_ROWS_PER_SEQ * num_seqs)


def size_for(
    num_blocks: int, report: MemoryReport, limits: Limits, num_states: int | None = None
) -> CacheSize:
    """The caches in which a group without a window would have `num_blocks`.

    Without `num_states`, recurrent states get about as much memory as the paged caches.
    """
    size, counts = limits.block_size, {}
    for group, block_bytes in report.block_bytes.items():
        if group == FULL_CONTEXT:
            counts[group] = num_blocks
        elif group == RECURRENT:
            paged_bytes = sum(report.block_bytes.values()) - block_bytes
            count = num_blocks * paged_bytes // block_bytes if paged_bytes else num_blocks
            counts[group] = num_states or max(_MIN_STATES, min(count, _count_useful_states(limits)))
        else:  # beside its window, a request holds two drafts in flight and its head's next one
            each = (group + 3 * MAX_NODES) // size + 2
            prompts = 2 * limits.max_num_batched_tokens // size
            counts[group] = min(num_blocks, limits.max_num_seqs * each + prompts)
    num_logit_rows = count_logit_rows(limits.max_num_seqs) if report.peak_bytes else None
    return CacheSize(num_blocks * size, counts, num_logit_rows)


def size_target_caches(
    ranks: Sequence[MemoryReport],
    drafters: Sequence[MemoryReport],
    limits: Limits,
    least: int,
    most: int,
) -> CacheSize:
    """One size for all ranks: room for `most` tokens, or as many as fit, but `least` at least."""
    everyone, size = [*ranks, *drafters], limits.block_size
    least_blocks = -(-least // size)
    missing, device = max(
        (_count_missing_bytes(rank, everyone, limits, least_blocks, _MIN_STATES), rank.device)
        for rank in ranks
    )
    if missing > 0:
        raise ConfigError(
            f"{missing / 2**30:.2f} GiB of memory are missing for a KV cache of {least} tokens on "
            f"{device}: lower --max-model-len or --kv-cache-tokens, or on GPUs lower "
            "--max-num-seqs, or raise --gpu-memory-utilization or --tensor-parallel-size"
        )
    return _fit(ranks, everyone, limits, least_blocks, -(-most // size))


def size_drafter_caches(
    own: MemoryReport, everyone: Sequence[MemoryReport], limits: Limits, most: int
) -> CacheSize:
    """For the target's `most` tokens, if they fit. With fewer, some requests go without drafts."""
    most_blocks = max(1, most // limits.block_size)
    all_fit = _count_missing_bytes(own, everyone, limits, most_blocks, _MIN_STATES) <= 0
    return _fit([own], everyone, limits, most_blocks if all_fit else 1, most_blocks)


def _fit(
    workers: Sequence[MemoryReport],
    everyone: Sequence[MemoryReport],
    limits: Limits,
    least_blocks: int,
    most_blocks: int,
) -> CacheSize:
    """One size for `workers`. Recurrent states get the memory that the paged caches leave: about
    half, but less if those need it for `least_blocks`, and more if they stop at `most_blocks`."""

    def fits(num_blocks: int, num_states: int | None = None) -> bool:
        sizes = num_blocks, num_states
        return all(_count_missing_bytes(own, everyone, limits, *sizes) <= 0 for own in workers)

    num_blocks = _find_largest(least_blocks, most_blocks, fits)
    num_states = _find_largest(_MIN_STATES, _count_useful_states(limits), partial(fits, num_blocks))
    return size_for(num_blocks, workers[0], limits, num_states)


def _find_largest(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """`least`, if no larger number fits."""
    return least + bisect_left(range(least + 1, most + 1), True, key=lambda count: not fits(count))


def _count_useful_states(limits: Limits) -> int:
    return _STATES_PER_SEQ * limits.max_num_seqs


def _count_missing_bytes(
    own: MemoryReport,
    everyone: Sequence[MemoryReport],
    limits: Limits,
    num_blocks: int,
    num_states: int | None,
) -> int:
    """Workers on one device split it so that each holds equally many tokens and states."""
    sharing = [report for report in everyone if report.device == own.device]
    needed = sum(report.peak_bytes for report in sharing)
    for report in sharing:
        counts = size_for(num_blocks, report, limits, num_states).num_blocks
        needed += sum(count * report.block_bytes[group] for group, count in counts.items())
    return needed - min(report.free_bytes for report in sharing)
