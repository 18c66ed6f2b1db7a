"""What the module's attention layers call, by way of transformers' two interfaces."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from specray_kernels import AttentionParams, Ops, Ragged

_NAME = "specray"

# (queries, keys, values, mask, **options). Tensors are [T, heads, 1, dim]; the result is
# [T, 1, heads, the values' dim].
Attend = Callable[..., Tensor]


class Mask(NamedTuple):
    """Stands in for a mask. It is no tensor, so a module that edits its masks fails on it."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of a row, head, query and key


def plug_in(module: Any, attend: Attend) -> None:
    module.set_attn_implementation(_NAME)
    for each in module.modules():  # the interface passes the layer, and not the model
        each.specray_attend = attend


def run_trunk(trunk: Any, token_ids: Tensor, positions: Tensor) -> Any:
    """transformers' output, in which each token is a sequence of its own."""
    input_ids = token_ids.long()[:, None]
    return trunk(
        input_ids=input_ids,
        position_ids=positions.long()[:, None],
        attention_mask=torch.ones_like(input_ids),
        use_cache=False,
    )


class PagedAttention:
    def __init__(self, ops: Ops) -> None:
        self.calls: Iterator[tuple[int, Tensor, Ragged]] = iter(())  # a window, a cache, the batch
        self._ops = ops

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Mask,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,  # the sinks
        **others: Any,  # `spec` has refused those that matter
    ) -> Tensor:
        window, cache, ragged = next(self.calls)
        _, _, num_kv_heads, block_size, dim = cache.shape
        num_tokens, num_heads, _, key_dim = queries.shape

        def pad(x: Tensor) -> Tensor:
            """Zeros change no product, and those of the values are cut off the result."""
            x = x[:, :, 0].to(cache.dtype)
            return x if x.shape[2] == dim else F.pad(x, (0, dim - x.shape[2]))

        blocks, offsets = ragged.slots // block_size, ragged.slots % block_size
        cache[0, blocks, :, offsets], cache[1, blocks, :, offsets] = pad(keys), pad(values)
        heads = AttentionParams(
            num_heads,
            num_kv_heads,
            dim,
            scale=key_dim**-0.5 if scaling is None else float(scaling),
            window=window,
            soft_cap=softcap or 0.0,
            sinks=None if s_aux is None else s_aux.float().contiguous(),
        )
        out = self._ops.attention(pad(queries).flatten(1).contiguous(), heads, cache, ragged)
        out = out.view(num_tokens, 1, num_heads, dim)[..., : values.shape[3]]
        return out.to(queries.dtype).contiguous()


def _attend(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return layer.specray_attend(query, key, value, attention_mask, **options), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, lambda mask_function, **_: Mask(mask_function))
