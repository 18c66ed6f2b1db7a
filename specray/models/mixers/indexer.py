"""The indexer of DeepSeek's sparse attention, which chooses the entries that a token attends to."""

from dataclasses import replace

from torch import Tensor

from specray.models.rope import order_pairs
from specray.models.sharding import Shard, ShardLoader
from specray.models.specs.mla import IndexerSpec, MlaSpec
from specray_kernels import IndexerParams, Ragged
from specray_kernels.quantized import widen
from specray_kernels.table import MAX_DRAFT_NODES

_KEY_EPS = 1e-6


class Indexer:
    """Reads `wq_b`, `wk`, `k_norm` and `weights_proj` under `name`.

    All ranks must choose the same entries, so each has the whole indexer. `wq_b` is not merged with
    the attention's queries, because a product's rounding may depend on the size of a rank's shard.
    """

    def __init__(self, loader: ShardLoader, name: str, spec: IndexerSpec, mla: MlaSpec) -> None:
        num_heads, dim, hidden = spec.num_heads, spec.head_dim, loader.hidden
        order = order_pairs(num_heads, dim, range(mla.rotated_dim), spec.interleaved)
        self._ops = ops = loader.ops
        self._to_queries = loader.column_parallel(
            {f"{name}.wq_b": Shard.whole(num_heads * dim)}, num_inputs=mla.query_rank, order=order
        )
        weights = loader.read(f"{name}.weights_proj", Shard.whole(num_heads), hidden, False)
        self._to_weights = ops.pack(weights)

        # `k_norm` is a LayerNorm. With the mean taken out of `wk`, it is an RMSNorm and a bias.
        key, order = Shard.whole(dim), order[:dim]
        weight = widen(loader.read(f"{name}.wk", key, hidden, quantize=False)).float()[order]
        self._to_keys = ops.pack(weight - weight.mean(0))
        norm = loader.norm(f"{name}.k_norm", dim, _KEY_EPS)
        self._key_norm = replace(norm, weight=norm.weight[order])
        self._key_bias = loader.bias(f"{name}.k_norm", key)[order]

        self._cos_sin = loader.cos_sin(mla.rope, mla.rotated_dim)
        max_context = len(self._cos_sin) + MAX_DRAFT_NODES  # a tree's nodes share positions
        self._params = IndexerParams(num_heads, dim, spec.top_k, max_context, mla.first_position)

    def make_keys(self, x: Tensor, ragged: Ragged) -> Tensor:
        """[T, head_dim], which the attention caches at the end of its rows."""
        keys = self._key_norm(self._ops.linear(x, self._to_keys)).add_(self._key_bias)
        self._rotate(keys, ragged)
        return keys

    def select(self, x: Tensor, query_latent: Tensor, cache: Tensor, ragged: Ragged) -> Tensor:
        """[T, top_k] slots. The model's constant factors on the scores would not change them."""
        queries = self._ops.linear(query_latent, self._to_queries)
        self._rotate(queries, ragged)
        weights = self._ops.logits(x, self._to_weights)
        return self._ops.select_keys(queries, weights, self._params, cache, ragged)

    def _rotate(self, x: Tensor, ragged: Ragged) -> None:
        rotated = x.unflatten(1, (-1, self._params.head_dim))[..., : self._cos_sin.shape[1]]
        self._ops.rotate(rotated, self._cos_sin, ragged.positions)
