"""One rank's shard of the decoder that all supported families share."""

from typing import NamedTuple

import torch
from torch import Tensor

from specray.models.loader import ShardLoader
from specray_kernels import Matrix, Ragged


class States(NamedTuple):
    """[T, hidden size] each."""

    embedded: Tensor
    tapped: list[Tensor]  # the inputs of the layers that were asked for
    last: Tensor  # the last layer's output
    normed: Tensor  # the same after the final norm


class Decoder:
    def __init__(self, loader: ShardLoader) -> None:
        self.spec = spec = loader.spec
        self.ops = loader.ops
        self.group = loader.group
        self._first_id = self.group.share(spec.vocab_size).start
        self._embedding = loader.embedding("model.embed_tokens")
        self._layers = [loader.layer(f"model.layers.{i}", i) for i in range(len(spec.windows))]
        self._norm = loader.norm("model.norm")
        self.lm_head = self._embedding
        if loader.quantization or not spec.tied_embeddings:
            self.lm_head = loader.lm_head(spec.lm_head_name)
        loader.weights.check_all_read(lambda name: name.startswith(spec.mtp_prefixes))

    def new_cache(self, num_blocks: int, block_size: int) -> list[Tensor]:
        return [layer.new_cache(num_blocks, block_size) for layer in self._layers]

    def embed(self, token_ids: Tensor, table: Matrix | None = None) -> Tensor:
        """`table` stands in for its own, and is split among the ranks like that."""
        return self.group.sum(self.ops.embed(token_ids - self._first_id, table or self._embedding))

    def forward(
        self, token_ids: Tensor, logit_rows: Tensor, ragged: Ragged, cache: list[Tensor]
    ) -> Tensor:
        """Store the tokens' KV, and return [R, this rank's share of the vocabulary] logits."""
        states = self.states(token_ids, ragged, cache, rows=logit_rows)
        return self.ops.logits(states.normed, self.lm_head)

    def states(
        self,
        token_ids: Tensor,
        ragged: Ragged,
        cache: list[Tensor],
        taps: tuple[int, ...] = (),
        rows: Tensor | None = None,  # if given, `last` and `normed` have only these
    ) -> States:
        embedded = x = self.embed(token_ids)
        residual, inputs = torch.zeros_like(x), {}
        for index, (layer, own_cache) in enumerate(zip(self._layers, cache, strict=True)):
            x = layer.input_norm.of_sum(x, residual)
            if index in taps:
                inputs[index] = residual.clone()
            if rows is None or layer is not self._layers[-1]:
                x = layer.attend(x, own_cache, ragged)
            elif len(rows):
                x = layer.attend(x, own_cache, ragged).index_select(0, rows)
                residual = residual.index_select(0, rows)
            else:  # the middle of a prompt, of which only the KV is wanted
                layer.store(x, own_cache, ragged)
                return States(embedded, [], x[:0], x[:0])
            x = layer.finish(x, residual)
        normed = self._norm.of_sum(x, residual)
        return States(embedded, [inputs.get(index, residual) for index in taps], residual, normed)
