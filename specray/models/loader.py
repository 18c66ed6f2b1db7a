"""Cuts one rank's shard out of a checkpoint, and packs it for the kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from specray.models.checkpoint import Weights
from specray.models.layer import Experts, Layer, Mlp, Norm
from specray.models.parallel import Group
from specray.models.spec import Mixture, ModelSpec
from specray_kernels import AttentionParams, Matrix, Ops, Weight
from specray_kernels.quantized import choose_grouping, join, quantize, widen

_LOUD = 6  # times the median gain; ordinary layers stay below 5


class _Side(NamedTuple):
    """This rank's share of one side of a matrix."""

    total: int
    own: range

    @classmethod
    def whole(cls, total: int) -> "_Side":
        return cls(total, range(total))

    @classmethod
    def of_heads(cls, num_heads: int, heads: range, dim: int) -> "_Side":
        return cls(num_heads * dim, range(heads.start * dim, heads.stop * dim))


class ShardLoader:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        ops: Ops,
        group: Group,
        max_model_len: int,
        quantization: str | None = None,  # of the matrices that are stored as floats
    ) -> None:
        self.spec = spec
        self.weights = weights
        self.ops = ops
        self.group = group
        self.quantization = quantization
        self._hidden = _Side.whole(spec.hidden_size)
        self._cos_sin = _rope_table(spec, max_model_len).to(ops.device)

    def embedding(self, name: str) -> Matrix:
        """Padding rows are left out, so their ids can never be sampled."""
        rows = _Side(self.spec.num_embeddings, self.group.share(self.spec.vocab_size))
        return self.ops.pack(widen(self._read(name, rows, self._hidden, None)))

    def lm_head(self, name: str, size: int | None = None) -> Matrix:
        """For the model's vocabulary, or one of this size. Four bits would cost too much here."""
        rows = _Side(
            size or self.spec.num_embeddings, self.group.share(size or self.spec.vocab_size)
        )
        format = "int8" if self.quantization == "int4" else self.quantization
        return self.ops.pack(self._read(name, rows, self._hidden, format))

    def projection(self, name: str, num_inputs: int, has_bias: bool = False) -> Matrix:
        """To the hidden size. Every rank has all of it."""
        weight = self._read(name, self._hidden, _Side.whole(num_inputs), self.quantization)
        return self.ops.pack(weight, self._bias(name, self._hidden) if has_bias else None)

    def norm(self, name: str, size: int | None = None) -> Norm:
        weight = self.weights.read(f"{name}.weight", (size or self.spec.hidden_size,))
        weight = weight.to(self.ops.device, self.ops.activation_dtype, copy=True)
        return Norm(self.ops, weight, self.spec.eps)

    def layer(
        self, name: str, index: int, num_inputs: int | None = None, first_position: int = 0
    ) -> Layer:
        """An index past the model's last layer gives one like that."""
        spec, attention, dim = self.spec, f"{name}.self_attn", self.spec.head_dim
        heads, kv_heads = self.group.share_heads(spec.num_heads, spec.num_kv_heads)
        queries = _Side.of_heads(spec.num_heads, heads, dim)
        keys = _Side.of_heads(spec.num_kv_heads, kv_heads, dim)
        qk_norm = None
        if spec.qk_norm:
            norms = [self.norm(f"{attention}.{x}_norm", dim).weight for x in "qk"]
            qk_norm = torch.stack(norms)[:, _rope_order(spec)].contiguous()
        window = spec.windows[min(index, len(spec.windows) - 1)]
        sizes = len(heads), len(kv_heads), dim, window
        output = f"{attention}.o_proj"
        mixture = spec.mixture_of(index)
        return Layer(
            self.ops,
            self.group,
            self.norm(f"{name}.input_layernorm"),
            self._qkv(attention, queries, keys, _Side.whole(num_inputs or spec.hidden_size)),
            AttentionParams(*sizes, self._cos_sin, qk_norm, spec.eps, first_position),
            self.ops.pack(
                self._read(output, self._hidden, queries, self.quantization),
                self._summed_bias(output) if spec.output_bias else None,
            ),
            self.norm(f"{name}.post_attention_layernorm"),
            self._experts(f"{name}.mlp", mixture)
            if mixture
            else self._mlp(f"{name}.mlp", spec.intermediate_size),
        )

    def _qkv(self, name: str, queries: _Side, keys: _Side, inputs: _Side) -> Matrix:
        spec, bias = self.spec, None
        sides = {f"{name}.{x}_proj": queries if x == "q" else keys for x in "qkv"}
        weight = self._stack(sides, inputs)
        if spec.qkv_bias:
            bias = torch.cat([self._bias(*each) for each in sides.items()])
        if 2 * len(spec.rope_frequencies) < spec.head_dim:
            rows = torch.arange(weight.shape[0]).view(-1, spec.head_dim)
            rotated = rows[: (len(queries.own) + len(keys.own)) // spec.head_dim]
            rotated[:] = rotated[:, _rope_order(spec)]
            weight, bias = weight[rows.flatten()], bias if bias is None else bias[rows.flatten()]
        return self.ops.pack(weight, bias)

    def _mlp(self, name: str, size: int) -> Mlp:
        inner = _Side(size, self.group.share(size))
        format = self.quantization
        if format == "int4" and self._has_loud_neuron(name, inner):
            format = "int8"
        gate_up, down = self._gate_up(name, inner), self._down(name, inner, format)
        if not self.spec.mlp_bias:
            return Mlp(self.ops, self.ops.pack(gate_up), self.ops.pack(down))
        bias = torch.cat([self._bias(f"{name}.{x}_proj", inner) for x in ("gate", "up")])
        down_bias = self._summed_bias(f"{name}.down_proj")
        return Mlp(self.ops, self.ops.pack(gate_up, bias), self.ops.pack(down, down_bias))

    def _experts(self, name: str, mixture: Mixture) -> Experts:
        ops, inner = self.ops, _Side(mixture.size, self.group.share(mixture.size))
        experts = [f"{name}.experts.{number}" for number in range(mixture.num_experts)]
        router = self._read(f"{name}.gate", _Side.whole(len(experts)), self._hidden, None)
        bias = None
        if mixture.biased_sigmoid:
            bias_name = f"{name}.gate.e_score_correction_bias"
            bias = self.weights.read(bias_name, (len(experts),), dtype=torch.float64).to(ops.device)
        return Experts(
            ops,
            mixture,
            ops.pack(router),
            bias,
            ops.pack(join([self._gate_up(each, inner) for each in experts], torch.stack)),
            ops.pack(
                join([self._down(each, inner, self.quantization) for each in experts], torch.stack)
            ),
            self._mlp(f"{name}.shared_experts", mixture.shared_size)
            if mixture.shared_size
            else None,
        )

    def _gate_up(self, name: str, inner: _Side) -> Weight:
        return self._stack({f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, self._hidden)

    def _down(self, name: str, inner: _Side, format: str | None) -> Weight:
        return self._read(f"{name}.down_proj", self._hidden, inner, format)

    def _has_loud_neuron(self, name: str, inner: _Side) -> bool:
        """A few MLPs have neurons whose outputs dwarf the rest, and magnify the rounding of the
        weights that follow. In SmolLM2-1.7B, three layers cause two thirds of int4's error."""
        gate, up = (
            widen(self._read(f"{name}.{x}_proj", inner, self._hidden, None)) for x in ("gate", "up")
        )
        gains = (gate.norm(dim=1) * up.norm(dim=1)).to(self.ops.device, torch.float32)
        gains = self.group.gather_columns(gains[None], inner.total)
        return bool((gains.max() / gains.median()).tolist() > _LOUD)  # type: ignore[operator]

    def _stack(self, outputs: dict[str, _Side], inputs: _Side) -> Weight:
        """Matrices with one input, so that one product serves them all."""
        pieces = [self._read(*each, inputs, self.quantization) for each in outputs.items()]
        return join(pieces, torch.cat)

    def _read(self, name: str, outputs: _Side, inputs: _Side, format: str | None) -> Weight:
        shape, own = (outputs.total, inputs.total), inputs.own
        if not format or self.weights.is_quantized(name):
            return self.weights.matrix(name, shape, outputs.own, own)
        # Whole groups, so that a weight is rounded alike on any number of ranks.
        grouping = choose_grouping(format, inputs.total)
        first, end = own.start - own.start % grouping.size, own.stop + -own.stop % grouping.size
        part = slice(outputs.own.start, outputs.own.stop), slice(first, min(end, inputs.total))
        weight = self.weights.read(f"{name}.weight", shape, part).to(self.ops.device)
        return quantize(weight, grouping).narrow(own.start - first, len(own))

    def _bias(self, name: str, outputs: _Side) -> Tensor:
        part = slice(outputs.own.start, outputs.own.stop)
        return self.weights.read(f"{name}.bias", (outputs.total,), (part,))

    def _summed_bias(self, name: str) -> Tensor | None:
        """The ranks' products are summed, so only rank 0 adds it."""
        bias = self._bias(name, self._hidden)
        return bias if self.group.rank == 0 else None


def _rope_table(spec: ModelSpec, num_positions: int) -> Tensor:
    """Pairs without a frequency are turned by 0 degrees."""
    angles = torch.arange(num_positions).float().outer(torch.tensor(spec.rope_frequencies))
    still = angles.new_zeros(num_positions, spec.head_dim // 2 - angles.shape[1])
    cos, sin = angles.cos() * spec.rope_scale, angles.sin() * spec.rope_scale
    return torch.cat([cos, still + 1, sin, still], 1)


def _rope_order(spec: ModelSpec) -> Tensor:
    """Kernels pair each value with the one half a head further on. Where only a head's start is
    rotated, queries and keys are reordered to suit, which leaves their products as they were."""
    turned, still = len(spec.rope_frequencies), spec.head_dim // 2 - len(spec.rope_frequencies)
    first, second, third, fourth = torch.arange(spec.head_dim).split([turned, turned, still, still])
    return torch.cat([first, third, second, fourth])
