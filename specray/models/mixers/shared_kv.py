"""Attention to the keys and values that another layer has cached."""

from torch import Tensor

from specray.models.mixers import Mixer
from specray.models.sharding import Shard, ShardLoader
from specray.models.specs.gqa import SharedKvSpec
from specray.protocol.caches import PagedCache
from specray_kernels import AttentionParams, Ragged


class SharedKvGqa(Mixer):
    """Reads `q_proj`, `q_norm` and `o_proj` under `name`. Its rope spans the whole head.

    `cache_spec` describes the other layer's cache. Ranks split the KV heads as that layer does.
    """

    def __init__(self, loader: ShardLoader, name: str, spec: SharedKvSpec, cos_sin: Tensor) -> None:
        dim = spec.head_dim
        heads, kv_heads = loader.group.share_heads(spec.num_heads, spec.num_kv_heads)
        queries = Shard.of_heads(spec.num_heads, heads, dim)
        self.cache_spec = PagedCache(2, len(kv_heads), dim, spec.window)
        self._ops = loader.ops
        self._queries = loader.column_parallel({f"{name}.q_proj": queries}, spec.qkv_bias)
        self._norm = loader.norm(f"{name}.q_norm", dim)
        self._output = loader.row_parallel(f"{name}.o_proj", queries, spec.output_bias)
        self._cos_sin = cos_sin
        scale = spec.scale or dim**-0.5
        self._params = AttentionParams(len(heads), len(kv_heads), dim, scale, spec.window)

    def forward(
        self, x: Tensor, cache: Tensor, ragged: Ragged, rows: Tensor | None = None
    ) -> Tensor:
        ops, dim = self._ops, self._params.head_dim
        queries = self._norm(ops.linear(x, self._queries).view(-1, dim)).view(len(x), -1, dim)
        ops.rotate(queries, self._cos_sin, ragged.positions)
        x = ops.attention(queries.flatten(1), self._params, cache, ragged)
        return ops.linear(x if rows is None else x.index_select(0, rows), self._output)

    def store(self, x: Tensor, cache: Tensor, ragged: Ragged) -> None:
        """The other layer has stored everything."""
