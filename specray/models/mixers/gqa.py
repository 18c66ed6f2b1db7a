"""Grouped-query attention with rope, over a paged KV cache."""

import torch
from torch import Tensor

from specray.models.mixers import Mixer
from specray.models.norm import RmsNorm
from specray.models.rope import order_for_kernels
from specray.models.sharding import Shard, ShardLoader
from specray.models.spec import GqaSpec
from specray.protocol.caches import PagedCache
from specray_kernels import AttentionParams, Ragged


class Gqa(Mixer):
    """Reads `q_proj`, `k_proj`, `v_proj` and `o_proj` under `name`. Ranks split the heads."""

    def __init__(
        self,
        loader: ShardLoader,
        name: str,
        spec: GqaSpec,
        qk_norms: tuple[RmsNorm, RmsNorm] | None = None,  # for each query and key head, before rope
    ) -> None:
        dim = spec.head_dim
        heads, kv_heads = loader.group.share_heads(spec.num_heads, spec.num_kv_heads)
        queries = Shard.of_heads(spec.num_heads, heads, dim)
        keys = Shard.of_heads(spec.num_kv_heads, kv_heads, dim)
        self.cache_spec = PagedCache(2, len(kv_heads), dim, spec.window)
        self._ops = loader.ops
        self._qkv = loader.column_parallel(
            {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys},
            spec.qkv_bias,
            spec.input_size,
            _order_qkv(spec, len(heads), len(kv_heads)),
        )
        self._output = loader.row_parallel(f"{name}.o_proj", queries, spec.output_bias)
        norm_weights = None
        if qk_norms:
            norm_weights = torch.stack([norm.weight for norm in qk_norms])
            norm_weights = norm_weights[:, order_for_kernels(spec.rope, dim)].contiguous()
        self._params = AttentionParams(
            num_heads=len(heads),
            num_kv_heads=len(kv_heads),
            head_dim=dim,
            window=spec.window,
            cos_sin=loader.cos_sin(spec.rope, dim),
            qk_norm=norm_weights,
            eps=loader.spec.eps,
            first_position=spec.first_position,
        )

    def forward(
        self, x: Tensor, cache: Tensor, ragged: Ragged, rows: Tensor | None = None
    ) -> Tensor:
        x = self._ops.attention(self.store(x, cache, ragged), self._params, cache, ragged)
        return self._ops.linear(x if rows is None else x.index_select(0, rows), self._output)

    def store(self, x: Tensor, cache: Tensor, ragged: Ragged) -> Tensor:
        """Caches the tokens' keys and values, and returns qkv with its queries rotated."""
        qkv = self._ops.linear(x, self._qkv)
        self._ops.rope_store(qkv, self._params, cache, ragged)
        return qkv


def _order_qkv(spec: GqaSpec, num_heads: int, num_kv_heads: int) -> Tensor | None:
    """The order that the kernels need the outputs of qkv in, if rope covers only part of a head."""
    if 2 * len(spec.rope.frequencies) == spec.head_dim:
        return None
    by_head = torch.arange((num_heads + 2 * num_kv_heads) * spec.head_dim).view(-1, spec.head_dim)
    queries_and_keys = by_head[: num_heads + num_kv_heads]
    queries_and_keys[:] = queries_and_keys[:, order_for_kernels(spec.rope, spec.head_dim)]
    return by_head.flatten()
