"""Grouped-query attention with one RMSNorm over all query heads, and one over all key heads."""

from dataclasses import replace

import torch
from torch import Tensor

from specray.models.mixers.gqa import Gqa
from specray.models.norm import RmsNorm
from specray.models.rope import order_for_kernels
from specray.models.sharding import ShardLoader
from specray.models.specs.gqa import GqaSpec
from specray_kernels import Ragged


class NormedGqa(Gqa):
    """Also reads `q_norm` and `k_norm`. They span the ranks, so each rank norms all the heads."""

    def __init__(self, loader: ShardLoader, name: str, spec: GqaSpec) -> None:
        super().__init__(loader, name, spec)
        dim, self._group = spec.head_dim, loader.group
        heads, kv_heads = loader.group.share_heads(spec.num_heads, spec.num_kv_heads)
        self._own_queries = slice(heads.start * dim, heads.stop * dim)
        self._own_keys = slice(kv_heads.start * dim, kv_heads.stop * dim)
        self._own_sizes = [len(heads) * dim, len(kv_heads) * dim, len(kv_heads) * dim]
        self._whole_sizes = [spec.num_heads * dim, spec.num_kv_heads * dim]
        # Of the ranks that have a copy of one KV head, only the first may add it to the sum.
        self._adds_keys = heads.start % (spec.num_heads // spec.num_kv_heads) == 0
        self._q_norm = _load_norm(loader, f"{name}.q_norm", spec, spec.num_heads)
        self._k_norm = _load_norm(loader, f"{name}.k_norm", spec, spec.num_kv_heads)

    def _project(self, x: Tensor, ragged: Ragged) -> Tensor:
        queries, keys, values = super()._project(x, ragged).split(self._own_sizes, 1)
        # A sum with zeros elsewhere is an exact gather, of parts that may differ in size.
        whole = x.new_zeros(len(x), sum(self._whole_sizes))
        all_queries, all_keys = whole.split(self._whole_sizes, 1)
        all_queries[:, self._own_queries] = queries
        if self._adds_keys:
            all_keys[:, self._own_keys] = keys
        all_queries, all_keys = self._group.sum(whole).split(self._whole_sizes, 1)
        queries = self._q_norm(all_queries)[:, self._own_queries]
        return torch.cat([queries, self._k_norm(all_keys)[:, self._own_keys], values], 1)


def _load_norm(loader: ShardLoader, name: str, spec: GqaSpec, num_heads: int) -> RmsNorm:
    """With each head's weights in the order that the projection gives its values."""
    norm = loader.norm(name, num_heads * spec.head_dim)
    by_head = norm.weight.view(num_heads, -1)[:, order_for_kernels(spec.rope, spec.head_dim)]
    return replace(norm, weight=by_head.flatten())
