"""Rope, the KV store, attention and the indexer of sparse attention."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from specray_kernels.operands import (
    AttentionParams,
    IndexerParams,
    Ragged,
    RopeParams,
    fp8_as_bytes,
)
from specray_kernels.reference.table import ancestor_mask
from specray_kernels.table import MAX_DRAFT_NODES

# Of tokens and entries, scored at once. This code replaces a failed kernel on a GPU, where a long
# prompt's scores would not fit.
_MAX_PAIRS = 2**20


def rotate(x: Tensor, cos_sin: Tensor, positions: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rope_store(
    qkv: Tensor, heads: AttentionParams, rope: RopeParams, cache: Tensor, ragged: Ragged
) -> None:
    sizes, dim = [heads.num_heads, heads.num_kv_heads, heads.num_kv_heads], heads.head_dim
    by_head = qkv[:, : sum(sizes) * dim].unflatten(1, (-1, dim))
    queries, keys, values = by_head.float().split(sizes, dim=1)
    if rope.qk_norm is not None:
        queries = F.rms_norm(queries, [dim], rope.qk_norm[0], rope.eps)
        keys = F.rms_norm(keys, [dim], rope.qk_norm[1], rope.eps)
    if rope.value_norm:
        values = F.rms_norm(values, [dim], None, rope.eps)
    keys = rotate(keys, rope.cos_sin, ragged.positions)
    by_head[:, : heads.num_heads] = rotate(queries, rope.cos_sin, ragged.positions)

    real = ragged.slots >= 0
    slots, block_size = ragged.slots[real], cache.shape[3]
    for half, new in zip(fp8_as_bytes(cache), (keys, values), strict=True):
        half[slots // block_size, :, slots % block_size] = fp8_as_bytes(_narrow(new[real], cache))


def _narrow(x: Tensor, cache: Tensor) -> Tensor:
    """To the cache's type. FP8 saturates, where a plain cast may give NaN."""
    if cache.dtype == torch.float8_e4m3fn:
        x = x.clamp(torch.finfo(cache.dtype).min, torch.finfo(cache.dtype).max)
    return x.to(cache.dtype)


def attend(
    queries: Tensor, heads: AttentionParams, cache: Tensor, ragged: Ragged, selected: Tensor | None
) -> Tensor:
    out = queries.new_zeros(len(queries), heads.num_heads * heads.value_dim)
    queries = queries[:, : heads.num_heads * heads.head_dim].float()
    queries = queries.unflatten(1, (heads.num_kv_heads, -1, heads.head_dim))
    block_size = cache.shape[3]
    for tokens, slots, seen in _contexts(ragged, block_size, heads.window, heads.first_position):
        if selected is not None:
            seen = torch.stack([torch.isin(slots, row) for row in selected[tokens]])
        rows = fp8_as_bytes(cache)[:, slots // block_size, :, slots % block_size]
        rows = rows.view(cache.dtype).float()
        keys, values = rows[:, 0, :, : heads.head_dim], rows[:, -1, :, : heads.value_dim]
        # t: token, h: KV head, g: query head of its group, e: entry, d: dimension
        scores = torch.einsum("thgd,ehd->thge", queries[tokens], keys) * heads.scale
        if heads.soft_cap:
            scores = (scores / heads.soft_cap).tanh() * heads.soft_cap
        scores.masked_fill_(~seen[:, None, None], -torch.inf)
        log_totals = scores.logsumexp(3, keepdim=True)
        if heads.sinks is not None:
            log_totals = log_totals.logaddexp(heads.sinks.view(heads.num_kv_heads, -1, 1))
        weights = (scores - log_totals.clamp(min=-1e30)).exp()  # a token may see nothing
        out[tokens] = torch.einsum("thge,ehd->thgd", weights, values).flatten(1).to(out.dtype)
    return out


def select_keys(
    queries: Tensor, weights: Tensor, indexer: IndexerParams, cache: Tensor, ragged: Ragged
) -> Tensor:
    out = ragged.slots.new_full((len(queries), indexer.top_k), -1)
    queries = queries.float().unflatten(1, (indexer.num_heads, indexer.head_dim))
    all_keys = cache.view(-1, cache.shape[-1])[:, -indexer.head_dim :]
    for tokens, slots, seen in _contexts(ragged, cache.shape[3], 0, indexer.first_position):
        products = (queries[tokens] @ all_keys[slots].float().T).relu()
        scores = (products * weights[tokens, :, None]).sum(1).masked_fill(~seen, -torch.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : indexer.top_k]
        kept = seen & torch.zeros_like(seen).scatter_(1, best, True)
        for row, mask in zip(out[tokens], kept, strict=True):
            row[: int(mask.sum())] = slots[mask]
    return out


def _contexts(
    ragged: Ragged, block_size: int, window: int, first_position: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For runs of one request's tokens: those, the slots that any sees, and which sees which."""
    starts = ragged.query_starts.tolist()
    for request, length in enumerate(ragged.context_lens.tolist()):
        size, end = max(1, _MAX_PAIRS // max(1, length)), starts[request + 1]
        for start in range(starts[request], end, size):
            tokens = slice(start, min(start + size, end))
            seen = _visible_entries(ragged, tokens, length, window, first_position)
            # Other entries may lie in freed blocks, and a mask would not hide their NaN.
            entries = seen.any(dim=0).nonzero()[:, 0]
            blocks = ragged.block_ids[ragged.block_starts[request] + entries // block_size]
            yield tokens, blocks * block_size + entries % block_size, seen[:, entries]


def _visible_entries(
    ragged: Ragged, tokens: slice, length: int, window: int, first_position: int
) -> Tensor:
    """[tokens, length] bool: which entries of their request's context the tokens attend to."""
    positions = ragged.positions[tokens, None]
    ancestors = ancestor_mask(ragged.ancestors[tokens])
    draft_starts = positions + 1 - ancestors.sum(dim=1, keepdim=True)
    nodes = torch.arange(length, device=positions.device) - draft_starts
    is_ancestor = ancestors.gather(1, nodes.clamp(0, MAX_DRAFT_NODES - 1))
    on_path = (nodes < 0) | (is_ancestor & (nodes < MAX_DRAFT_NODES))
    path_positions = on_path.cumsum(dim=1) - 1
    in_window = path_positions > positions - (window or length)
    return on_path & in_window & (path_positions >= first_position)
