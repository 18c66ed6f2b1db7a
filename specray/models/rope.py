"""Rotary position embeddings, in the form that the kernels read."""

import torch
from torch import Tensor

from specray.models.specs.gqa import RopeSpec


def make_cos_sin(rope: RopeSpec, head_dim: int, num_positions: int) -> Tensor:
    """[positions, head_dim]. Pairs without a frequency are rotated by 0 degrees."""
    angles = torch.arange(num_positions).float().outer(torch.tensor(rope.frequencies))
    unrotated = angles.new_zeros(num_positions, head_dim // 2 - angles.shape[1])
    cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
    return torch.cat([cos, unrotated + 1, sin, unrotated], 1)


def order_for_kernels(rope: RopeSpec, head_dim: int) -> Tensor:
    """A permutation of an attention head's values, which is the identity if all are rotated.

    The kernels pair value i with value i + head_dim / 2. A model that rotates only the first n
    values pairs i with i + n / 2 instead. Permuting queries and keys alike bridges the two, and
    leaves their dot products as they were.
    """
    rotated = len(rope.frequencies)
    unrotated = head_dim // 2 - rotated
    parts = torch.arange(head_dim).split([rotated, rotated, unrotated, unrotated])
    return torch.cat([parts[0], parts[2], parts[1], parts[3]])


def order_pairs(num_heads: int, head_dim: int, rotated: range, interleaved: bool) -> Tensor:
    """A permutation of all heads' values, after which `Ops.rotate` suits their part `rotated`.

    Interleaved rope pairs neighbours, so the even values of that part move before the odd ones.
    """
    order = torch.arange(num_heads * head_dim).view(num_heads, head_dim)
    if interleaved:
        part = order[:, rotated.start : rotated.stop]
        part.copy_(torch.cat([part[:, ::2], part[:, 1::2]], 1))
    return order.flatten()
