"""Counter-based noise: the definition that every back end reproduces.

The bits for (key, id) are output `id` of a SplitMix64 generator seeded with `key`.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

INCREMENT = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_MASK = 2**64 - 1


def derive_keys(keys: NDArray[np.int64], counters: NDArray[np.int64]) -> NDArray[np.int64]:
    """An independent key for each pair of key and counter."""
    bits = (keys + (counters + 1) * _signed(INCREMENT)).view(np.uint64)
    bits = (bits ^ bits >> 30) * MULTIPLIERS[0]
    bits = (bits ^ bits >> 27) * MULTIPLIERS[1]
    return (bits ^ bits >> 31).view(np.int64)


def uniform(keys: Tensor, ids: Tensor) -> Tensor:
    """Float32 strictly inside (0, 1), with steps as fine as 2**-62 near 0."""
    bits = keys + (ids.long() + 1) * _signed(INCREMENT)
    bits = (bits ^ _shift(bits, 30)) * _signed(MULTIPLIERS[0])
    bits = (bits ^ _shift(bits, 27)) * _signed(MULTIPLIERS[1])
    bits = bits ^ _shift(bits, 31)
    return ((_shift(bits, 1) | 1).float() * 2.0**-63).clamp(max=1 - 2.0**-24)


def gumbel(keys: Tensor, ids: Tensor) -> Tensor:
    """Small uniforms give the large values, so the tail that wins has the finest steps."""
    return -torch.log(-torch.log1p(-uniform(keys, ids)))


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def _shift(bits: Tensor, count: int) -> Tensor:
    """A logical shift: PyTorch's int64 copies the sign bit."""
    return (bits >> count) & (_MASK >> count)
