"""Chooses how each matrix product is made."""

import torch
from torch import Tensor

from specray_kernels.gpu import codes
from specray_kernels.gpu.chip import Chip
from specray_kernels.gpu.experts import group_choices, sum_choices
from specray_kernels.gpu.linear import NUM_COUNTERS, Tiles, multiply
from specray_kernels.interface import Ops
from specray_kernels.operands import Experts, Matrix
from specray_kernels.options import KernelOptions
from specray_kernels.quantized import Quantized, Weight
from specray_kernels.reference import ReferenceOps
from specray_kernels.reference.unpacking import UnpackingOps


class ProductOps(ReferenceOps):
    """The part of the Triton back end that holds and multiplies weights."""

    def __init__(
        self,
        device: torch.device | str,
        activation_dtype: torch.dtype,
        options: KernelOptions | None = None,
        chip: Chip | None = None,
    ) -> None:
        super().__init__(device, activation_dtype)
        self.options = options or KernelOptions()
        self.chip = chip or Chip.of(self.device)
        self._counters = torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=self.device)

    def reference(self) -> Ops:
        return UnpackingOps(self, codes.read_rows, packs_floats=False)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        if not isinstance(weight, Quantized):
            return super().pack(weight, bias)
        return codes.pack(weight, bias if bias is None else self._to_device(bias), self.device)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(x, matrix, x.dtype) if matrix.grouping else super().linear(x, matrix)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.grouping:
            return self._multiply(x, matrix, torch.float32)
        return super().logits(x, matrix)

    def mix_experts(self, x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> Tensor:
        tiles = group_choices(ids, len(experts.down.data))
        gates, values = self._multiply(x, experts.gate_up, x.dtype, tiles).chunk(2, 1)
        x = self.gate(gates, values, experts.activation)
        x = self._multiply(x, experts.down, x.dtype, tiles._replace(repeats=1))
        return sum_choices(x, weights)

    def _multiply(
        self, x: Tensor, matrix: Matrix, dtype: torch.dtype, tiles: Tiles | None = None
    ) -> Tensor:
        return multiply(x, matrix, dtype, self._counters, self.chip.num_multiprocessors, tiles)
