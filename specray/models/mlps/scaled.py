"""An MLP whose output each token weighs for itself."""

import torch
from torch import Tensor

from specray.models.mlps import Mlp
from specray.models.sharding import Shard, ShardLoader


class ScaledMlp:
    """Multiplies `mlp` by the sigmoid of `name`, a projection to one value that every rank has."""

    def __init__(self, loader: ShardLoader, name: str, mlp: Mlp) -> None:
        self._ops = ops = loader.ops
        self._mlp = mlp
        self._gate = ops.pack(loader.read(name, Shard.whole(1), loader.hidden, quantize=False))
        self._one = torch.ones(1, dtype=ops.activation_dtype, device=ops.device)

    def __call__(self, x: Tensor) -> Tensor:
        gates = self._ops.linear(x, self._gate)
        return self._mlp(x).mul_(self._ops.gate(gates, self._one.expand_as(gates), "sigmoid"))
