"""The Triton kernels. Unquantized products are inherited from the reference, and so use cuBLAS.

No op reads a tensor on the host, and grids follow from shapes alone, so all can be captured in a
CUDA graph.
"""

import torch
from torch import Tensor

from specray_kernels.gpu import (
    accept,
    attention,
    delta_net,
    gather,
    linear,
    penalties,
    rowwise,
    sampling,
)
from specray_kernels.gpu.indexer import select_keys
from specray_kernels.operands import AttentionParams, DeltaNetParams, IndexerParams, Matrix, Ragged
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

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        if not isinstance(weight, Quantized):
            return super().pack(weight, bias)
        codes = weight.codes.to(self.device, copy=True).contiguous()
        headers = weight.headers().to(self.device).mT.contiguous()
        bias = bias if bias is None else self._to_device(bias)
        return Matrix(codes, weight.shape[-2], weight.num_inputs, bias, weight.grouping, headers)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.grouping:
            return linear.multiply(x, matrix, None, x.dtype)
        return super().linear(x, matrix)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.grouping:
            return linear.multiply(x, matrix, None, torch.float32)
        return super().logits(x, matrix)

    def grouped_linear(self, x: Tensor, matrix: Matrix, starts: Tensor) -> Tensor:
        return linear.multiply(x, matrix, starts, x.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.add_rms_norm(x, residual, weight, eps)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return rowwise.silu_mul(gate_up)

    def rope_store(
        self, qkv: Tensor, heads: AttentionParams, cache: Tensor, ragged: Ragged
    ) -> None:
        rowwise.rope_store(qkv, heads, cache, ragged)

    def attention(
        self, qkv: Tensor, heads: AttentionParams, cache: Tensor, ragged: Ragged
    ) -> Tensor:
        return attention.attend(qkv, heads, cache, ragged, self._num_multiprocessors)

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
