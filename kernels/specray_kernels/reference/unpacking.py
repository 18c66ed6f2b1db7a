"""The reference ops for weights in another back end's layout."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from specray_kernels.interface import Ops
from specray_kernels.operands import Matrix
from specray_kernels.quantized import FP8_MAX, Weight
from specray_kernels.reference import ReferenceOps
from specray_kernels.reference.experts import one_of

LEAST_FP8_RANGE = 1e-30  # of a row, so that one of zeros is not divided by zero
PIECE_WEIGHTS = 1 << 22  # unpacked at once; a few copies of them exist, in 32 bits

# Gives some rows of a matrix that is no stack, as [rows, inputs] float32. Their columns are in the
# stored order, which `input_order` describes.
ReadRows = Callable[[Matrix, Tensor], Tensor]


class UnpackingOps(ReferenceOps):
    """It multiplies in float32, and unpacks so few rows at a time that it fits a full device."""

    def __init__(self, back_end: Ops, read_rows: ReadRows, packs_floats: bool = True) -> None:
        """Unless the back end `packs_floats`, torch multiplies by them as they are."""
        super().__init__(back_end.device, back_end.activation_dtype)
        self._back_end = back_end
        self._read_rows = read_rows
        self._packs_floats = packs_floats

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return self._back_end.pack(weight, bias)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.grouping or self._packs_floats:
            return self._multiply(x, matrix, x.dtype)
        return super().linear(x, matrix)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.grouping or self._packs_floats:
            return self._multiply(x, matrix, torch.float32)
        return super().logits(x, matrix)

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        if not self._packs_floats:
            return super().linear_by_head(x, stack)
        by_head = [self.linear(x[:, head], one_of(stack, head)) for head in range(x.shape[1])]
        return torch.stack(by_head, 1)

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        inside = ids.clamp(0, matrix.num_outputs - 1)
        rows = self._read_rows(matrix, inside).to(self.activation_dtype)
        return rows.masked_fill_((inside != ids)[:, None], 0)

    def _multiply(self, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        out = x.new_empty(len(x), matrix.num_outputs, dtype=dtype)
        if matrix.input_order is not None:
            x = x.index_select(1, matrix.input_order)
        if matrix.rounds_inputs:
            x = round_to_fp8(x) if matrix.grouping else x.bfloat16()
        x, step = x.float(), max(1, PIECE_WEIGHTS // max(1, matrix.num_inputs))
        for first in range(0, matrix.num_outputs, step):
            end = min(first + step, matrix.num_outputs)
            weight = self._read_rows(matrix, torch.arange(first, end, device=self.device))
            bias = None if matrix.bias is None else matrix.bias[first:end].float()
            out[:, first:end] = F.linear(x, weight, bias)
        return out


def round_to_fp8(x: Tensor) -> Tensor:
    """In float32. Each row is rounded to E4M3 with a scale that its largest value just fits."""
    x = x.float()
    scales = x.abs().amax(1, keepdim=True).clamp(min=LEAST_FP8_RANGE) * (1 / FP8_MAX)
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


def split_headers(headers: Tensor, format: str) -> tuple[Tensor, Tensor | None]:
    """The scales and the zeros that `Quantized.headers` joined."""
    if format == "fp8":
        return headers.view(torch.float32) / 256, None
    return (headers & -256).view(torch.float32), (headers & 255) / (16 if format == "int4" else 1)
