"""Inputs for the attention ops."""

from array import array

import torch

from specray.worker.batch import Batch, Segment, Shape, flatten
from specray_kernels import AttentionParams


def make_heads(num_heads, num_kv_heads, head_dim, window=0, qk_norm=False, max_positions=700):
    angles = torch.rand(max_positions, head_dim // 2) * 6
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    norm = torch.rand(2, head_dim) + 0.5 if qk_norm else None
    return AttentionParams(num_heads, num_kv_heads, head_dim, window, cos_sin, norm, 1e-5)


def make_batch(heads, spans, block_size, padding=0):
    """For (cached, new) token counts: qkv, a cache with NaN in all unused slots, and the Ragged."""
    counts = [-(-sum(span) // block_size) for span in spans]
    tables = torch.randperm(sum(counts) + 2)[: sum(counts)].split(counts)
    shape = (2, sum(counts) + 2, heads.num_kv_heads, block_size, heads.head_dim)
    cache, segments = torch.full(shape, torch.nan), []
    for (cached, new), table in zip(spans, tables, strict=True):
        at = torch.arange(cached)
        for half in cache:
            half[table[at // block_size], :, at % block_size] = torch.randn(cached, *shape[2::2])
        segments.append(Segment([0] * new, cached, array("i", table.tolist()), 0))
    size = Shape(sum(new for _, new in spans) + padding, len(spans) + padding, 0)
    ragged = Batch.view(torch.from_numpy(flatten(segments, block_size, size)), size).ragged
    width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
    return torch.randn(size.num_tokens, width), cache, ragged
