"""What all heads share.

A head keeps one *feature* for each slot of the target's cache: what it needs of the hidden states
there. Its input at a position is that position's token and the feature of the position before. So
whatever it stores in a block depends on no later token, and holds after a prefix hit.

A pass of the head stores its own guess at the next feature, for the following pass. The target
overwrites that, and the head's KV, when it gets there.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from specray.models.decoder import Decoder, States
from specray.models.layer import Layer
from specray_kernels import Ragged


class Head(ABC):
    """`cache` is the target's, then the head's KV if it has any, and last its features."""

    num_stages = 1  # kinds of pass; the last one repeats
    taps: tuple[int, ...] = ()

    def __init__(self, target: Decoder, feature_size: int) -> None:
        self._target = target
        self._ops = target.ops
        self._feature_size = feature_size

    def new_cache(self, num_blocks: int, block_size: int) -> list[Tensor]:
        shape = (
            num_blocks * block_size + 1,
            self._feature_size,
        )  # the last is padding's slot, -1
        features = torch.empty(shape, dtype=self._ops.activation_dtype, device=self._ops.device)
        return [*self._target.new_cache(num_blocks, block_size), features]

    def follow(
        self, token_ids: Tensor, logit_rows: Tensor, ragged: Ragged, cache: list[Tensor]
    ) -> Tensor:
        """The target's `forward`, with the head taking note."""
        target = self._target
        states = target.states(token_ids, ragged, cache[: len(target.spec.windows)], self.taps)
        cache[-1][ragged.slots] = self._extract(states)
        self._observe(token_ids, states.embedded, ragged, cache)
        return self._ops.logits(states.normed.index_select(0, logit_rows), target.lm_head)

    def draft(
        self, stage: int, token_ids: Tensor, logit_rows: Tensor, ragged: Ragged, cache: list[Tensor]
    ) -> Tensor:
        """For one token of each request: all logits of the next one, the same on every rank."""
        features, logits = self._predict(stage, token_ids, ragged, cache)
        cache[-1][ragged.slots] = features
        return self._complete(logits)

    @abstractmethod
    def _extract(self, states: States) -> Tensor: ...

    @abstractmethod
    def _observe(
        self, token_ids: Tensor, embedded: Tensor, ragged: Ragged, cache: list[Tensor]
    ) -> None: ...

    @abstractmethod
    def _predict(
        self, stage: int, token_ids: Tensor, ragged: Ragged, cache: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The features at these positions, and this rank's share of the logits."""

    def _complete(self, logits: Tensor) -> Tensor:
        return self._target.group.gather_columns(logits, self._target.spec.vocab_size)

    def _previous_features(self, ragged: Ragged, cache: list[Tensor]) -> Tensor:
        """Position 0 has none, and gets its own."""
        block_size, real = cache[0].shape[3], ragged.slots >= 0
        tokens = torch.arange(len(real), dtype=torch.int32, device=real.device)
        requests = torch.searchsorted(ragged.query_starts[1:-1], tokens, right=True)
        before = (ragged.positions - 1).clamp(min=0)
        blocks = ragged.block_ids[ragged.block_starts[requests] * real + before // block_size]
        return cache[-1][(blocks * block_size + before % block_size).where(real, -1)]


class LayerHead(Head):
    """A head with a transformer layer, which attends to all positions but 0."""

    def __init__(self, target: Decoder, feature_size: int, layer: Layer) -> None:
        super().__init__(target, feature_size)
        self._layer = layer

    def new_cache(self, num_blocks: int, block_size: int) -> list[Tensor]:
        *layers, features = super().new_cache(num_blocks, block_size)
        return [*layers, self._layer.new_cache(num_blocks, block_size), features]

    @abstractmethod
    def _enter(self, embedded: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's normed input, and its residual."""

    @abstractmethod
    def _leave(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """From the layer's output to what `_predict` returns."""

    def _embed(self, token_ids: Tensor, embedded: Tensor | None = None) -> Tensor:
        return self._target.embed(token_ids) if embedded is None else embedded

    def _observe(
        self, token_ids: Tensor, embedded: Tensor, ragged: Ragged, cache: list[Tensor]
    ) -> None:
        """With a single layer, the KV needs no attention."""
        x, _ = self._enter(self._embed(token_ids, embedded), self._previous_features(ragged, cache))
        self._layer.store(x, cache[-2], ragged)

    def _predict(
        self, stage: int, token_ids: Tensor, ragged: Ragged, cache: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        x, residual = self._enter(self._embed(token_ids), self._previous_features(ragged, cache))
        x = self._layer.finish(self._layer.attend(x, cache[-2], ragged), residual)
        return self._leave(x, residual)
