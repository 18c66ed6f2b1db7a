"""A mixture of experts (MoE), and the routers that choose among them.

Routers work in float64. PyTorch's rounding depends on a row's place in the batch, and in float64
that does not reach the float32 result.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from specray.models.mlps import Mlp
from specray.models.sharding import ShardLoader
from specray.models.spec import MoeSpec

# From [T, hidden size] to each token's float32 weights and its experts' ids, [T, top_k] each.
Router = Callable[[Tensor], tuple[Tensor, Tensor]]


class Moe:
    """Reads expert i as a gated MLP under `name.i`.

    Every rank has a part of every expert, so all are equally busy, whichever are chosen.
    """

    def __init__(
        self,
        loader: ShardLoader,
        name: str,
        spec: MoeSpec,
        router: Router,
        shared: Mlp | None = None,  # its output is added for every token
    ) -> None:
        experts = [f"{name}.{number}" for number in range(spec.num_experts)]
        neurons = loader.shard(spec.intermediate_size)
        self._ops = loader.ops
        self._spec = spec
        self._router = router
        self._shared = shared
        self._gate_up = loader.column_parallel_experts(
            [{f"{x}.gate_proj": neurons, f"{x}.up_proj": neurons} for x in experts]
        )
        self._down = loader.row_parallel_experts([f"{x}.down_proj" for x in experts], neurons)

    def __call__(self, x: Tensor) -> Tensor:
        ops, spec = self._ops, self._spec
        weights, expert_ids = self._router(x)
        sorted_ids, order = expert_ids.flatten().sort()
        all_ids = torch.arange(spec.num_experts + 1, device=x.device)
        starts = torch.searchsorted(sorted_ids, all_ids, out_int32=True)
        gate_up = ops.grouped_linear(x[order // spec.top_k], self._gate_up, starts)
        by_expert = ops.grouped_linear(ops.silu_mul(gate_up), self._down, starts)
        by_token = torch.empty_like(by_expert).index_copy_(0, order, by_expert)
        # Unlike `sum`, `cumsum` adds in the same order for any size of batch.
        totals = (by_token.unflatten(0, expert_ids.shape) * weights[:, :, None]).cumsum(1)
        out: Tensor = totals[:, -1].to(x.dtype).contiguous()
        return out + self._shared(x) if self._shared else out


class SoftmaxRouter:
    """Takes the top k of a softmax over all experts."""

    def __init__(self, loader: ShardLoader, name: str, spec: MoeSpec) -> None:
        self._ops = loader.ops
        self._spec = spec
        self._gate = loader.router(name, spec.num_experts)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._ops.logits(x, self._gate).double().softmax(1)
        weights, expert_ids = scores.topk(self._spec.top_k)
        return _scale(weights, self._spec), expert_ids


class GroupedSigmoidRouter:
    """DeepSeek-V3's router: sigmoid scores, and the top k among the best groups of experts.

    `e_score_correction_bias` balances the load. It affects the choice, but not the weights.
    """

    def __init__(self, loader: ShardLoader, name: str, spec: MoeSpec) -> None:
        self._ops = loader.ops
        self._spec = spec
        self._gate = loader.router(name, spec.num_experts)
        bias_name = f"{name}.e_score_correction_bias"
        bias = loader.weights.read(bias_name, (spec.num_experts,), dtype=torch.float64)
        self._bias = bias.to(loader.ops.device)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        spec = self._spec
        scores = self._ops.logits(x, self._gate).double().sigmoid()
        biased_scores = scores + self._bias
        if spec.num_groups > 1:
            by_group = biased_scores.unflatten(1, (spec.num_groups, -1))
            group_scores = by_group.topk(2).values.sum(2)
            best_groups = group_scores.topk(spec.top_k_groups).indices
            mask = torch.full_like(group_scores, -torch.inf).scatter_(1, best_groups, 0)
            biased_scores = (by_group + mask[:, :, None]).flatten(1)
        expert_ids = biased_scores.topk(spec.top_k).indices
        return _scale(scores.gather(1, expert_ids), spec), expert_ids


def _scale(weights: Tensor, spec: MoeSpec) -> Tensor:
    if spec.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return (weights * spec.scale).float()
