"""The `Model` of Gemma: scaled embeddings, layers without a cache, and capped logits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from specray.models.base import Cache, Raggeds, States
from specray.models.decoder import Decoder
from specray.models.gemma_layer import GemmaLayer
from specray.models.sharding import Shard, ShardLoader
from specray.models.specs.gemma import GemmaSpec
from specray.models.specs.gqa import SharedKvSpec
from specray_kernels.quantized import widen

_MIX = 0.5**0.5  # the weight of each of the two terms of a per-layer embedding


class GemmaDecoder(Decoder):
    """Layers that share another's KV come last, so cache i is still that of layer i."""

    layers: Sequence[GemmaLayer]

    def __init__(self, loader: ShardLoader, layers: Sequence[GemmaLayer]) -> None:
        spec = cast(GemmaSpec, loader.spec)
        embedding, lm_head = loader.embedding_and_lm_head()
        num_caches = sum(not isinstance(layer.mixer, SharedKvSpec) for layer in spec.layers)
        super().__init__(loader, embedding, layers[:num_caches], loader.norm("model.norm"), lm_head)
        self.layers = layers
        self.embedding_scale = _rounded_root(spec.hidden_size, loader.weights.dtype)
        self.last_caches = {group: index for index, group in enumerate(self._cache_groups)}
        self._logit_cap = spec.logit_cap
        self._per_layer = PerLayerEmbeddings(loader, spec) if spec.per_layer_size else None
        self._cache_groups = [layer.mixer.cache_spec.group for layer in layers]
        shared = (self.last_caches[group] for group in self._cache_groups[num_caches:])
        self._cache_indices = [*range(num_caches), *shared]

    def forward(
        self,
        token_ids: Tensor,
        caches: Sequence[Cache],
        raggeds: Raggeds,
        taps: tuple[int, ...] = (),
        rows: Tensor | None = None,
    ) -> States:
        """Once the last cache is written, only `rows` go on. That skips most of E2B's prefill."""
        last_writer = len(caches) - 1
        if rows is not None and (len(rows) >= len(token_ids) or max(taps, default=0) > last_writer):
            embedded, tapped, *outputs = self.forward(token_ids, caches, raggeds, taps)
            return States(embedded, tapped, *(each.index_select(0, rows) for each in outputs))

        embedded = self.embed(token_ids)
        x = embedded * self.embedding_scale
        per_layer = None
        if self._per_layer:
            per_layer = self._per_layer(self.embed(token_ids, self._per_layer.table), x)
        residual, inputs = torch.zeros_like(x), {}
        for index, layer in enumerate(self.layers):
            cache, ragged = caches[self._cache_indices[index]], raggeds[self._cache_groups[index]]
            x, kept = layer.input_norm.add_and_norm(x, residual), None
            if index in taps:
                inputs[index] = residual.clone()
            if rows is not None and index == last_writer:
                if not len(rows):
                    layer.mixer.store(x, cache, ragged)
                    return States(embedded, [inputs[tap] for tap in taps], x[:0], x[:0])
                kept, residual, raggeds = rows, residual[rows], _select(raggeds, rows)
                per_layer = None if per_layer is None else per_layer[rows]
            embedding = None if per_layer is None else per_layer[:, index]
            x = layer.forward(x, residual, cache, ragged, kept, embedding)
        normed = self._final_norm.add_and_norm(x, residual)
        return States(embedded, [inputs.get(tap, residual) for tap in taps], residual, normed)

    def logits(self, normed: Tensor) -> Tensor:
        logits = super().logits(normed)
        if self._logit_cap:
            self.ops.soft_cap(logits, self._logit_cap)
        return logits


class PerLayerEmbeddings:
    """For each layer, a mix of its own embedding of a token and a projection of the ordinary one.

    `table` is half of E2B's weights. It is split by token, and is never quantized at load.
    """

    def __init__(self, loader: ShardLoader, spec: GemmaSpec) -> None:
        self._ops, self._size, dtype = loader.ops, spec.per_layer_size, loader.weights.dtype
        columns = Shard.whole(spec.num_layers * self._size)
        tokens = Shard(spec.num_per_layer_embeddings, loader.group.share(spec.vocab_size))
        table = loader.read("model.embed_tokens_per_layer", tokens, columns, quantize=False)
        self.table = loader.ops.pack(widen(table).to(dtype))
        self._table_scale = _rounded_root(self._size, dtype) * _MIX
        self._projection = loader.column_parallel({"model.per_layer_model_projection": columns})
        # Gemma divides the projection by the root of the hidden size. Before a norm, that is the
        # same as multiplying eps by the hidden size.
        eps = spec.eps * spec.hidden_size
        self._norm = loader.norm("model.per_layer_projection_norm", self._size, eps).scaled(_MIX)

    def __call__(self, table_rows: Tensor, scaled_embeddings: Tensor) -> Tensor:
        """[T, layers, per-layer size]"""
        x = self._ops.linear(scaled_embeddings, self._projection)
        x = self._norm(x.view(-1, self._size)).view_as(x).add_(table_rows * self._table_scale)
        return x.view(len(x), -1, self._size)


def _rounded_root(size: int, dtype: torch.dtype) -> float:
    """Gemma rounds its embeddings' scale to their type: 73.32 becomes 73.5 in bfloat16."""
    return float(torch.tensor(size**0.5, dtype=dtype, device="cpu"))


def _select(raggeds: Raggeds, rows: Tensor) -> Raggeds:
    """The batch of only these tokens, which ascend."""
    return {
        group: replace(
            ragged,
            positions=ragged.positions[rows],
            slots=ragged.slots[rows],
            query_starts=torch.searchsorted(rows, ragged.query_starts, out_int32=True),
            ancestors=ragged.ancestors[rows],
            parent_slots=ragged.parent_slots[rows],
        )
        for group, ragged in raggeds.items()
    }
