"""The Triton kernels.

No op reads a tensor on the host, and grids follow from shapes alone, so all can be captured in a
CUDA graph.
"""

from torch import Tensor

from specray_kernels.gpu import (
    accept,
    attention,
    delta_net,
    gather,
    penalties,
    rowwise,
    sampling,
)
from specray_kernels.gpu.experts import route
from specray_kernels.gpu.indexer import select_keys
from specray_kernels.gpu.products import ProductOps
from specray_kernels.gpu.rope import rope_store, rotate
from specray_kernels.operands import (
    Activation,
    AttentionParams,
    DeltaNetParams,
    IndexerParams,
    Ragged,
    RopeParams,
    Routing,
)
from specray_kernels.table import Acceptance, Batch, Table


class TritonOps(ProductOps):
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
        invariant = self.options.batch_invariant
        return attention.attend(queries, heads, cache, ragged, selected, self.chip, invariant)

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
        invariant = self.options.batch_invariant
        return delta_net.forward(qkvz, ba, net, states, inputs, ragged, invariant)

    def commit_delta_net(
        self, net: DeltaNetParams, states: Tensor, inputs: Tensor, ragged: Ragged, num_kept: Tensor
    ) -> None:
        delta_net.commit(net, states, inputs, ragged, num_kept, self.options.batch_invariant)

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
