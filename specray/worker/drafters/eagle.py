"""EAGLE-3 (Li et al., arXiv 2503.01840): one layer over the states of several of the target's."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from specray.errors import ConfigError
from specray.models.base import Model, States
from specray.models.families import FAMILIES
from specray.models.layer import Layer
from specray.models.sharding import ShardLoader
from specray.models.specs.gqa import GqaSpec
from specray.models.specs.heads import EagleSpec
from specray.worker.drafters.head import FIRST_POSITION, LayerHead


class Eagle(LayerHead):
    """It uses the target's embedding and LM head, unless its checkpoint has its own.

    It reads embeddings unscaled, as vLLM does, even if the target scales them.
    """

    def __init__(self, spec: EagleSpec, loader: ShardLoader, target: Model) -> None:
        size, tap_size, weights = spec.model.hidden_size, target.spec.hidden_size, loader.weights
        super().__init__(target, size, _load_layer(spec, loader))
        self.taps = spec.taps
        self._spec = spec
        num_taps = len(spec.taps)
        self._tap_norms = [
            loader.norm(f"fc_norm.{i}", tap_size) for i in range(num_taps) if spec.fc_norm
        ]
        width = num_taps * tap_size
        self._input_norm = loader.norm("input_norm", width) if spec.norm_before_fc else None
        self._fc = loader.replicated("fc", width)
        self._hidden_norm = loader.norm(f"{spec.layer_name}.hidden_norm")
        self._final_norm = loader.norm("norm")
        has_embedding = "embed_tokens.weight" in weights or size != tap_size
        self._embedding = loader.embedding("embed_tokens") if has_embedding else None
        self._lm_head, self._target_ids = target.lm_head, None
        if spec.draft_vocab_size != spec.model.num_embeddings:
            self._lm_head = loader.lm_head("lm_head", spec.draft_vocab_size)
            self._target_ids = _read_target_ids(spec, loader)
        elif "lm_head.weight" in weights or weights.is_quantized("lm_head") or size != tap_size:
            self._lm_head = loader.lm_head("lm_head")
        weights.check_all_read(lambda name: name.startswith(("d2t", "t2d", "verifier")))

    def _embed(self, token_ids: Tensor, embedded: Tensor | None = None) -> Tensor:
        if self._embedding is None:
            return super()._embed(token_ids, embedded)
        return self._target.embed(token_ids, self._embedding)

    def _extract_features(self, states: States) -> Tensor:
        x = torch.cat(states.tapped, 1)
        if self._input_norm:
            x = self._input_norm(x)
        if self._tap_norms:
            parts = zip(self._tap_norms, x.chunk(len(self.taps), 1), strict=True)
            x = torch.cat([norm(part.contiguous()) for norm, part in parts], 1)
        return self._ops.linear(x, self._fc)

    def _layer_input(self, embedded: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._hidden_norm(previous)
        x = torch.cat([self._layer.input_norm(embedded), normed], 1)
        return x, normed if self._spec.norm_before_residual else previous

    def _features_and_logits(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._final_norm.add_and_norm(x, residual)
        logits = self._ops.logits(normed, self._lm_head)
        return normed if self._spec.norm_output else residual, logits

    def _gather_logits(self, logits: Tensor) -> Tensor:
        """Tokens outside the draft vocabulary get -inf."""
        if self._target_ids is None:
            return super()._gather_logits(logits)
        logits = self._target.group.gather_columns(logits, len(self._target_ids))
        spread = logits.new_full((len(logits), self._spec.model.vocab_size + 1), -torch.inf)
        return spread.index_copy_(1, self._target_ids, logits)[:, :-1].contiguous()


def _load_layer(spec: EagleSpec, loader: ShardLoader) -> Layer:
    """A layer of the config's family, whose attention reads an embedding beside a feature."""
    model = spec.model
    (layer,) = model.layers
    attention = replace(
        cast(GqaSpec, layer.mixer), input_size=2 * model.hidden_size, first_position=FIRST_POSITION
    )
    return FAMILIES[model.family].load_layer(loader, spec.layer_name, attention, layer.mlp)


def _read_target_ids(spec: EagleSpec, loader: ShardLoader) -> Tensor:
    """The target's id for each token of the draft vocabulary.

    Ids of the embeddings' padding become `vocab_size`, a column that `_gather_logits` drops.
    """
    offsets = loader.weights.read("d2t", (spec.draft_vocab_size,), dtype=torch.int64)
    ids = offsets + torch.arange(len(offsets))
    if ids.min() < 0 or ids.max() >= spec.model.num_embeddings:
        raise ConfigError(f"d2t of {spec.name} leads outside the target's vocabulary")
    return ids.clamp(max=spec.model.vocab_size).to(loader.ops.device)
