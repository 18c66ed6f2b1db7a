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


def derive_key_tensors(keys: Tensor, counters: Tensor) -> Tensor:
    """`derive_keys` for tensors: the same bits, as int64."""
    bits = keys + (counters.long() + 1) * _signed(INCREMENT)
    bits = (bits ^ _shift(bits, 30)) * _signed(MULTIPLIERS[0])
    bits = (bits ^ _shift(bits, 27)) * _signed(MULTIPLIERS[1])
    return bits ^ _shift(bits, 31)


def uniform(keys: Tensor, ids: Tensor) -> Tensor:
    """Float32 strictly inside (0, 1), with steps as fine as 2**-62 near 0."""
    bits = derive_key_tensors(keys, ids)
    return ((_shift(bits, 1) | 1).float() * 2.0**-63).clamp(max=1 - 2.0**-24)


def gumbel(keys: Tensor, ids: Tensor) -> Tensor:
    """Gumbel noise. Its large values decide the argmax, so they come from the precise uniforms."""
    return -torch.log(-torch.log1p(-uniform(keys, ids)))


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def _shift(bits: Tensor, count: int) -> Tensor:
    """A logical right shift. PyTorch's `>>` on int64 copies the sign bit."""
    return (bits >> count) & (_MASK >> count)
