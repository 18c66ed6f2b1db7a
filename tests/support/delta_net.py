"""Inputs for the delta net's ops."""

from itertools import accumulate

import torch

from specray_kernels import DeltaNetParams, Ragged


def make_net(num_key_heads, num_value_heads, key_dim, value_dim):
    num_channels = 2 * num_key_heads * key_dim + num_value_heads * value_dim
    return DeltaNetParams(
        num_key_heads,
        num_value_heads,
        key_dim,
        value_dim,
        convolution=torch.randn(4, num_channels) / 2,
        decay_rates=torch.rand(num_value_heads) ** 3,
        decay_biases=torch.randn(num_value_heads),
        norm=torch.rand(value_dim) + 0.5,
        eps=1e-6,
    )


def make_inputs(net, num_tokens):
    """qkvz and ba."""
    widths = net.num_channels + net.num_value_heads * net.value_dim, 2 * net.num_value_heads
    return [torch.randn(num_tokens, width) for width in widths]


def make_states(net, count):
    size = net.num_value_heads * net.key_dim * net.value_dim + 3 * net.num_channels
    return torch.randn(count, size)


def make_ragged(counts, state_ids, padding=0):
    """Requests of that many tokens, and then padding tokens. Fields for paged caches are 0."""
    unused = torch.zeros(sum(counts) + padding, dtype=torch.int32)
    return Ragged(
        positions=unused,
        slots=unused,
        query_starts=torch.tensor([0, *accumulate(counts)]).int(),
        context_lens=torch.tensor(counts).int(),
        block_starts=torch.arange(len(counts)).int(),
        block_ids=torch.tensor(state_ids).int(),
        ancestors=unused.long(),
        parent_slots=unused,
    )


def run_pass(ops, net, inputs, states, ragged, num_kept):
    """The outputs. `states` are advanced by the kept tokens."""
    qkvz, ba = inputs
    kept = qkvz.new_full((len(qkvz) + 2, net.num_channels + ba.shape[1]), torch.nan)
    before = states.clone()
    out = ops.delta_net(qkvz, ba, net, states, kept, ragged)
    assert torch.equal(states, before)
    ops.commit_delta_net(net, states, kept, ragged, torch.tensor(num_kept).int())
    return out
