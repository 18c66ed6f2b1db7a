"""Multi-token prediction: a further layer that was trained with the target, and is stored in it."""

from typing import NamedTuple

import torch
from torch import Tensor

from specray.models.decoder import Decoder, States
from specray.models.heads.head import LayerHead
from specray.models.loader import ShardLoader
from specray.models.spec import MtpSpec


class _Layout(NamedTuple):
    token_norm: str
    state_norm: str
    projection: str
    final_norm: str
    state_first: bool  # in the projection's input
    reads_normed: bool  # the target's last state, after its final norm or before


_LAYOUTS = {
    "glm4_moe": _Layout("enorm", "hnorm", "eh_proj", "shared_head.norm", False, True),
    "mimo": _Layout(
        "token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm", True, False
    ),
}


class Mtp(LayerHead):
    """Only the first MTP layer is used, for every pass. Embedding and LM head are the target's."""

    def __init__(self, spec: MtpSpec, loader: ShardLoader, target: Decoder) -> None:
        model, name = spec.model, spec.model.mtp_prefixes[0].removesuffix(".")
        layer = loader.layer(name, len(model.windows), first_position=1)
        super().__init__(target, model.hidden_size, layer)
        self._layout = layout = _LAYOUTS[str(model.mtp_layout)]
        self._token_norm = loader.norm(f"{name}.{layout.token_norm}")
        self._state_norm = loader.norm(f"{name}.{layout.state_norm}")
        self._projection = loader.projection(f"{name}.{layout.projection}", 2 * model.hidden_size)
        self._norm = loader.norm(f"{name}.{layout.final_norm}")
        copies = f"{name}.embed_tokens", f"{name}.shared_head.head"
        loader.weights.check_all_read(
            lambda x: x.startswith(copies) or not x.startswith(f"{name}.")
        )

    def _extract(self, states: States) -> Tensor:
        return states.normed if self._layout.reads_normed else states.last

    def _enter(self, embedded: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        both = [self._token_norm(embedded), self._state_norm(previous)]
        x = torch.cat(both[::-1] if self._layout.state_first else both, 1)
        x = self._ops.linear(x, self._projection)
        return self._layer.input_norm(x), x

    def _leave(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._norm.of_sum(x, residual)
        return normed, self._ops.logits(normed, self._target.lm_head)
