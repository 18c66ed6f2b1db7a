"""Chooses how each matrix product is made."""

import torch
import triton
from torch import Tensor

from specray_kernels.gpu import codes, fp8_rows
from specray_kernels.gpu.chip import LEAST_FP8_CAPABILITY, Chip
from specray_kernels.gpu.experts import group_choices, sum_choices
from specray_kernels.gpu.linear import NUM_COUNTERS, Product
from specray_kernels.gpu.tiling import Tiles, choose_splits, choose_tile_rows, list_tilings
from specray_kernels.gpu.tuning import Tuner
from specray_kernels.interface import Ops
from specray_kernels.operands import Experts, Matrix
from specray_kernels.options import KernelOptions
from specray_kernels.quantized import Quantized, Weight
from specray_kernels.reference import ReferenceOps
from specray_kernels.reference.unpacking import UnpackingOps


class ProductOps(ReferenceOps):
    """The part of the Triton back end that holds and multiplies weights.

    cuBLAS multiplies by plain floats, except under `batch_invariant`: it sums in an order that
    depends on the number of rows.
    """

    def __init__(
        self,
        device: torch.device | str,
        activation_dtype: torch.dtype,
        options: KernelOptions | None = None,
        chip: Chip | None = None,
    ) -> None:
        super().__init__(device, activation_dtype)
        self.name = "triton"
        self.capturable = self.device.type == "cuda"
        self.options = options or KernelOptions()
        self.chip = chip or Chip.of(self.device)
        if self.options.fp8_products and self.chip.capability < LEAST_FP8_CAPABILITY:
            raise NotImplementedError(
                f"this GPU (sm_{self.chip.capability}) has no FP8 tensor cores, "
                f"which came with sm_{LEAST_FP8_CAPABILITY}"
            )
        self._counters = torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=self.device)
        self.tuner = None
        if self.device.type == "cuda" and not (
            self.options.batch_invariant or triton.knobs.runtime.interpret
        ):
            self.tuner = Tuner(torch.cuda.get_device_name(self.device))

    def reference(self) -> Ops:
        return UnpackingOps(self, codes.read_rows, packs_floats=False)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        if not isinstance(weight, Quantized):
            return super().pack(weight, bias)
        bias = bias if bias is None else self._to_device(bias)
        weight = weight.to(self.device)
        return codes.pack(weight, bias, self.activation_dtype, self.options.fp8_products)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.grouping or self.options.batch_invariant:
            return self._multiply(x, matrix, x.dtype, self._tile(len(x), matrix))
        return super().linear(x, matrix)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.grouping or self.options.batch_invariant:
            return self._multiply(x, matrix, torch.float32, self._tile(len(x), matrix))
        return super().logits(x, matrix)

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        if not self.options.batch_invariant:
            return super().linear_by_head(x, stack)
        num_tokens, num_heads = x.shape[:2]
        own = self._tile(num_tokens, stack)
        tiles = Tiles(own.size, own.num_tiles * num_heads, num_heads, num_heads=num_heads)
        out = self._multiply(x.flatten(0, 1), stack, x.dtype, tiles)
        return out.view(num_tokens, num_heads, stack.num_outputs)

    def mix_experts(self, x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> Tensor:
        num_experts = len(experts.down.data)
        tile_rows = self._tile(2 * ids.numel() // num_experts, experts.gate_up).size
        tiles = group_choices(ids, num_experts, tile_rows)
        gates, values = self._multiply(x, experts.gate_up, x.dtype, tiles).chunk(2, 1)
        x = self.gate(gates, values, experts.activation)
        x = self._multiply(x, experts.down, x.dtype, tiles._replace(repeats=1))
        return sum_choices(x, weights)

    def _tile(self, num_rows: int, matrix: Matrix) -> Tiles:
        itemsize = self.activation_dtype.itemsize
        size = choose_tile_rows(num_rows, matrix, itemsize, self.options.batch_invariant)
        return Tiles(size, triton.cdiv(num_rows, size))

    def _multiply(self, x: Tensor, matrix: Matrix, dtype: torch.dtype, tiles: Tiles) -> Tensor:
        out = x.new_empty(len(x) * tiles.repeats, matrix.num_outputs, dtype=dtype)
        if not out.numel():
            return out
        x = x.contiguous() if matrix.input_order is None else x.index_select(1, matrix.input_order)
        x, row_scales = fp8_rows.round_rows(x) if matrix.rounds_inputs else (x, None)
        invariant = self.options.batch_invariant
        tilings = list_tilings(matrix, tiles.size, x.itemsize, self.chip)
        # The splits are not tuned, so ranks that tune differently still get the same bits.
        splits = choose_splits(matrix, tiles, tilings[0], self.chip, invariant)
        product = Product(out, x, row_scales, matrix, tiles, splits, invariant, self._counters)
        tiling = tilings[0]
        # The experts' time depends on their routing, which is made up when they are first used.
        if self.tuner and tiles.experts is None:
            key = matrix.data.shape, matrix.grouping, x.dtype, dtype, tiles.size
            tiling = self.tuner.choose(key, tilings, product.launch)
        product.launch(tiling)
        return out
