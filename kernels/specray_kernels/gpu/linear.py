"""The matrix product: by floats or by codes, and by one weight or by a stack of them.

The kernel computes the transposed product. The weights are then the tensor cores' left operand,
which may stay in registers, and a few rows of inputs waste little of a tile.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from specray_kernels.gpu.tiling import Splits, Tiles, Tiling
from specray_kernels.gpu.widening import widen_block, widen_part
from specray_kernels.operands import Matrix

NUM_COUNTERS = 1024  # splits run in parallel only with at most two tiles for each multiprocessor


@dataclass(frozen=True, slots=True)
class Product:
    """One product's operands. It only writes `out`, so it may be launched any number of times."""

    out: Tensor
    x: Tensor
    row_scales: Tensor | None  # [rows of x] float32, if `x` is FP8
    matrix: Matrix
    tiles: Tiles
    splits: Splits
    batch_invariant: bool
    counters: Tensor  # [NUM_COUNTERS] int32, which are 0 before and after

    def launch(self, tiling: Tiling) -> None:
        matrix, tiles, (num_splits, in_parallel) = self.matrix, self.tiles, self.splits
        grouping, headers = matrix.grouping, matrix.headers
        if headers is not None:
            headers = headers.view(torch.int32)
        across = triton.cdiv(matrix.num_outputs, tiling.outputs)
        grid = tiles.num_tiles, across, num_splits if in_parallel else 1
        num_partial = grid[0] * grid[1] * grid[2] * tiling.outputs * tiles.size
        _multiply[grid](
            self.out,
            self.x,
            self.row_scales,
            matrix.data,
            headers,
            matrix.factors,
            matrix.bias,
            tiles.experts,
            tiles.rows,
            self.out.new_empty(num_partial if grid[2] > 1 else 1, dtype=torch.float32),
            self.counters,
            len(self.out),
            tiles.num_heads,
            num_splits // grid[2] if self.batch_invariant else None,
            REPEATS=tiles.repeats,
            NUM_OUTPUTS=matrix.num_outputs,
            NUM_INPUTS=matrix.num_inputs,
            FORMAT=grouping.format if grouping else "",
            GROUP_SIZE=grouping.size if grouping else 1,
            NUM_UNUSED=grouping.num_unused if grouping else 0,
            WEIGHTS_WIDTH=matrix.data.shape[-1] if grouping else 0,
            HEADERS_WIDTH=0 if headers is None else headers.shape[-1],
            TILE_ROWS=tiles.size,
            TILE_OUTPUTS=tiling.outputs,
            BLOCK=tiling.inputs,
            BY_PART=tiling.by_part,
            NUM_STAGES=tiling.num_stages,
            num_warps=tiling.num_warps,
            enable_fp_fusion=False,  # the compiler must not choose where a sum is rounded
        )


