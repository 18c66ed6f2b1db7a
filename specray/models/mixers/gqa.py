"""Grouped-query attention with rope, over a paged KV cache."""

import torch
from torch import Tensor

from specray.models.mixers import Mixer
from specray.models.rope import order_for_kernels
from specray.models.sharding import Shard, ShardLoader
from specray.models.specs.gqa import GqaSpec
from specray.protocol.caches import PagedCache
from specray_kernels import AttentionParams, Ragged, RopeParams


class Gqa(Mixer):
    """Reads `q_proj`, `k_proj`, `v_proj` and `o_proj` under `name`. Ranks split the heads."""

    def __init__(self, loader: ShardLoader, name: str, spec: GqaSpec) -> None:
        dim = spec.head_dim
        heads, kv_heads = loader.group.share_heads(spec.num_heads, spec.num_kv_heads)
        queries = Shard.of_heads(spec.num_heads, heads, dim)
        keys = Shard.of_heads(spec.num_kv_heads, kv_heads, dim)
        q_rows = Shard.of_heads(spec.num_heads, heads, 2 * dim) if spec.output_gate else queries
        self.cache_spec = PagedCache(2, len(kv_heads), dim, spec.window)
        self._ops = loader.ops
        self._has_gate = spec.output_gate
        values = {} if spec.keys_as_values else {f"{name}.v_proj": keys}
        self._qkv = loader.column_parallel(
            {f"{name}.q_proj": q_rows, f"{name}.k_proj": keys, **values},
            spec.qkv_bias,
            spec.input_size,
            _order_qkv(spec, len(heads), len(kv_heads)),
        )
        self._output = loader.row_parallel(f"{name}.o_proj", queries, spec.output_bias)
        norm_weights = None
        if spec.qk_norm:
            norm_weights = torch.stack([loader.norm(f"{name}.{x}_norm", dim).weight for x in "qk"])
            norm_weights = norm_weights[:, order_for_kernels(spec.rope, dim)].contiguous()
        self.cos_sin = loader.cos_sin(spec.rope, dim)
        self._rope = RopeParams(self.cos_sin, norm_weights, spec.value_norm, loader.spec.eps)
        own_heads = Shard(spec.num_heads, heads)
        self._params = AttentionParams(
            num_heads=len(heads),
            num_kv_heads=len(kv_heads),
            head_dim=dim,
            scale=spec.scale or dim**-0.5,
            window=spec.window,
            first_position=spec.first_position,
            sinks=loader.vector(f"{name}.sinks", own_heads) if spec.sinks else None,
        )

    def forward(
        self, x: Tensor, cache: Tensor, ragged: Ragged, rows: Tensor | None = None
    ) -> Tensor:
        qkv = self.store(x, cache, ragged)
        x = self._ops.attention(qkv, self._params, cache, ragged)
        if self._has_gate:
            x = self._ops.gate(qkv[:, -x.shape[1] :], x, "sigmoid")
        return self._ops.linear(x if rows is None else x.index_select(0, rows), self._output)

    def store(self, x: Tensor, cache: Tensor, ragged: Ragged) -> Tensor:
        """Caches the tokens' keys and values, and returns qkv with its queries rotated."""
        qkv = self._project(x, ragged)
        self._ops.rope_store(qkv, self._params, self._rope, cache, ragged)
        return qkv

    def _project(self, x: Tensor, ragged: Ragged) -> Tensor:
        """The queries, keys, values and any gates, before the heads' norms and rope."""
        return self._ops.linear(x, self._qkv)


def _order_qkv(spec: GqaSpec, num_heads: int, num_kv_heads: int) -> Tensor | None:
    """The order that the kernels need the outputs of qkv in, if it is not the stored one.

    With `keys_as_values` it repeats the keys' rows, which spares every pass a copy.
    """
    dim = spec.head_dim
    if 2 * len(spec.rope.frequencies) == dim and not (spec.output_gate or spec.keys_as_values):
        return None
    num_q_rows = num_heads * (1 + spec.output_gate)
    by_head = torch.arange((num_q_rows + 2 * num_kv_heads) * dim).view(-1, dim)
    q_rows, keys, values = by_head.split([num_q_rows, num_kv_heads, num_kv_heads])
    queries, *gates = q_rows.view(num_heads, -1, dim).unbind(1)
    order, values = order_for_kernels(spec.rope, dim), keys if spec.keys_as_values else values
    return torch.cat([queries[:, order], keys[:, order], values, *gates]).flatten()
