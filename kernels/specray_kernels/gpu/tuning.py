"""Times a few tilings of a product at its first use, and keeps the fastest in Triton's cache.

`triton.autotune` would also time them during a graph's capture, which that would break.
"""

import hashlib
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path

import torch
import triton
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from specray_kernels.gpu.tiling import Tiling

_FILE_NAME = "specray_tiling.txt"
_LEAST_GAIN = 0.03  # less than this may be noise, so the default stays


class Tuner:
    def __init__(self, device_name: str) -> None:
        self._setup = device_name, triton.__version__
        self._chosen: dict[Hashable, Tiling] = {}

    def choose(
        self, key: Hashable, tilings: list[Tiling], launch: Callable[[Tiling], None]
    ) -> Tiling:
        """The first tiling is the default. `key` must print alike in every process."""
        if key in self._chosen:
            return self._chosen[key]
        if torch.cuda.is_current_stream_capturing():
            return tilings[0]
        digest = hashlib.sha256(repr((self._setup, key, tilings)).encode()).hexdigest()
        cache, by_text = get_cache_manager(digest), {repr(tiling): tiling for tiling in tilings}
        path = cache.get_file(_FILE_NAME)
        if not (best := path and by_text.get(Path(path).read_text())):
            try:
                best = _find_fastest(tilings, launch)
                cache.put(repr(best), _FILE_NAME)
            except torch.OutOfMemoryError:  # timing needs 256 MB, to push the weights out of L2
                best = tilings[0]
        self._chosen[key] = best
        return best


def _find_fastest(tilings: list[Tiling], launch: Callable[[Tiling], None]) -> Tiling:
    def time(tiling: Tiling) -> float:
        try:
            return float(do_bench(partial(launch, tiling), warmup=2, rep=10, return_mode="median"))
        except OutOfResources:
            return float("inf")

    times = {tiling: time(tiling) for tiling in tilings}
    times[tilings[0]] *= 1 - _LEAST_GAIN
    return min(tilings, key=times.__getitem__)
