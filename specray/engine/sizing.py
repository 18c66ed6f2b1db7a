"""How many tokens the KV caches hold, given what the loaded workers report."""

from collections.abc import Sequence
from typing import NamedTuple

from specray.errors import ConfigError


class Room(NamedTuple):
    device: str  # equal for workers that draw on the same memory
    free_bytes: int  # for all KV caches on that device
    peak_bytes: int  # what this worker's largest step needs beside its cache
    bytes_per_token: int


def tokens_that_fit(own: Room, everyone: Sequence[Room]) -> int:
    """Workers on one device split it so that each holds equally many tokens."""
    sharing = [room for room in everyone if room.device == own.device]
    free = min(room.free_bytes for room in sharing) - sum(room.peak_bytes for room in sharing)
    return free // sum(room.bytes_per_token for room in sharing)


def count_blocks(
    ranks: Sequence[Room], drafters: Sequence[Room], block_size: int, least: int, most: int
) -> int:
    """One count for all ranks: room for `most` tokens, or as many as fit, but `least` at least."""
    everyone = [*ranks, *drafters]
    tightest = min(ranks, key=lambda room: tokens_that_fit(room, everyone))
    num_blocks = tokens_that_fit(tightest, everyone) // block_size
    if num_blocks * block_size < least:
        per_token = sum(r.bytes_per_token for r in everyone if r.device == tightest.device)
        raise ConfigError(
            f"{(least - num_blocks * block_size) * per_token / 2**30:.2f} GiB of memory are "
            f"missing for a KV cache of {least} tokens on {tightest.device}: lower "
            "--max-model-len or --kv-cache-tokens, or on GPUs raise --gpu-memory-utilization or "
            "--tensor-parallel-size"
        )
    return min(num_blocks, -(-most // block_size))


def count_draft_blocks(own: Room, everyone: Sequence[Room], block_size: int, most: int) -> int:
    """As many as the target has, if they fit. With fewer, some requests go without drafts."""
    return max(1, min(tokens_that_fit(own, everyone) // block_size, most))