@triton.jit(do_not_specialize=["num_rows", "num_heads", "own_splits"])
def _multiply(
    out,
    x,
    row_scales,
    weights,  # [experts, outputs, inputs] floats, or codes as codes.py lays them out
    headers,
    factors,
    biases,
    tile_experts,
    tile_rows,
    partial_sums,
    counters,
    num_rows,
    num_heads,
    own_splits,  # how many each program makes; None for one, which takes fewer registers
    REPEATS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NUM_UNUSED: tl.constexpr,
    WEIGHTS_WIDTH: tl.constexpr,  # the elements of an output's codes in one block
    HEADERS_WIDTH: tl.constexpr,  # and of its headers
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_PART: tl.constexpr,
    NUM_STAGES: tl.constexpr,
):
    expert = tl.zeros([], tl.int64)
    if tile_experts is not None:
        expert = tl.load(tile_experts + tl.program_id(0)).to(tl.int64)
        if expert < 0:
            return
    if num_heads is not None:
        expert += tl.program_id(0) % num_heads
    places = tl.arange(0, TILE_ROWS)
    rows, real = _find_rows(places, tile_rows, num_rows, num_heads, TILE_ROWS)
    x += (rows // REPEATS).to(tl.int64)[:, None] * NUM_INPUTS
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    own = outputs % NUM_OUTPUTS  # so that reading weights needs no mask

    NUM_CODES: tl.constexpr = (NUM_UNUSED + NUM_INPUTS + GROUP_SIZE - 1) // GROUP_SIZE * GROUP_SIZE
    NUM_BLOCKS: tl.constexpr = (NUM_CODES + BLOCK - 1) // BLOCK
    LIMIT: tl.constexpr = None if NUM_BLOCKS * BLOCK == NUM_INPUTS else NUM_INPUTS
    SHARING: tl.constexpr = (GROUP_SIZE + BLOCK - 1) // BLOCK  # blocks that have the same headers
    if headers is None:
        weights += (expert * NUM_OUTPUTS + own)[:, None] * NUM_INPUTS
    else:
        weights += (expert * NUM_BLOCKS * NUM_OUTPUTS + own)[:, None] * WEIGHTS_WIDTH
        weights += tl.arange(0, WEIGHTS_WIDTH)[None, :]
        headers += (expert * (NUM_BLOCKS // SHARING) * NUM_OUTPUTS + own)[:, None] * HEADERS_WIDTH
        headers += tl.arange(0, HEADERS_WIDTH)[None, :]

    num_own = 1 if own_splits is None else own_splits
    num_splits = num_own * tl.num_programs(2)
    total = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for split in range(num_own):
        first_block = (tl.program_id(2) + split) * NUM_BLOCKS // num_splits
        end = (tl.program_id(2) + split + 1) * NUM_BLOCKS // num_splits
        sums = tl.zeros_like(total)
        # With the stages named here, Triton also fetches ahead what no `dot` takes: FP8's scales.
        for block in tl.range(first_block, end, num_stages=NUM_STAGES):
            start = block * BLOCK - NUM_UNUSED
            if headers is None:
                inputs = _load_columns(x, real, start, BLOCK, LIMIT)
                floats = _load_columns(weights, None, start, BLOCK, LIMIT)
                sums = tl.dot(floats, inputs.T, sums, input_precision="ieee")
            else:
                codes = tl.load(weights + block * (NUM_OUTPUTS * WEIGHTS_WIDTH))
                header = tl.load(headers + block // SHARING * (NUM_OUTPUTS * HEADERS_WIDTH))
                if row_scales is not None:
                    # FP8 tensor cores keep few bits of a sum, so each block starts from 0.
                    unscaled = tl.dot(codes, _load_columns(x, real, start, BLOCK, LIMIT).T)
                    sums = tl.fma(unscaled, header.to(tl.float32, bitcast=True), sums)
                elif BY_PART:
                    for PART in tl.static_range(BLOCK // WEIGHTS_WIDTH):
                        part_start = start + PART * WEIGHTS_WIDTH
                        inputs = _load_columns(x, real, part_start, WEIGHTS_WIDTH, LIMIT)
                        floats = widen_part(codes, header, PART, inputs.dtype, FORMAT)
                        sums = tl.dot(floats, inputs.T, sums, input_precision="ieee")
                else:
                    inputs = _load_columns(x, real, start, BLOCK, LIMIT)
                    sums = tl.dot(widen_block(codes, header, inputs.dtype, FORMAT), inputs.T, sums)
        total += sums

    epilogue = out, row_scales, factors, biases, expert, outputs
    if tl.num_programs(2) == 1:
        _store(total, rows, real, *epilogue, REPEATS, NUM_OUTPUTS)
    else:
        tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        splits = partial_sums + tile * tl.num_programs(2) * total.numel  # [splits, rows, outputs]
        splits += tl.arange(0, TILE_OUTPUTS)[:, None]
        cells = tl.program_id(2) * total.numel + places[None, :] * TILE_OUTPUTS
        tl.store(splits + cells, total, real[None, :])
        if _is_last(counters + tile):
            # A piece at a time, so that a tall tile with few real rows costs what a short one does.
            PIECE: tl.constexpr = 32 if TILE_ROWS > 64 else 16
            for first in range(0, tl.sum(real.to(tl.int32)), PIECE):
                piece = first + tl.arange(0, PIECE)
                own_rows, is_real = _find_rows(piece, tile_rows, num_rows, num_heads, TILE_ROWS)
                added = _add_splits(splits + piece[None, :] * TILE_OUTPUTS, is_real, total.numel)
                _store(added, own_rows, is_real, *epilogue, REPEATS, NUM_OUTPUTS)


@triton.jit
def _find_rows(places, tile_rows, num_rows, num_heads, TILE_ROWS: tl.constexpr):
    """The rows of the result at some places of this program's tile. The real ones come first."""
    tile = tl.program_id(0)
    if tile_rows is not None:
        rows = tl.load(tile_rows + tile * TILE_ROWS + places)
    elif num_heads is not None:
        rows = (tile // num_heads * TILE_ROWS + places) * num_heads + tile % num_heads
    else:
        rows = tile * TILE_ROWS + places
    return rows, (rows >= 0) & (rows < num_rows)


@triton.jit
def _load_columns(rows, real, start, WIDTH: tl.constexpr, LIMIT: tl.constexpr):
    """Zeros stand for rows that are not real, and with a `LIMIT`, for columns outside it."""
    columns, inside = start + tl.arange(0, WIDTH)[None, :], tl.full([1, WIDTH], True, tl.int1)
    if LIMIT is not None:
        inside = (columns >= 0) & (columns < LIMIT)
    return tl.load(rows + columns, inside if real is None else real[:, None] & inside, 0.0)


@triton.jit
def _is_last(counter):
    """Whether all other splits of this tile are stored. Then the counter is 0 again."""
    tl.debug_barrier()  # one thread counts for all, so all must have stored
    is_last = tl.atomic_add(counter, 1) == tl.num_programs(2) - 1
    if is_last:
        tl.store(counter, 0)
    return is_last


@triton.jit
def _add_splits(cells, real, STRIDE: tl.constexpr):
    total, num_stored = tl.zeros(cells.shape, tl.float32), tl.where(real, tl.num_programs(2), 0)
    for first in range(0, tl.num_programs(2), 4):
        for step in tl.static_range(4):  # so that four loads wait together
            is_stored = first + step < num_stored[None, :]
            total += tl.load(cells + (first + step) * STRIDE, is_stored, 0, cache_modifier=".cg")
    return total


@triton.jit
def _store(
    total,
    rows,
    real,
    out,
    row_scales,
    factors,
    biases,
    expert,
    outputs,
    REPEATS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
):
    inside = outputs < NUM_OUTPUTS
    if row_scales is not None:  # a header is 256 times its scale
        total *= tl.load(row_scales + rows // REPEATS, real, 0)[None, :] * (1 / 256)
    if factors is not None:
        total *= tl.load(factors + expert * NUM_OUTPUTS + outputs, inside, 0)[:, None]
    if biases is not None:
        total += tl.load(biases + expert * NUM_OUTPUTS + outputs, inside, 0)[:, None]
    cells = rows.to(tl.int64)[None, :] * NUM_OUTPUTS + outputs[:, None]
    tl.store(out + cells, total, real[None, :] & inside[:, None])
