"""Matrix products that cuBLAS lacks: with quantized weights, with experts, or with both."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.tiles import find_run, first_tile
from specray_kernels.operands import Matrix


def multiply(x: Tensor, matrix: Matrix, starts: Tensor | None, dtype: torch.dtype) -> Tensor:
    num_rows, grouping = len(x), matrix.grouping
    num_experts = 1 if starts is None else len(starts) - 1
    # With few rows the product is memory-bound, and narrow tiles keep every multiprocessor busy.
    tile_rows, tile_outputs = (16, 32) if num_rows <= 32 * num_experts else (64, 128)
    num_tiles = triton.cdiv(num_rows, tile_rows) + (0 if starts is None else num_experts)
    max_tile_inputs = 256 // x.itemsize
    out = x.new_empty(num_rows, matrix.num_outputs, dtype=dtype)
    _multiply[num_tiles, triton.cdiv(matrix.num_outputs, tile_outputs)](
        out,
        x,
        matrix.data,
        matrix.headers,
        starts,
        num_rows,
        NUM_EXPERTS=num_experts,
        NUM_OUTPUTS=matrix.num_outputs,
        NUM_INPUTS=matrix.num_inputs,
        ROW_LEN=matrix.data.shape[-1],
        FORMAT=grouping.format if grouping else "",
        GROUP_SIZE=grouping.size if grouping else 1,
        NUM_UNUSED=grouping.num_unused if grouping else 0,
        TILE_ROWS=tile_rows,
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=math.gcd(grouping.size, max_tile_inputs) if grouping else max_tile_inputs,
        num_stages=3,
    )
    return out if matrix.bias is None else out.add_(matrix.bias)


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    out,
    x,
    weights,  # [experts, outputs, ROW_LEN] floats, or bytes of codes
    headers,  # [experts, groups, outputs], or None
    starts,  # [experts + 1], or None
    num_rows,
    NUM_EXPERTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    ROW_LEN: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NUM_UNUSED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,  # within one group
):
    tile = tl.program_id(0)
    expert, first_row, end = tl.zeros_like(tile), tile * TILE_ROWS, num_rows
    if starts is not None:
        expert = find_run(starts, NUM_EXPERTS, tile, 1, TILE_ROWS)
        start, end = tl.load(starts + expert), tl.load(starts + expert + 1)
        first_row = start + (tile - first_tile(start, expert, 1, TILE_ROWS)) * TILE_ROWS
    if first_row >= end:
        return

    rows = (first_row + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    clamped = tl.minimum(outputs, NUM_OUTPUTS - 1)  # so that reading weights needs no mask
    weights += (expert.to(tl.int64) * NUM_OUTPUTS + clamped)[:, None] * ROW_LEN
    NUM_GROUPS: tl.constexpr = (NUM_UNUSED + NUM_INPUTS + GROUP_SIZE - 1) // GROUP_SIZE
    sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for first in range(0, NUM_UNUSED + NUM_INPUTS, TILE_INPUTS):
        columns = (first - NUM_UNUSED + tl.arange(0, TILE_INPUTS))[None, :]
        inside = (columns >= 0) & (columns < NUM_INPUTS)
        inputs = tl.load(x + rows * NUM_INPUTS + columns, (rows < end) & inside, 0)
        if headers is None:
            floats = tl.load(weights + columns, inside, 0)
            sums = tl.dot(inputs, tl.trans(floats), sums, input_precision="ieee")
        else:
            group = expert.to(tl.int64) * NUM_GROUPS + first // GROUP_SIZE
            header = tl.load(headers + group * NUM_OUTPUTS + clamped)
            levels, scales = _decode(weights, first, header, FORMAT, TILE_INPUTS)
            products = tl.dot(inputs, tl.trans(levels.to(inputs.dtype)), input_precision="ieee")
            sums += products * scales[None, :]
    outputs = outputs[None, :]
    tl.store(out + rows * NUM_OUTPUTS + outputs, sums, (rows < end) & (outputs < NUM_OUTPUTS))


@triton.jit
def _decode(rows, first, header, FORMAT: tl.constexpr, COUNT: tl.constexpr):
    """The unscaled weights, which any 16-bit float holds exactly, and their scales."""
    if FORMAT == "int4":
        pairs = tl.load(rows + first // 2 + tl.arange(0, COUNT // 2)[None, :]).to(tl.int32)
        codes = tl.interleave(pairs & 15, pairs >> 4)
    else:
        codes = tl.load(rows + first + tl.arange(0, COUNT)[None, :]).to(tl.int32)
    if FORMAT == "fp8":  # converted by moving its bits, since an A100 has no fp8 type
        bits = ((codes & 128) << 8 | (codes & 127) << 7).to(tl.uint16)
        levels = bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        zeros = (header & 255).to(tl.float32) * (0.0625 if FORMAT == "int4" else 1.0)
        levels = codes.to(tl.float32) - zeros[:, None]
        header &= -256
    return levels, header.to(tl.float32, bitcast=True)
