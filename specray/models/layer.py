"""One rank's shard of a transformer layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specray.models.parallel import Group
from specray.models.spec import Mixture
from specray_kernels import AttentionParams, Matrix, Ops, Ragged


@dataclass(frozen=True, slots=True)
class Norm:
    ops: Ops
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.of_sum(x, torch.zeros_like(x))

    def of_sum(self, x: Tensor, residual: Tensor) -> Tensor:
        """`residual` becomes the sum."""
        return self.ops.add_rms_norm(x, residual, self.weight, self.eps)


@dataclass(frozen=True, slots=True)
class Mlp:
    ops: Ops
    gate_up: Matrix
    down: Matrix

    def __call__(self, x: Tensor) -> Tensor:
        ops = self.ops
        return ops.linear(ops.silu_mul(ops.linear(x, self.gate_up)), self.down)


@dataclass(frozen=True, slots=True)
class Experts:
    """Every rank has a part of every expert, so all are equally busy, whichever are chosen."""

    ops: Ops
    mixture: Mixture
    router: Matrix
    choice_bias: Tensor | None
    gate_up: Matrix
    down: Matrix
    shared: Mlp | None

    def __call__(self, x: Tensor) -> Tensor:
        ops, mixture = self.ops, self.mixture
        weights, chosen = self._route(x)
        experts, order = chosen.flatten().sort()
        numbers = torch.arange(mixture.num_experts + 1, device=x.device)
        starts = torch.searchsorted(experts, numbers, out_int32=True)
        inner = ops.grouped_linear(x[order // mixture.num_active], self.gate_up, starts)
        by_expert = ops.grouped_linear(ops.silu_mul(inner), self.down, starts)
        by_token = torch.empty_like(by_expert).index_copy_(0, order, by_expert)
        # Unlike `sum`, it adds in one order for any size of batch.
        totals = (by_token.unflatten(0, chosen.shape) * weights[:, :, None]).cumsum(1)
        out: Tensor = totals[:, -1].to(x.dtype).contiguous()
        return out + self.shared(x) if self.shared else out

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[T, active] weights and experts. In float64, PyTorch's rounding, which depends on a
        row's place in the batch, does not reach the result."""
        mixture, logits = self.mixture, self.ops.logits(x, self.router).double()
        scores = logits.sigmoid() if mixture.biased_sigmoid else logits.softmax(1)
        merits = scores if self.choice_bias is None else scores + self.choice_bias
        if mixture.num_teams > 1:
            teams = merits.unflatten(1, (mixture.num_teams, -1))
            strengths = teams.topk(2).values.sum(2)
            best = strengths.topk(mixture.num_active_teams).indices
            handicaps = torch.full_like(strengths, -torch.inf).scatter_(1, best, 0)
            merits = (teams + handicaps[:, :, None]).flatten(1)
        chosen = merits.topk(mixture.num_active).indices
        weights = scores.gather(1, chosen)
        if mixture.normalised:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        return (weights * mixture.scale).float(), chosen


@dataclass(frozen=True, slots=True)
class Layer:
    """Its methods take inputs that `input_norm` has been applied to."""

    ops: Ops
    group: Group
    input_norm: Norm
    qkv: Matrix
    heads: AttentionParams
    output: Matrix
    mlp_norm: Norm
    mlp: Mlp | Experts

    def new_cache(self, num_blocks: int, block_size: int) -> Tensor:
        """Uninitialised: on a CPU, only the blocks in use take up memory."""
        shape = 2, num_blocks, self.heads.num_kv_heads, block_size, self.heads.head_dim
        return torch.empty(shape, dtype=self.ops.activation_dtype, device=self.ops.device)

    def store(self, x: Tensor, cache: Tensor, ragged: Ragged) -> Tensor:
        """Caches the tokens' KV, and returns their qkv."""
        qkv = self.ops.linear(x, self.qkv)
        self.ops.rope_store(qkv, self.heads, cache, ragged)
        return qkv

    def attend(self, x: Tensor, cache: Tensor, ragged: Ragged) -> Tensor:
        return self.ops.attention(self.store(x, cache, ragged), self.heads, cache, ragged)

    def finish(self, attended: Tensor, residual: Tensor) -> Tensor:
        """The layer's output is the result plus `residual`, which is updated."""
        x = self.group.sum(self.ops.linear(attended, self.output))
        return self.group.sum(self.mlp(self.mlp_norm.of_sum(x, residual)))
