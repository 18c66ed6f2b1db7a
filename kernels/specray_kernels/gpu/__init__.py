"""The Triton kernels. Unquantized products are inherited from the reference, and so use cuBLAS.

No op reads a tensor on the host, and grids follow from shapes alone, so all can be captured in a
CUDA graph.
"""

import torch
from torch import Tensor

from specray_kernels.gpu import (
    accept,
    attention,
    codes,
    delta_net,
    gather,
    penalties,
    rowwise,
    sampling,
)
from specray_kernels.gpu.experts import group_choices, route, sum_choices
from specray_kernels.gpu.indexer import select_keys
from specray_kernels.gpu.linear import NUM_COUNTERS, Tiles, multiply
from specray_kernels.gpu.rope import rope_store, rotate
from specray_kernels.operands import (
    Activation,
    AttentionParams,
    DeltaNetParams,
    Experts,
    IndexerParams,
    Matrix,
    Ragged,
    RopeParams,
    Routing,
)
from specray_kernels.quantized import Quantized, Weight
from specray_kernels.reference import ReferenceOps
from specray_kernels.table import Acceptance, Batch, Table

_H100_MULTIPROCESSORS = 132  # assumed where there is no GPU to ask


class TritonOps(ReferenceOps):
    def __init__(self, device: torch.device | str, activation_dtype: torch.dtype) -> None:
        super().__init__(device, activation_dtype)
        self.name = "triton"
        self.capturable = self.device.type == "cuda"
        self._num_multiprocessors = _H100_MULTIPROCESSORS
        if self.device.type == "cuda":
            properties = torch.cuda.get_device_properties(self.device)
            self._num_multiprocessors = properties.multi_processor_count
        self._counters = torch.zeros(NUM_COUNTERS, dtype=torch.int32, device=self.device)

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

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.rms_norm(x, None, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.rms_norm(x, residual, weight, eps)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        return rowwise.gate(gates, values, activation)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        rowwise.soft_cap(logits, cap)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return route(logits, routing)

    def mix_experts(self, x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> Tensor:
        tiles = group_choices(ids, len(experts.down.data))
        gates, values = self._multiply(x, experts.gate_up, x.dtype, tiles).chunk(2, 1)
        x = self.gate(gates, values, experts.activation)
        x = self._multiply(x, experts.down, x.dtype, tiles._replace(repeats=1))
        return sum_choices(x, weights)

    def rotate(self, x: Tensor, cos_sin: Tensor, positions: Tensor) -> None:
        rotate(x, cos_sin, positions)

    def rope_store(
        self, qkv: Tensor, heads: AttentionParams, rope: RopeParams, cache: Tensor, ragged: Ragged
    ) -> None:
        rope_store(qkv, heads, rope, cache, ragged)

    def attention(
        self,
        queries: Tensor,
        heads: AttentionParams,
        cache: Tensor,
        ragged: Ragged,
        selected: Tensor | None = None,
    ) -> Tensor:
        return attention.attend(queries, heads, cache, ragged, selected, self._num_multiprocessors)

    def select_keys(
        self,
        queries: Tensor,
        weights: Tensor,
        indexer: IndexerParams,
        cache: Tensor,
        ragged: Ragged,
    ) -> Tensor:
        return select_keys(queries, weights, indexer, cache, ragged)

    def delta_net(
        self,
        qkvz: Tensor,
        ba: Tensor,
        net: DeltaNetParams,
        states: Tensor,
        inputs: Tensor,
        ragged: Ragged,
    ) -> Tensor:
        return delta_net.forward(qkvz, ba, net, states, inputs, ragged)

    def commit_delta_net(
        self, net: DeltaNetParams, states: Tensor, inputs: Tensor, ragged: Ragged, num_kept: Tensor
    ) -> None:
        delta_net.commit(net, states, inputs, ragged, num_kept)

    def gather(self, table: Table, batch: Batch) -> None:
        gather.gather(table, batch)

    def accept(self, table: Table, batch: Batch, sampled: Tensor) -> Acceptance:
        return accept.accept(table, batch, sampled)

    def penalize(self, logits: Tensor, first_id: int, table: Table, batch: Batch) -> None:
        penalties.penalize(logits, first_id, table, batch)

    def truncate(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
    ) -> None:
        sampling.truncate(logits, temperature, top_k, top_p, min_p)

    def sample(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, first_id: int
    ) -> tuple[Tensor, Tensor]:
        return sampling.sample(logits, temperature, keys, first_id)

    def rank(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        return sampling.rank(logits, temperature, keys, count)

    def reject(
        self,
        logits: Tensor,
        temperature: Tensor,
        keys: Tensor,
        drafted: Tensor,
        draft_ids: Tensor,
        draft_probs: Tensor,
    ) -> None:
        sampling.reject(logits, temperature, keys, drafted, draft_ids, draft_probs)

    def _multiply(
        self, x: Tensor, matrix: Matrix, dtype: torch.dtype, tiles: Tiles | None = None
    ) -> Tensor:
        return multiply(x, matrix, dtype, self._counters, self._num_multiprocessors, tiles)
