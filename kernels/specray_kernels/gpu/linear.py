"""Matrix products that cuBLAS lacks: with quantized weights, with experts, or with both.

The kernel computes the transposed product. The weights are then the tensor cores' left operand,
which may stay in registers, and a few rows of inputs waste little of a tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.codes import widen
from specray_kernels.operands import Matrix
from specray_kernels.quantized import BITS

NUM_COUNTERS = 1024  # a product is split only if it has at most two tiles for each multiprocessor


class Tiles(NamedTuple):
    """Which rows the experts multiply. A tile has rows of one expert."""

    experts: Tensor  # [tiles] int32; -1 for a tile that is not needed
    rows: Tensor  # [tiles, rows of a tile] int32, of the result; -1 for none
    repeats: int  # row r of the result is made from row r // repeats of the input


class Tiling(NamedTuple):
    outputs: int
    num_splits: int  # of the inputs, among programs
    num_warps: int
    num_stages: int


def choose_tile_rows(num_rows: int) -> int:
    return min(max(triton.next_power_of_2(num_rows), 16), 128)


def choose_tiling(matrix: Matrix, num_tiles: int, tile_rows: int, num_programs: int) -> Tiling:
    """With few rows the product is memory-bound, and needs about `num_programs` to be busy."""
    if tile_rows > 64:
        return Tiling(128, 1, 8, 3)
    num_splits = num_programs // (num_tiles * triton.cdiv(matrix.num_outputs, 64))
    return Tiling(64, max(1, min(num_splits, matrix.num_inputs // 512, 8)), 4, 4)


def multiply(
    x: Tensor,
    matrix: Matrix,
    dtype: torch.dtype,
    counters: Tensor,  # [NUM_COUNTERS] int32, which are 0 before and after
    num_multiprocessors: int,
    tiles: Tiles | None = None,
) -> Tensor:
    if matrix.input_order is not None:
        x = x.index_select(1, matrix.input_order)
    num_rows, grouping = len(x) * (tiles.repeats if tiles else 1), matrix.grouping
    tile_rows = tiles.rows.shape[1] if tiles else choose_tile_rows(num_rows)
    num_tiles = len(tiles.rows) if tiles else triton.cdiv(num_rows, tile_rows)
    out = x.new_empty(num_rows, matrix.num_outputs, dtype=dtype)
    if not num_rows:
        return out
    tiling = choose_tiling(matrix, num_tiles, tile_rows, 4 * num_multiprocessors)
    grid = num_tiles, triton.cdiv(matrix.num_outputs, tiling.outputs), tiling.num_splits
    partial_sums = None
    if tiling.num_splits > 1:
        partial_sums = x.new_empty(*grid, tiling.outputs * tile_rows, dtype=torch.float32)
    _multiply[grid](
        out,
        x,
        matrix.data,
        matrix.headers,
        matrix.factors,
        matrix.bias,
        tiles and tiles.experts,
        tiles and tiles.rows,
        partial_sums,
        counters,
        num_rows,
        REPEATS=tiles.repeats if tiles else 1,
        NUM_OUTPUTS=matrix.num_outputs,
        NUM_INPUTS=matrix.num_inputs,
        NUM_HEADERS=0 if matrix.headers is None else matrix.headers.shape[-2],
        FORMAT=grouping.format if grouping else "",
        USE_PTX=x.itemsize == 2 and not x.is_cpu,
        GROUP_SIZE=grouping.size if grouping else 1,
        NUM_UNUSED=grouping.num_unused if grouping else 0,
        NUM_PARTS=16 // BITS[grouping.format] if grouping else 1,
        WIDTH=matrix.data.shape[-1] if grouping else (128 if tile_rows > 64 else 256) // x.itemsize,
        TILE_ROWS=tile_rows,
        TILE_OUTPUTS=tiling.outputs,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages if x.itemsize == 2 else 1,
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    out,
    x,
    weights,  # [experts, outputs, inputs] floats, or words as codes.py lays them out
    headers,
    factors,
    biases,
    tile_experts,
    tile_rows,
    partial_sums,
    counters,
    num_rows,
    REPEATS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    NUM_HEADERS: tl.constexpr,
    FORMAT: tl.constexpr,
    USE_PTX: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NUM_UNUSED: tl.constexpr,
    NUM_PARTS: tl.constexpr,  # of a block
    WIDTH: tl.constexpr,  # of a part
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
):
    tile = tl.program_id(0)
    expert, rows = tl.zeros([], tl.int64), tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    if tile_experts is not None:
        expert = tl.load(tile_experts + tile).to(tl.int64)
        if expert < 0:
            return
        rows = tl.load(tile_rows + rows)
    real = (rows >= 0) & (rows < num_rows)
    x += (rows // REPEATS).to(tl.int64)[:, None] * NUM_INPUTS
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    own = outputs % NUM_OUTPUTS  # so that reading weights needs no mask

    BLOCK: tl.constexpr = NUM_PARTS * WIDTH
    NUM_CODES: tl.constexpr = (NUM_UNUSED + NUM_INPUTS + GROUP_SIZE - 1) // GROUP_SIZE * GROUP_SIZE
    NUM_BLOCKS: tl.constexpr = (NUM_CODES + BLOCK - 1) // BLOCK
    HEADER_INPUTS: tl.constexpr = GROUP_SIZE if factors is None else BLOCK
    lanes = tl.arange(0, WIDTH)[None, :]
    if headers is None:
        weights += (expert * NUM_OUTPUTS + own)[:, None] * NUM_INPUTS + lanes
    else:
        weights += (expert * NUM_BLOCKS * NUM_OUTPUTS + own)[:, None] * WIDTH + lanes
        headers += expert * NUM_HEADERS * NUM_OUTPUTS + own

    share = tl.cdiv(NUM_BLOCKS, tl.num_programs(2))
    first_block = tl.program_id(2) * share
    sums = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    end = tl.minimum(first_block + share, NUM_BLOCKS)
    for block in range(first_block, end):
        if headers is not None:
            words = tl.load(weights + block * (NUM_OUTPUTS * WIDTH))
        for PART in tl.static_range(NUM_PARTS):
            columns = block * BLOCK + (PART * WIDTH - NUM_UNUSED) + lanes
            inside = tl.full([1, WIDTH], True, tl.int1)
            if NUM_BLOCKS * BLOCK != NUM_INPUTS:
                inside = (columns >= 0) & (columns < NUM_INPUTS)
            inputs = tl.load(x + columns, real[:, None] & inside, 0)
            if headers is None:
                part = tl.load(weights + block * BLOCK, inside, 0)
            else:
                index = block * BLOCK // HEADER_INPUTS + PART * WIDTH // HEADER_INPUTS
                header = tl.load(headers + index * NUM_OUTPUTS)
                part = widen(words, header, inputs, PART, FORMAT, USE_PTX)
            sums = tl.dot(part, tl.trans(inputs), sums, input_precision="ieee")

    is_last = True
    if partial_sums is not None:
        sums, is_last = _add_splits(sums, partial_sums, counters)
    if is_last:
        if factors is not None:
            sums *= tl.load(factors + expert * NUM_OUTPUTS + own)[:, None]
        if biases is not None:
            sums += tl.load(biases + expert * NUM_OUTPUTS + own)[:, None]
        cells = rows.to(tl.int64)[None, :] * NUM_OUTPUTS + outputs[:, None]
        tl.store(out + cells, sums, real[None, :] & (outputs < NUM_OUTPUTS)[:, None])


@triton.jit
def _add_splits(sums, partial_sums, counters):
    """The last of a tile's programs to finish gets the total, which it adds up in a fixed order."""
    tile, num_splits = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.num_programs(2)
    cells = tl.arange(0, sums.shape[0])[:, None] * sums.shape[1] + tl.arange(0, sums.shape[1])
    partial_sums += tile * num_splits * sums.numel + cells
    tl.store(partial_sums + tl.program_id(2) * sums.numel, sums)
    tl.debug_barrier()  # one thread counts for all, so all must have stored
    is_last = tl.atomic_add(counters + tile, 1) == num_splits - 1
    if is_last:
        tl.store(counters + tile, 0)
        sums = tl.zeros_like(sums)
        for split in range(num_splits):
            sums += tl.load(partial_sums + split * sums.numel, cache_modifier=".cg")
    return sums, is_last
