"""Every op in plain PyTorch: the oracle for the other back ends, and their fallback."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from specray_kernels import noise
from specray_kernels.interface import Ops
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
from specray_kernels.quantized import Weight, widen
from specray_kernels.recording import Replay
from specray_kernels.reference import attention, delta_net
from specray_kernels.reference import experts as reference_experts
from specray_kernels.reference import table as reference_table
from specray_kernels.table import Acceptance, Batch, Table

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "gpt_oss": lambda x: x * (1.702 * x).sigmoid(),
}


class ReferenceOps(Ops):
    def __init__(
        self, device: torch.device | str = "cpu", activation_dtype: torch.dtype = torch.float32
    ) -> None:
        self.name = "reference"
        self.device = torch.device(device)
        self.activation_dtype = activation_dtype
        self.capturable = False

    def reference(self) -> Ops:
        return self

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        data = self._to_device(widen(weight))
        return Matrix(
            data, data.shape[-2], data.shape[-1], bias if bias is None else self._to_device(bias)
        )

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return F.linear(x, matrix.data, matrix.bias)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if x.dtype == torch.float32:
            return self.linear(x, matrix)
        if x.is_cpu:  # where `mm` has no `out_dtype`
            sums = torch.mm(x.float(), matrix.data.T.float())
        else:
            sums = torch.mm(x, matrix.data.T, out_dtype=torch.float32)
        return sums if matrix.bias is None else sums.add_(matrix.bias)

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        out = x.new_empty(*x.shape[:2], stack.num_outputs)
        torch.bmm(x.transpose(0, 1), stack.data.mT, out=out.transpose(0, 1))
        return out

    def embed(self, ids: Tensor, matrix: Matrix) -> Tensor:
        inside = ids.clamp(0, matrix.num_outputs - 1)
        return matrix.data[inside] * (inside == ids)[:, None]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        residual += x
        return self.rms_norm(residual, weight, eps)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        g, v = gates.float(), values.float()
        if activation == "gpt_oss":
            g, v = g.clamp(max=7), v.clamp(-7, 7) + 1
        return (_ACTIVATIONS[activation](g) * v).to(gates.dtype)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return reference_experts.route(logits, routing)

    def mix_experts(self, x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> Tensor:
        return reference_experts.mix(self, x, experts, weights, ids)

    def rotate(self, x: Tensor, cos_sin: Tensor, positions: Tensor) -> None:
        x.copy_(attention.rotate(x, cos_sin, positions))

    def rope_store(
        self, qkv: Tensor, heads: AttentionParams, rope: RopeParams, cache: Tensor, ragged: Ragged
    ) -> None:
        attention.rope_store(qkv, heads, rope, cache, ragged)

    def attention(
        self,
        queries: Tensor,
        heads: AttentionParams,
        cache: Tensor,
        ragged: Ragged,
        selected: Tensor | None = None,
    ) -> Tensor:
        return attention.attend(queries, heads, cache, ragged, selected)

    def select_keys(
        self,
        queries: Tensor,
        weights: Tensor,
        indexer: IndexerParams,
        cache: Tensor,
        ragged: Ragged,
    ) -> Tensor:
        return attention.select_keys(queries, weights, indexer, cache, ragged)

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
        reference_table.gather(table, batch)

    def accept(self, table: Table, batch: Batch, sampled: Tensor) -> Acceptance:
        return reference_table.accept(table, batch, sampled)

    def set_nodes(self, table: Table, batch: Batch, ids: Tensor, node: int) -> None:
        table.draft_ids[batch.logit_owners[: len(ids)], node] = ids[:, 0]

    def penalize(self, logits: Tensor, first_id: int, table: Table, batch: Batch) -> None:
        reference_table.penalize(logits, first_id, table, batch)

    def truncate(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
    ) -> None:
        ranked = logits.sort(dim=1, descending=True).values
        size = logits.shape[1]
        kth = ranked.gather(1, torch.where(top_k > 0, top_k, size).clamp(max=size)[:, None] - 1)
        mass = ((ranked - ranked[:, :1]) / _divisor(temperature)).exp() * (ranked >= kth)
        mass_above = mass.double().cumsum(1) - mass
        in_nucleus = (mass_above < top_p[:, None] * mass.sum(1, True)) | (top_p[:, None] >= 1)
        kept = (ranked >= kth) & in_nucleus & (mass >= min_p[:, None])
        cutoff = ranked.gather(1, kept.sum(1, True).clamp(min=1) - 1)
        logits.masked_fill_((logits < cutoff) & (temperature[:, None] > 0), -torch.inf)

    def sample(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, first_id: int
    ) -> tuple[Tensor, Tensor]:
        ids = torch.arange(logits.shape[1], device=self.device) + first_id
        gumbel = noise.gumbel(keys[:, None], ids) * (temperature[:, None] > 0)
        scores, columns = (logits / _divisor(temperature) + gumbel).max(dim=1)
        return scores, (columns + first_id).int()

    def rank(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        picks = []
        for _ in range(count):
            picks.append(self.sample(logits, temperature, keys, 0))
            logits.scatter_(1, picks[-1][1][:, None].long(), -torch.inf)
        scores, ids = (torch.stack(column, dim=1) for column in zip(*picks, strict=True))
        return scores * _divisor(temperature), ids

    def reject(
        self,
        logits: Tensor,
        temperature: Tensor,
        keys: Tensor,
        drafted: Tensor,
        draft_ids: Tensor,
        draft_probs: Tensor,
    ) -> None:
        rows = drafted >= 0
        token, scale = drafted[rows, None], _divisor(temperature[rows])
        target = (logits[rows] / scale).softmax(dim=1)
        draft = torch.zeros_like(target).scatter_add_(1, draft_ids[rows].long(), draft_probs[rows])
        threshold = noise.uniform(keys[rows, None], torch.zeros_like(token))
        accepted = threshold * draft.gather(1, token) < target.gather(1, token)
        residual = (target - draft).clamp(min=0)
        # Rounding can reject a token of two equal distributions, which leaves nothing to sample.
        accepted |= residual.sum(1, True) == 0
        certain = torch.zeros_like(target).scatter_(1, token.long(), 1.0)
        logits[rows] = torch.where(accepted, certain, residual).log() * scale

    def record(self, run: Callable[[], Tensor]) -> tuple[Tensor, Replay | None]:
        return run(), None

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.activation_dtype, copy=True).contiguous()


def _divisor(temperature: Tensor) -> Tensor:
    return torch.where(temperature > 0, temperature, 1.0)[:, None]
