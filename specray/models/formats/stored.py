"""A quantized matrix as it lies in a checkpoint, and how a rank's part is cut out of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from specray.errors import ConfigError
from specray.models.specs.model import Scheme
from specray.models.tensor_files import TensorFiles
from specray_kernels.quantized import (
    BITS,
    GROUP_UNIT,
    MAX_GROUP_SIZE,
    Grouping,
    Quantized,
    choose_grouping,
)

Tile = tuple[int, int]  # the outputs and inputs that share a scale; 0 for all
# Gives the codes of some outputs and inputs as the kernels take them. The inputs start at a
# multiple of GROUP_UNIT, and may reach past the last one.
CodeReader = Callable[[range, range], Tensor]

FP4_TILES = {"nvfp4": (1, 16), "mxfp4": (1, 32)}


@dataclass(frozen=True)
class Module:
    """The tensors of one matrix, or of a stack of them, by what follows its name in theirs."""

    files: TensorFiles
    scheme: Scheme
    name: str
    shape: tuple[int, int]  # outputs, inputs

    def __contains__(self, suffix: str) -> bool:
        return self.name + suffix in self.files

    def find(self, suffix: str, *dtypes: str, shape: tuple[int, ...] | None = None) -> Tensor:
        return self.files.find(self.name + suffix, *dtypes, shape=shape)

    def error(self, suffix: str, fault: str) -> ConfigError:
        return self.files.error(self.name + suffix, fault)

    def count_tiles(self, tile: Tile) -> tuple[int, int]:
        """Down and across. The last ones may overhang."""
        num_outputs, num_inputs = self.shape
        return -(-num_outputs // (tile[0] or num_outputs)), -(
            -num_inputs // (tile[1] or num_inputs)
        )

    def find_tile(self, suffix: str, scales: Tensor, *other_tiles: Tile) -> Tile:
        """The tile of the scheme that accounts for the shape of `scales`."""
        for tile in (*self.scheme.tiles, *other_tiles):
            if scales.shape == self.count_tiles(tile):
                return tile
        raise self.error(
            suffix,
            f"has {list(scales.shape)} scales, which config.json does not imply for a weight of "
            f"{list(self.shape)}",
        )

    def find_groups(self, suffix: str, tile: Tile) -> Tensor | None:
        """Each input's group, if the groups are not runs of consecutive inputs."""
        if suffix not in self:
            return None
        num_inputs = self.shape[1]
        groups = self.find(suffix, "I32", "I64", shape=(num_inputs,)).long()
        is_unset = (groups == -1).all()
        if is_unset or groups.equal(torch.arange(num_inputs) // (tile[1] or num_inputs)):
            return None
        if groups.min() < 0 or groups.max() >= self.count_tiles(tile)[1]:
            raise self.error(suffix, "names groups that have no scale")
        return groups


@dataclass(frozen=True)
class StoredMatrix:
    """What every layout comes down to. Its fields mean what those of `Quantized` do."""

    format: str
    num_inputs: int
    read_codes: CodeReader
    tile: Tile
    scales: Tensor  # one for each tile
    zeros: Tensor | None = None  # likewise; by default, the middle of an integer's range
    factor: float | None = None
    groups: Tensor | None = None  # from `Module.find_groups`

    def cut(self, rows: range, columns: range) -> Quantized:
        if self.groups is not None:
            return self._cut_scattered(rows, columns, self.groups[columns.start : columns.stop])
        size = choose_group_size(self.format, self.tile, self.num_inputs)
        inputs = range(columns.start - columns.start % size, columns.stop + -columns.stop % size)
        codes = self.read_codes(rows, inputs)
        if missing := len(inputs) * BITS[self.format] // 8 - codes.shape[1]:
            codes = F.pad(codes, (0, missing))
        starts = torch.arange(inputs.start, inputs.stop, size)
        whole = self._assemble(rows, size, codes, starts // (self.tile[1] or self.num_inputs))
        return whole.narrow(columns.start - inputs.start, len(columns))

    def _cut_scattered(self, rows: range, columns: range, groups: Tensor) -> Quantized:
        """Sorts the columns by group, and fills each group up with weights of 0."""
        bits, counts = BITS[self.format], groups.bincount(minlength=self.scales.shape[1])
        size = self._choose_scattered_size(counts)
        num_pieces = -(-counts // size)  # of `size` columns, for each group
        num_fillers = num_pieces * size - counts
        tiles = torch.repeat_interleave(num_pieces)

        sorted_groups, order = groups.sort(stable=True)
        places = torch.arange(len(order)) + (num_fillers.cumsum(0) - num_fillers)[sorted_groups]
        input_order = torch.zeros(len(tiles) * size, dtype=torch.int32)
        input_order[places] = order.int()

        num_before = columns.start % GROUP_UNIT
        stored = unpack(
            self.read_codes(rows, range(columns.start - num_before, columns.stop)), bits
        )
        codes = self._spread_zeros(rows, tiles).byte().repeat_interleave(size, dim=1)
        codes[:, places] = stored[:, order + num_before]
        return self._assemble(rows, size, pack(codes, bits), tiles, input_order)

    def _choose_scattered_size(self, counts: Tensor) -> int:
        """A rank has only a part of each group, so smaller pieces may take less memory."""
        if self.format in FP4_TILES:
            return self.tile[1]
        sizes = [
            GROUP_UNIT << shift for shift in range((MAX_GROUP_SIZE // GROUP_UNIT).bit_length())
        ]
        return min(
            sizes, key=lambda n: int((counts + -counts % n).sum()) * count_bits(self.format, n)
        )

    def _assemble(
        self, rows: range, size: int, codes: Tensor, tiles: Tensor, order: Tensor | None = None
    ) -> Quantized:
        """`tiles` has the column of `scales` for each group of `size` codes."""
        grouping, num_inputs = Grouping(self.format, size), len(tiles) * size
        scales = self._spread(self.scales, rows, tiles)
        if self.format not in FP4_TILES:
            zeros = self._spread_zeros(rows, tiles).float()
            return Quantized(grouping, num_inputs, codes, scales.float(), zeros, None, order)
        factors = None if self.factor is None else torch.full((len(rows), 1), self.factor)
        return Quantized(grouping, num_inputs, codes, scales, None, factors, order)

    def _spread(self, by_tile: Tensor, rows: range, tiles: Tensor) -> Tensor:
        by_row = torch.arange(rows.start, rows.stop) // (self.tile[0] or rows.stop + 1)
        return by_tile.index_select(0, by_row).index_select(1, tiles)

    def _spread_zeros(self, rows: range, tiles: Tensor) -> Tensor:
        """The code that stands for 0, for each row and group."""
        if self.zeros is not None:
            return self._spread(self.zeros, rows, tiles)
        middle = 2 ** (BITS[self.format] - 1) if self.format.startswith("int") else 0
        return torch.full((len(rows), len(tiles)), middle, dtype=torch.uint8)


def read_rows(words: Tensor, bits: int) -> CodeReader:
    """For [outputs, words] in which consecutive inputs fill each word from its lowest bits."""
    per_word = 8 * words.itemsize // bits

    def read(rows: range, inputs: range) -> Tensor:
        part = words[rows.start : rows.stop, inputs.start // per_word : -(-inputs.stop // per_word)]
        return as_bytes(part)

    return read


def as_bytes(words: Tensor) -> Tensor:
    """A copy, in which each row's words are split into bytes, the lowest first."""
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """From rows of bytes to a byte for each code."""
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def pack(codes: Tensor, bits: int) -> Tensor:
    return codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4


def count_words(num_codes: int, bits: int) -> int:
    """Of 32 bits."""
    return -(-num_codes * bits // 32)


def choose_group_size(format: str, tile: Tile, num_inputs: int = 0) -> int:
    """A tile that is wider than the kernels' groups can be is cut up, and its scale repeated."""
    if not tile[1]:
        return choose_grouping(format, num_inputs).size
    return math.gcd(tile[1], MAX_GROUP_SIZE)


def count_bits(format: str, group_size: int) -> float:
    """That a weight takes in memory. A group has a header of 32 bits, or a scale of 8."""
    return BITS[format] + (8 if format in FP4_TILES else 32) / group_size
