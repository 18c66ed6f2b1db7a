"""Medusa (Cai et al., arXiv 2401.10774): a small network for each place in the draft."""

import re

import torch.nn.functional as F
from torch import Tensor

from specray.models.decoder import Decoder, States
from specray.models.heads.head import Head
from specray.models.loader import ShardLoader
from specray.models.spec import MedusaSpec
from specray_kernels import Ragged


class Medusa(Head):
    def __init__(self, spec: MedusaSpec, loader: ShardLoader, target: Decoder) -> None:
        size, heads = spec.model.hidden_size, range(spec.num_heads)
        super().__init__(target, size)
        self.num_stages = spec.num_heads
        self._blocks = [
            [loader.projection(f"{h}.{i}.linear", size, True) for i in range(spec.num_blocks)]
            for h in heads
        ]
        self._lm_heads = [loader.lm_head(f"{h}.{spec.num_blocks}") for h in heads]

        def is_further_head(name: str) -> bool:  # published files have more than their configs say
            match = re.match(r"(\d+)\.", name)
            return bool(match and int(match[1]) >= spec.num_heads)

        loader.weights.check_all_read(is_further_head)

    def _extract(self, states: States) -> Tensor:
        return states.normed

    def _observe(
        self, token_ids: Tensor, embedded: Tensor, ragged: Ragged, cache: list[Tensor]
    ) -> None:
        """It has no KV."""

    def _predict(
        self, stage: int, token_ids: Tensor, ragged: Ragged, cache: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Every stage reads the same state, which is handed on."""
        x = state = self._previous_features(ragged, cache)
        for block in self._blocks[stage]:
            x = x + F.silu(self._ops.linear(x, block))
        return state, self._ops.logits(x, self._lm_heads[stage])
