"""Moves the module to its device, with its large matrices packed for the kernels.

That keeps them in 16 bits on a CPU, where activations are float32, and lets them be quantized.
"""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.moe import _default_apply_gate
from transformers.pytorch_utils import Conv1D

from specray.models.quantization import read_quantized, sensitive_format
from specray_kernels import Experts, Matrix, Ops, Weight
from specray_kernels.quantized import join

# The attributes by which transformers' experts interface describes what `Ops.mix_experts` does.
_PLAIN_EXPERTS = {
    "has_gate": True,
    "is_concatenated": True,
    "is_transposed": False,
    "has_bias": False,
    "has_post_expert_norm": False,
}


def pack_module(
    module: Any,
    called: Collection[nn.Module],  # the parent of any other may read its weight directly
    ops: Ops,
    vocab_size: int,
    quantization: str | None,
) -> None:
    embedding, lm_head = module.get_input_embeddings(), module.get_output_embeddings()
    dtype, is_tied = embedding.weight.dtype, lm_head.weight is embedding.weight
    table = ops.pack(embedding.weight[:vocab_size])
    matrix = table
    if not is_tied or quantization:
        matrix = ops.pack(_round(lm_head.weight[:vocab_size], sensitive_format(quantization), ops))
    _convert(lm_head, _LmHead, ops, ["weight"], matrix=matrix)
    _convert(embedding, _Embedding, ops, ["weight"], matrix=table)

    for name, each in module.named_modules():
        # transformers keeps a few modules in float32, and they stay its own.
        if each not in called or any(x.dtype != dtype for x in each.parameters(recurse=False)):
            continue
        if type(each).forward in (nn.Linear.forward, Conv1D.forward):
            is_router = name.endswith(".gate") or "router" in name
            weight = each.weight.T if isinstance(each, Conv1D) else each.weight
            matrix = ops.pack(_round(weight, None if is_router else quantization, ops), each.bias)
            _convert(each, _Linear, ops, ["weight"], matrix=matrix)
        elif _is_plain_experts(each):
            gate_up, down = (
                ops.pack(_round(stack, quantization, ops))
                for stack in (each.gate_up_proj, each.down_proj)
            )
            added = {"experts": Experts(gate_up, down, "silu"), "num_experts": len(each.down_proj)}
            _convert(each, _Experts, ops, ["gate_up_proj", "down_proj"], **added)

    for tensor in (*module.parameters(), *module.buffers()):
        widen = tensor.is_floating_point() and ops.activation_dtype == torch.float32
        # A view would keep the whole file mapped.
        tensor.data = tensor.to(ops.device, torch.float32 if widen else tensor.dtype, copy=True)


class _Linear(nn.Module):
    ops: Ops
    matrix: Matrix

    def forward(self, x: Tensor) -> Tensor:
        return torch.unflatten(self.ops.linear(_rows(x, self.ops), self.matrix), 0, x.shape[:-1])


class _LmHead(nn.Linear):
    ops: Ops
    matrix: Matrix

    def forward(self, input: Tensor) -> Tensor:
        logits = self.ops.logits(_rows(input, self.ops), self.matrix)
        if num_padding := self.out_features - logits.shape[1]:  # what follows may expect them
            logits = F.pad(logits, (0, num_padding))
        logits = torch.unflatten(logits, 0, input.shape[:-1])
        return logits if self.bias is None else logits + self.bias


class _Embedding(nn.Embedding):
    ops: Ops
    matrix: Matrix

    def forward(self, input: Tensor) -> Tensor:
        return torch.unflatten(self.ops.embed(input.flatten().int(), self.matrix), 0, input.shape)


class _Experts(nn.Module):
    ops: Ops
    experts: Experts
    num_experts: int

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        last = self.num_experts - 1  # an id past it stands for no expert
        weights = (top_k_weights.float() * (top_k_index <= last)).contiguous()
        ids = top_k_index.clamp(max=last).int().contiguous()
        return self.ops.mix_experts(_rows(hidden_states, self.ops), self.experts, weights, ids)


def _convert(
    module: nn.Module, cls: type[nn.Module], ops: Ops, packed: list[str], **attributes: Any
) -> None:
    """In place, so that the module keeps its other attributes, and its parents need not be found.

    The `packed` weights become empty: they still tell their type and device, but using one fails.
    """
    for name in packed:
        empty = torch.empty(0, dtype=ops.activation_dtype)
        setattr(module, name, nn.Parameter(empty, requires_grad=False))
    if cls in (_Embedding, _LmHead) and type(module) not in (nn.Embedding, nn.Linear):
        # A subclass keeps its own code, such as a scale, and its `super().forward` is now packed.
        cls = type(type(module).__name__, (type(module), cls), {})
    module.__class__ = cls
    vars(module).update(attributes, ops=ops)


def _is_plain_experts(module: Any) -> bool:
    return (
        all(getattr(module, name, None) == value for name, value in _PLAIN_EXPERTS.items())
        and type(module)._apply_gate is _default_apply_gate
        and isinstance(module.act_fn, nn.SiLU | SiLUActivation)
    )


def _round(weight: Tensor, format: str | None, ops: Ops) -> Weight:
    """A matrix, or a stack of them."""
    if not format:
        return weight
    if weight.dim() == 3:
        return join([_round(each, format, ops) for each in weight], torch.stack)
    width = weight.shape[1]
    return read_quantized(lambda _: weight, width, range(width), format, ops.device)


def _rows(x: Tensor, ops: Ops) -> Tensor:
    return x.flatten(0, -2).to(ops.activation_dtype).contiguous()
