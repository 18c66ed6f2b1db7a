"""The gated MLP."""

from torch import Tensor

from specray.models.sharding import ShardLoader
from specray.models.specs.mlps import DenseSpec


class DenseMlp:
    """Reads `gate_proj`, `up_proj` and `down_proj` under `name`. Ranks split the neurons."""

    def __init__(self, loader: ShardLoader, name: str, spec: DenseSpec) -> None:
        gate, up, down = (f"{name}.{x}_proj" for x in ("gate", "up", "down"))
        neurons = loader.shard(spec.intermediate_size)
        self._ops = loader.ops
        self._activation = spec.activation
        self.gate_up = loader.column_parallel({gate: neurons, up: neurons}, spec.bias)
        self.down = loader.row_parallel(down, neurons, spec.bias, gate_and_up=(gate, up))

    def __call__(self, x: Tensor) -> Tensor:
        gates, values = self._ops.linear(x, self.gate_up).chunk(2, 1)
        return self._ops.linear(self._ops.gate(gates, values, self._activation), self.down)
