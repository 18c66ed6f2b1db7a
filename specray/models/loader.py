"""Cuts one rank's shard out of a checkpoint, and packs it for the kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from specray.models.checkpoint import Weights
from specray.models.parallel import Group
from specray.models.spec import ModelSpec
from specray_kernels import Heads, Matrix, Ops


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    heads: Heads
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class _Part:
    """This rank's share of one side of a matrix."""

    total: int
    own: slice

    @classmethod
    def of(cls, num_units: int, units: range, unit_size: int = 1) -> "_Part":
        return cls(num_units * unit_size, slice(units.start * unit_size, units.stop * unit_size))


class ShardLoader:
    def __init__(
        self, spec: ModelSpec, weights: Weights, ops: Ops, group: Group, max_model_len: int
    ) -> None:
        self._spec = spec
        self._weights = weights
        self._ops = ops
        self._group = group
        self._heads, self._kv_heads = group.share_heads(spec.num_heads, spec.num_kv_heads)
        angles = torch.arange(max_model_len).float().outer(torch.tensor(spec.rope_frequencies))
        self._cos_sin = (torch.cat([angles.cos(), angles.sin()], 1) * spec.rope_scale).to(
            ops.device
        )

    def vocabulary(self, name: str) -> Matrix:
        """Padding rows are left out, so their ids can never be sampled."""
        part = _Part.of(self._spec.num_embeddings, self._group.share(self._spec.vocab_size))
        return self._split_outputs({name: part}, has_bias=False)

    def norm(self, name: str, size: int | None = None) -> Tensor:
        weight = self._weights.read(f"{name}.weight", (size or self._spec.hidden_size,))
        return weight.to(self._ops.device, self._ops.activation_dtype, copy=True)

    def layer(self, index: int) -> Layer:
        spec, prefix = self._spec, f"model.layers.{index}"
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        queries = _Part.of(spec.num_heads, self._heads, spec.head_dim)
        keys = _Part.of(spec.num_kv_heads, self._kv_heads, spec.head_dim)
        inner = _Part.of(spec.intermediate_size, self._group.share(spec.intermediate_size))
        qkv = {f"{attention}.{x}_proj": queries if x == "q" else keys for x in "qkv"}
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        qk_norm = None
        if spec.qk_norm:
            qk_norm = torch.stack([self.norm(f"{attention}.{x}_norm", spec.head_dim) for x in "qk"])
        sizes = len(self._heads), len(self._kv_heads), spec.head_dim, spec.windows[index]
        return Layer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            qkv=self._split_outputs(qkv, spec.qkv_bias),
            heads=Heads(*sizes, self._cos_sin, qk_norm, spec.eps),
            output=self._split_inputs(f"{attention}.o_proj", queries, spec.output_bias),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            gate_up=self._split_outputs(gate_up, spec.mlp_bias),
            down=self._split_inputs(f"{mlp}.down_proj", inner, spec.mlp_bias),
        )

    def _split_outputs(self, parts: dict[str, _Part], has_bias: bool) -> Matrix:
        """Matrices with one input, stacked, so that one product serves them all."""

        def stack(kind: str, *inputs: int) -> Tensor:
            pieces = [
                self._weights.read(f"{name}.{kind}", (part.total, *inputs), (part.own,))
                for name, part in parts.items()
            ]
            return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

        weight = stack("weight", self._spec.hidden_size)
        return self._ops.pack(weight, stack("bias") if has_bias else None)

    def _split_inputs(self, name: str, part: _Part, has_bias: bool) -> Matrix:
        """The ranks' products are summed, so only rank 0 adds the bias."""
        size = self._spec.hidden_size
        weight = self._weights.read(f"{name}.weight", (size, part.total), (slice(None), part.own))
        bias = self._weights.read(f"{name}.bias", (size,)) if has_bias else None
        return self._ops.pack(weight, bias if self._group.rank == 0 else None)
