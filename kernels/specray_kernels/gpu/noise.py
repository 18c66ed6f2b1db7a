"""The noise that `specray_kernels.noise` defines, for use inside kernels."""

import triton
import triton.language as tl

from specray_kernels import noise

_INCREMENT = tl.constexpr(noise.INCREMENT)
_FIRST_MULTIPLIER = tl.constexpr(noise.MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(noise.MULTIPLIERS[1])


@triton.jit
def random_bits(key, ids):
    """`noise.derive_keys`, as uint64."""
    bits = key.to(tl.uint64, bitcast=True) + (ids.to(tl.uint64) + 1) * _INCREMENT
    bits = (bits ^ (bits >> 30)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 27)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 31)


@triton.jit
def uniform(key, ids):
    return tl.minimum(((random_bits(key, ids) >> 1) | 1).to(tl.float32) * 2.0**-63, 1 - 2.0**-24)


@triton.jit
def gumbel(key, ids):
    """Triton has no log1p of its own, so small uniforms use its Taylor series."""
    u = uniform(key, ids)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))
