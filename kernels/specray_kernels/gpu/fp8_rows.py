"""Rounds activations to FP8 for a product, as `unpacking.round_to_fp8` does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.quantized import FP8_MAX
from specray_kernels.reference.unpacking import LEAST_FP8_RANGE


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values [T, width], and each row's float32 scale."""
    num_rows, width = x.shape
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(num_rows, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    num_warps = min(max(block // 512, 1), 16)
    _round_rows[num_rows,](
        out, scales, x, LEAST_FP8_RANGE, 1 / FP8_MAX, width, block, num_warps=num_warps
    )
    return out, scales


@triton.jit
def _round_rows(out, scales, x, least_range, step, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), least_range) * step
    tl.store(scales + row, scale)
    # On sm_89, Triton 3.6 and 3.7 first cut off the 13 bits that float16 lacks. If any of those is
    # set, so is the bit above them here, which keeps a value past a tie from looking like the tie.
    bits = tl.div_rn(values, scale).to(tl.int32, bitcast=True)
    bits |= (bits & 0x1FFF) + 0x1FFF & 0x2000
    rounded = bits.to(tl.float32, bitcast=True).to(tl.float8e4nv)
    tl.store(out + row * WIDTH + columns, rounded, columns < WIDTH)
