"""The gated delta net, token by token."""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from specray_kernels.operands import DeltaNetParams, Ragged

_LENGTH_EPS = 1e-6


def forward(
    qkvz: Tensor, ba: Tensor, net: DeltaNetParams, states: Tensor, inputs: Tensor, ragged: Ragged
) -> Tensor:
    qkv, gates = qkvz[:, : net.num_channels], qkvz[:, net.num_channels :].float()
    inputs[: len(qkv)] = torch.cat([qkv, ba], 1)
    out = torch.zeros_like(gates).unflatten(1, (-1, net.value_dim))
    for _, state_id, tokens in _requests(ragged):
        out[tokens], _ = _run(net, states[state_id], inputs[tokens].float())
    normed = F.rms_norm(out, [net.value_dim], net.norm, net.eps).flatten(1)
    return (normed * F.silu(gates)).to(qkvz.dtype)


def commit(
    net: DeltaNetParams, states: Tensor, inputs: Tensor, ragged: Ragged, num_kept: Tensor
) -> None:
    for request, state_id, tokens in _requests(ragged):
        if count := int(num_kept[request]):
            _, states[state_id] = _run(net, states[state_id], inputs[tokens][:count].float())


def _requests(ragged: Ragged) -> Iterator[tuple[int, int, slice]]:
    """Each request that is no padding, with the row of its state and its tokens."""
    for request, (start, end) in enumerate(pairwise(ragged.query_starts.tolist())):
        if start < end:
            yield request, int(ragged.block_ids[ragged.block_starts[request]]), slice(start, end)


def _run(net: DeltaNetParams, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """One request's outputs [tokens, value heads, value_dim], and its state after them."""
    num_heads, num_channels, width = net.num_value_heads, net.num_channels, len(net.convolution)
    size = num_heads * net.key_dim * net.value_dim
    memory = state[:size].view(num_heads, net.key_dim, net.value_dim)
    qkv, b, a = inputs.split([num_channels, num_heads, num_heads], 1)
    history = torch.cat([state[size:].view(-1, num_channels), qkv])
    mixed = F.silu((history.unfold(0, width, 1) * net.convolution.T).sum(2))

    num_key_values = 2 * net.num_key_heads * net.key_dim
    qk = mixed[:, :num_key_values].unflatten(1, (2, -1, net.key_dim))
    qk = qk * (qk.square().sum(3, keepdim=True) + _LENGTH_EPS).rsqrt()
    queries, keys = qk.repeat_interleave(num_heads // net.num_key_heads, 2).unbind(1)
    values = mixed[:, num_key_values:].unflatten(1, (-1, net.value_dim))
    decays = (-net.decay_rates * F.softplus(a + net.decay_biases)).exp()

    outputs = []
    for query, key, value, decay, rate in zip(
        queries, keys, values, decays, b.sigmoid(), strict=True
    ):
        memory = memory * decay[:, None, None]
        correction = rate[:, None] * (value - (key[:, :, None] * memory).sum(1))
        memory = memory + key[:, :, None] * correction[:, None]
        outputs.append((query[:, :, None] * memory).sum(1) / net.key_dim**0.5)
    return torch.stack(outputs), torch.cat([memory.flatten(), history[len(qkv) :].flatten()])
