"""A mixture of experts (MoE), and the router that chooses among them.

Every rank has a part of every expert, so all are equally busy, whichever are chosen.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from specray.models.mlps import Mlp
from specray.models.sharding import Shard, ShardLoader
from specray.models.specs.mlps import MoeSpec
from specray_kernels import Experts, Ops, Routing, Weight
from specray_kernels.quantized import join


class Router:
    """Every rank has all of it, and it is never quantized at load."""

    def __init__(
        self,
        loader: ShardLoader,
        name: str,
        spec: MoeSpec,
        has_bias: bool = False,
        correction: str | None = None,  # a tensor that affects the choice, but not the weights
    ) -> None:
        experts = Shard.whole(spec.num_experts)
        weight = loader.read(name, experts, loader.hidden, quantize=False)
        self._ops = loader.ops
        self._gate = loader.ops.pack(weight, loader.bias(name, experts) if has_bias else None)
        self._routing = Routing(
            spec.top_k,
            spec.scoring,
            spec.renormalize,
            spec.scale,
            loader.vector(correction, experts) if correction else None,
            spec.num_groups,
            spec.top_k_groups,
        )

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's float32 weights and its experts' ids, [T, top_k] each."""
        return self._ops.route(self._ops.logits(x, self._gate), self._routing)


@dataclass(frozen=True, slots=True)
class Moe:
    ops: Ops
    router: Router
    experts: Experts
    shared: Mlp | None = None  # its output is added for every token

    def __call__(self, x: Tensor) -> Tensor:
        out = self.ops.mix_experts(x, self.experts, *self.router(x))
        return out.add_(self.shared(x)) if self.shared else out


def load_experts(
    loader: ShardLoader,
    name: str,
    spec: MoeSpec,
    parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Experts:
    """Reads expert i's `parts` under `name.i`, or the stacks `gate_up_proj` and `down_proj`."""
    count, size, hidden = spec.num_experts, spec.intermediate_size, loader.hidden
    neurons, is_stacked = loader.shard(size), f"{name}.gate_up_proj" in loader.weights

    def read_gate_up(index: int) -> list[Weight]:
        if not is_stacked:
            return [loader.read(f"{name}.{index}.{part}", neurons, hidden) for part in parts[:2]]
        own = neurons.own
        halves = (Shard(2 * size, range(own.start + at, own.stop + at)) for at in (0, size))
        return [loader.read_expert(f"{name}.gate_up_proj", index, count, x, hidden) for x in halves]

    def read_down(index: int) -> Weight:
        if not is_stacked:
            return loader.read(f"{name}.{index}.{parts[2]}", hidden, neurons)
        return loader.read_expert(f"{name}.down_proj", index, count, hidden, neurons)

    pack = loader.ops.pack
    gate_up = pack(join([join(read_gate_up(i), torch.cat) for i in range(count)], torch.stack))
    down = pack(join([read_down(i) for i in range(count)], torch.stack))
    return Experts(gate_up, down, spec.activation)
