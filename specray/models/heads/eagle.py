"""EAGLE-3 (Li et al., arXiv 2503.01840): one layer over the states of several of the target's."""

import torch
from torch import Tensor

from specray.errors import ConfigError
from specray.models.decoder import Decoder, States
from specray.models.heads.head import LayerHead
from specray.models.loader import ShardLoader
from specray.models.spec import EagleSpec


class Eagle(LayerHead):
    def __init__(self, spec: EagleSpec, loader: ShardLoader, target: Decoder) -> None:
        size, tap_size, weights = spec.model.hidden_size, target.spec.hidden_size, loader.weights
        super().__init__(target, size, loader.layer(spec.layer_name, 0, 2 * size, first_position=1))
        self.taps = spec.taps
        self._spec = spec
        taps = range(len(spec.taps))
        self._tap_norms = [
            loader.norm(f"fc_norm.{i}", tap_size) for i in taps if spec.norms_each_tap
        ]
        width = len(taps) * tap_size
        self._input_norm = loader.norm("input_norm", width) if spec.norms_all_taps else None
        self._fc = loader.projection("fc", width)
        self._hidden_norm = loader.norm(f"{spec.layer_name}.hidden_norm")
        self._norm = loader.norm("norm")
        has_embedding = "embed_tokens.weight" in weights or size != tap_size
        self._embedding = loader.embedding("embed_tokens") if has_embedding else None
        self._lm_head, self._ids = target.lm_head, None
        if spec.draft_vocab_size != spec.model.num_embeddings:
            self._lm_head = loader.lm_head("lm_head", spec.draft_vocab_size)
            self._ids = self._read_ids(loader)
        elif "lm_head.weight" in weights or weights.is_quantized("lm_head") or size != tap_size:
            self._lm_head = loader.lm_head("lm_head")
        weights.check_all_read(lambda name: name.startswith(("d2t", "t2d", "verifier")))

    def _read_ids(self, loader: ShardLoader) -> Tensor:
        """Each draft token's id to the target. Those of padding share one column past the rest."""
        spec = self._spec
        offsets = loader.weights.read("d2t", (spec.draft_vocab_size,), dtype=torch.int64)
        ids = offsets + torch.arange(len(offsets))
        if ids.min() < 0 or ids.max() >= spec.model.num_embeddings:
            raise ConfigError(f"d2t of {spec.name} leads outside the target's vocabulary")
        return ids.clamp(max=spec.model.vocab_size).to(self._ops.device)

    def _embed(self, token_ids: Tensor, embedded: Tensor | None = None) -> Tensor:
        if self._embedding is None:
            return super()._embed(token_ids, embedded)
        return self._target.embed(token_ids, self._embedding)

    def _extract(self, states: States) -> Tensor:
        x = torch.cat(states.tapped, 1)
        if self._input_norm:
            x = self._input_norm(x)
        if self._tap_norms:
            parts = zip(self._tap_norms, x.chunk(len(self.taps), 1), strict=True)
            x = torch.cat([norm(part.contiguous()) for norm, part in parts], 1)
        return self._ops.linear(x, self._fc)

    def _enter(self, embedded: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._hidden_norm(previous)
        x = torch.cat([self._layer.input_norm(embedded), normed], 1)
        return x, normed if self._spec.norms_residual else previous

    def _leave(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._norm.of_sum(x, residual)
        logits = self._ops.logits(normed, self._lm_head)
        return normed if self._spec.norms_output else residual, logits

    def _complete(self, logits: Tensor) -> Tensor:
        if self._ids is None:
            return super()._complete(logits)
        logits = self._target.group.gather_columns(logits, len(self._ids))
        spread = logits.new_full((len(logits), self._spec.model.vocab_size + 1), -torch.inf)
        return spread.index_copy_(1, self._ids, logits)[:, :-1].contiguous()
