"""Multi-token prediction: a further layer that was trained with the target, and is stored in it."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from specray.models.base import Model, States
from specray.models.families import FAMILIES
from specray.models.sharding import ShardLoader
from specray.models.specs.gqa import GqaSpec
from specray.models.specs.heads import MtpSpec
from specray.models.specs.mla import MlaSpec
from specray.models.specs.model import LayerSpec
from specray.worker.drafters.head import FIRST_POSITION, LayerHead


class Mtp(LayerHead):
    """Only the first MTP layer is used, for every pass. Embedding and LM head are the target's."""

    def __init__(self, spec: MtpSpec, loader: ShardLoader, target: Model) -> None:
        model, prefix = spec.model, spec.model.mtp_prefixes[0]
        layer = cast(LayerSpec, model.mtp_layer)
        attention = replace(cast(GqaSpec | MlaSpec, layer.mixer), first_position=FIRST_POSITION)
        family = FAMILIES[model.family]
        self._mtp = family.load_mtp(loader, prefix.removesuffix("."), attention, layer.mlp)
        super().__init__(target, model.hidden_size, self._mtp.layer)
        copies = f"{prefix}embed_tokens", f"{prefix}shared_head.head"  # of the target's
        loader.weights.check_all_read(lambda x: x.startswith(copies) or not x.startswith(prefix))

    def _extract_features(self, states: States) -> Tensor:
        return states.normed if self._mtp.reads_normed else states.last

    def _layer_input(self, embedded: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        mtp = self._mtp
        token, state = mtp.token_norm(embedded), mtp.state_norm(previous)
        x = torch.cat([state, token] if mtp.state_first else [token, state], 1)
        x = self._ops.linear(x, mtp.projection)
        return self._layer.input_norm(x), x

    def _features_and_logits(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._mtp.final_norm.add_and_norm(x, residual)
        return normed, self._target.logits(normed)
