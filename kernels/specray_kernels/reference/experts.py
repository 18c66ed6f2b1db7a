"""Routing, and the experts' MLPs."""

from dataclasses import replace

import torch
from torch import Tensor

from specray_kernels.interface import Ops
from specray_kernels.operands import Experts, Matrix, Routing


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    biased = scores if routing.bias is None else scores + routing.bias
    if routing.num_groups > 1:
        by_group = biased.unflatten(1, (routing.num_groups, -1))
        group_scores = by_group.topk(2).values.sum(2)
        mask = torch.full_like(group_scores, -torch.inf)
        mask.scatter_(1, _best(group_scores, routing.top_k_groups), 0)
        biased = (by_group + mask[:, :, None]).flatten(1)
    ids = _best(biased, routing.top_k)
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return weights * routing.scale, ids.int()


def mix(ops: Ops, x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gates, values = ops.linear(x[tokens], one_of(experts.gate_up, expert)).chunk(2, 1)
        y = ops.linear(ops.gate(gates, values, experts.activation), one_of(experts.down, expert))
        out[tokens] += y * weights[tokens, choices, None]
    return out.to(x.dtype)


def one_of(stack: Matrix, index: int) -> Matrix:
    def pick(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor[index]

    bias, headers, factors = map(pick, (stack.bias, stack.headers, stack.factors))
    return replace(stack, data=stack.data[index], bias=bias, headers=headers, factors=factors)


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]
