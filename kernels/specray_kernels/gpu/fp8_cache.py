"""Keys and values in FP8 (e4m3), without scales.

Triton refuses the type on chips before sm_89, so there the kernels take such a cache as bytes.
Stores are few, so all chips round them in software, and write bytes.
"""

import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.chip import LEAST_FP8_CAPABILITY, Chip
from specray_kernels.operands import fp8_as_bytes


def view_for_loads(cache: Tensor, chip: Chip) -> Tensor:
    return cache if chip.capability >= LEAST_FP8_CAPABILITY else fp8_as_bytes(cache)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """What a cache of `dtype` holds for `x`. FP8 rounds to the nearest even, and saturates."""
    if dtype == tl.uint8:
        x = x.to(tl.float32)
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        # 20 bits of the mantissa go, and the exponent's bias falls from 127 to 7.
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        # The last bit of 2^14 is worth 2^-9, which is the step between subnormals.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
        x = (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)
    return x


@triton.jit
def match_cache(queries, cache):
    """Queries in the type that the cache is cheapest to widen to, which for FP8 is float16."""
    if cache.dtype.element_ty.primitive_bitwidth == 8 and queries.dtype == tl.bfloat16:
        queries = tl.clamp(queries.to(tl.float32), -65504.0, 65504.0).to(tl.float16)
    return queries


@triton.jit
def widen(x, dtype: tl.constexpr):
    """The values that a cache's `x` stand for, exactly."""
    if x.dtype == tl.uint8:  # in a float16, the same exponent and mantissa are 1/256 of the value
        bits = x.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        x = bits.to(tl.float16, bitcast=True) * 256
    return x.to(dtype)
