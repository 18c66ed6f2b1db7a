"""Multi-head latent attention (MLA) in its absorbed form, over a paged cache of latents.

A head's unrotated key and its value are linear in the token's latent, so neither is computed. The
query is multiplied by the key's matrix instead, all heads attend to the latents as to one KV head,
and the value's matrix is applied to the result.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from specray.models.mixers import Mixer
from specray.models.mixers.indexer import Indexer
from specray.models.rope import order_pairs
from specray.models.sharding import Shard, ShardLoader
from specray.models.specs.mla import MlaSpec
from specray_kernels import AttentionParams, Matrix, Ragged
from specray_kernels.quantized import widen

_LATENT_EPS = 1e-6  # of the latents' norms, whatever `rms_norm_eps` is


@dataclass(slots=True)
class Selection:
    """The latest indexer's choice in a pass, for the layers after it that have no indexer."""

    slots: Tensor | None = None  # [T, top_k]; None for all entries


class Mla(Mixer):
    """Ranks split the heads. Each computes the latents for itself, and caches all of them."""

    def __init__(
        self,
        loader: ShardLoader,
        name: str,
        spec: MlaSpec,
        selection: Selection | None = None,  # if it is shared with other layers
    ) -> None:
        heads = loader.group.share(spec.num_heads)
        self.cache_spec = spec.cache_spec(loader.group.size)
        self._spec = spec
        self._ops = loader.ops
        self._to_latents = _load_latents(loader, name, spec)
        self._latent_norm = loader.norm(f"{name}.kv_a_layernorm", spec.latent_dim, _LATENT_EPS)
        self._query_norm = None
        if spec.query_rank:
            self._query_norm = loader.norm(f"{name}.q_a_layernorm", spec.query_rank, _LATENT_EPS)
        self._to_queries = _load_queries(loader, name, spec, heads)
        self._absorb_keys, self._to_values = _load_keys_and_values(loader, name, spec, heads)
        values = Shard.of_heads(spec.num_heads, heads, spec.value_dim)
        self._output = loader.row_parallel(f"{name}.o_proj", values, spec.bias)
        self._cos_sin = loader.cos_sin(spec.rope, spec.rotated_dim)
        self._indexer = spec.indexer and Indexer(loader, f"{name}.indexer", spec.indexer, spec)
        self._selection = selection
        self._params = AttentionParams(
            num_heads=len(heads),
            num_kv_heads=1,
            head_dim=spec.key_dim,
            scale=spec.scale,
            first_position=spec.first_position,
            latent_dim=spec.latent_dim,
        )

    def forward(
        self, x: Tensor, cache: Tensor, ragged: Ragged, rows: Tensor | None = None
    ) -> Tensor:
        ops, query_latent = self._ops, self.store(x, cache, ragged)
        query_input = self._query_norm(query_latent) if self._query_norm else x
        selection = self._selection or Selection()
        if self._indexer:
            selection.slots = self._indexer.select(x, query_input, cache, ragged)
        queries = self._make_queries(query_input, ragged)
        x = ops.attention(queries, self._params, cache, ragged, selection.slots)
        x = x if rows is None else x.index_select(0, rows)
        values = ops.linear_by_head(x.unflatten(1, (self._params.num_heads, -1)), self._to_values)
        return ops.linear(values.flatten(1), self._output)

    def store(self, x: Tensor, cache: Tensor, ragged: Ragged) -> Tensor:
        """Caches the tokens' keys, and returns the queries' latent, which may have no columns."""
        spec = self._spec
        sizes = [spec.query_rank or 0, spec.latent_dim, spec.rotated_dim]
        projected = self._ops.linear(x, self._to_latents)
        query_latent, latent, rotated = torch.split(projected, sizes, 1)
        self._ops.rotate(rotated[:, None], self._cos_sin, ragged.positions)
        parts = [self._latent_norm(latent), rotated]
        if self._indexer:
            parts.append(self._indexer.make_keys(x, ragged))
        cache.view(-1, cache.shape[-1])[ragged.slots] = torch.cat(parts, 1)
        return query_latent

    def _make_queries(self, x: Tensor, ragged: Ragged) -> Tensor:
        """[T, heads * key_dim], to be multiplied by the cached keys."""
        ops, spec = self._ops, self._spec
        by_head = ops.linear(x, self._to_queries).unflatten(1, (self._params.num_heads, -1))
        unrotated, rotated = by_head.split([spec.unrotated_dim, spec.rotated_dim], 2)
        ops.rotate(rotated, self._cos_sin, ragged.positions)
        return torch.cat([ops.linear_by_head(unrotated, self._absorb_keys), rotated], 2).flatten(1)


def _load_latents(loader: ShardLoader, name: str, spec: MlaSpec) -> Matrix:
    """Its outputs are the queries' latent, the latent of keys and values, and the rotated key."""
    rank = spec.query_rank or 0
    outputs = {f"{name}.q_a_proj": Shard.whole(rank)} if rank else {}
    outputs[f"{name}.kv_a_proj_with_mqa"] = Shard.whole(spec.key_dim)
    width = rank + spec.key_dim
    order = order_pairs(1, width, range(width - spec.rotated_dim, width), spec.interleaved)
    return loader.column_parallel(outputs, spec.bias, order=order)


def _load_queries(loader: ShardLoader, name: str, spec: MlaSpec, heads: range) -> Matrix:
    module = "q_b_proj" if spec.query_rank else "q_proj"
    dim = spec.unrotated_dim + spec.rotated_dim
    return loader.column_parallel(
        {f"{name}.{module}": Shard.of_heads(spec.num_heads, heads, dim)},
        num_inputs=spec.query_rank,
        order=order_pairs(len(heads), dim, range(spec.unrotated_dim, dim), spec.interleaved),
    )


def _load_keys_and_values(
    loader: ShardLoader, name: str, spec: MlaSpec, heads: range
) -> tuple[Matrix, Matrix]:
    """Two stacks, by head: from an unrotated query to a latent, and from a latent to a value.

    They are floats in any checkpoint. The first is transposed, so its groups would span outputs.
    """
    sizes = [spec.unrotated_dim, spec.value_dim]
    outputs = Shard.of_heads(spec.num_heads, heads, sum(sizes))
    weight = loader.read(f"{name}.kv_b_proj", outputs, Shard.whole(spec.latent_dim), quantize=False)
    by_head = widen(weight).to(loader.weights.dtype).unflatten(0, (len(heads), -1))
    keys, values = by_head.split(sizes, 1)
    return loader.ops.pack(keys.mT.contiguous()), loader.ops.pack(values.contiguous())
