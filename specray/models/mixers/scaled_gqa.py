"""Grouped-query attention whose queries grow with their position, to stay sharp in long texts."""

import torch
from torch import Tensor

from specray.models.mixers.gqa import Gqa
from specray.models.sharding import ShardLoader
from specray.models.specs.scaled_gqa import ScaledGqaSpec
from specray_kernels import Ragged


class ScaledGqa(Gqa):
    """Rope is linear, so the queries may be scaled before it."""

    def __init__(self, loader: ShardLoader, name: str, spec: ScaledGqaSpec) -> None:
        super().__init__(loader, name, spec)
        heads, _ = loader.group.share_heads(spec.num_heads, spec.num_kv_heads)
        self._num_query_values = len(heads) * spec.head_dim
        positions = torch.arange(len(loader.cos_sin(spec.rope, spec.head_dim)))
        scales = 1 + spec.beta * (positions // spec.period).log1p()
        self._scales = scales[:, None].to(loader.ops.device, loader.ops.activation_dtype)

    def _project(self, x: Tensor, ragged: Ragged) -> Tensor:
        qkv = super()._project(x, ragged)
        qkv[:, : self._num_query_values].mul_(self._scales.index_select(0, ragged.positions))
        return qkv
