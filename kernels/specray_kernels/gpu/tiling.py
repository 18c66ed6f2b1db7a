"""How a product is cut into tiles, and in which order its sums are made.

The inputs are cut into a few *splits*. Each is summed from 0, and then they are added in order. So
the same bits come out whether one program makes all splits, or each has a program of its own.
"""

from typing import NamedTuple

import triton
from torch import Tensor

from specray_kernels.gpu.chip import Chip
from specray_kernels.gpu.codes import count_block_inputs
from specray_kernels.operands import Matrix

_MAX_SPLITS = 8
_LEAST_SPLIT_INPUTS = 512


class Tiles(NamedTuple):
    """The rows of a product's result. Those of one tile multiply the same weight of a stack."""

    size: int
    num_tiles: int
    num_for_one_token: int = 1
    num_heads: int | None = None  # if given, row r multiplies weight r % num_heads
    experts: Tensor | None = None  # [tiles] int32; -1 for a tile that is not needed
    rows: Tensor | None = None  # [tiles, size] int32, with `experts`; -1 for none
    repeats: int = 1  # row r of the result is made from row r // repeats of the input


class Tiling(NamedTuple):
    outputs: int  # of a program
    inputs: int  # of one turn of its loop
    num_warps: int
    num_stages: int
    # Whether each part of a block of codes has a product of its own. A group of warps would wait
    # for each. But if warps work alone, only such a chain keeps them from widening the same codes.
    by_part: bool


class Splits(NamedTuple):
    num_splits: int
    in_parallel: bool  # whether each has a program of its own


def choose_tile_rows(num_rows: int, matrix: Matrix, itemsize: int, batch_invariant: bool) -> int:
    """A fixed tile is as tall as it can be while a product of one row still waits for memory."""
    if batch_invariant:
        return 32 if matrix.grouping else 64
    return min(max(triton.next_power_of_2(num_rows), 16), 128 if itemsize == 2 else 64)


def list_tilings(matrix: Matrix, tile_rows: int, itemsize: int, chip: Chip) -> list[Tiling]:
    """The default, and then what tuning may prefer. All sum in the same order."""
    if matrix.headers is None:
        inputs = 64 if tile_rows > 32 else 128
        weight_bytes = inputs * itemsize  # of one output, in one turn
    else:
        inputs = count_block_inputs(matrix)
        weight_bytes = sum(x.shape[-1] * x.itemsize for x in (matrix.data, matrix.headers))
    if itemsize == 4:  # without tensor cores
        return [Tiling(64, inputs, 4, 1, by_part=True)]

    # Only the tensor cores of sm_90 and sm_100 read shared memory, and work in groups of warps.
    by_warp = chip.capability // 10 not in (9, 10)

    def fit(outputs: int, num_warps: int) -> Tiling:
        num_buffers = chip.shared_bytes // (outputs * weight_bytes + tile_rows * inputs * itemsize)
        num_stages = min(num_buffers + by_warp, 4 if tile_rows < 128 else 3)  # one is in registers
        return Tiling(outputs, inputs, num_warps, num_stages, by_part=by_warp)

    if tile_rows == 128:
        return [fit(128, 8), fit(64, 4)]
    return [fit(128, 4), fit(64, 4), fit(128, 8)]


def choose_splits(
    matrix: Matrix, tiles: Tiles, tiling: Tiling, chip: Chip, batch_invariant: bool
) -> Splits:
    """Splits the inputs if the tiles alone would leave multiprocessors idle.

    Under `batch_invariant`, every batch has the splits that suit one token.
    """
    num_wanted = chip.num_multiprocessors * (2 if tiles.size < 128 else 1)
    across = triton.cdiv(matrix.num_outputs, tiling.outputs)
    num_tiles = tiles.num_for_one_token if batch_invariant else tiles.num_tiles
    most = min(matrix.num_inputs // _LEAST_SPLIT_INPUTS, _MAX_SPLITS)
    num_splits = max(1, min(num_wanted // (num_tiles * across), most))
    return Splits(num_splits, 2 * tiles.num_tiles * across <= num_wanted)
