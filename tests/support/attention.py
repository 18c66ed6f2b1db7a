"""Inputs for the attention ops, and a slow oracle."""

import random
from itertools import accumulate
from typing import NamedTuple

import torch

from specray_kernels import MAX_DRAFT_NODES, AttentionParams, Ragged, RopeParams
from specray_kernels.reference import ReferenceOps


class Span(NamedTuple):
    """A request's entries. The last `len(parents)` of them are the nodes of a draft."""

    num_cached: int
    num_new: int
    parents: tuple[int, ...] = ()

    @property
    def length(self):
        return self.num_cached + self.num_new

    @property
    def draft_start(self):
        return self.length - len(self.parents)

    def path(self, entry):
        """The entries at the positions from 0 to that of `entry`."""
        if entry < self.draft_start:
            return list(range(entry + 1))
        return [*self.path(self.draft_start + self.parents[entry - self.draft_start]), entry]

    def paths(self):
        return [self.path(entry) for entry in range(self.num_cached, self.length)]


def random_parents(rng, num_nodes, most_back=4):
    """A random tree. The nearer to its node a parent must be, the deeper it is."""
    return tuple(rng.randrange(max(-1, node - most_back), node) for node in range(num_nodes))


def random_spans():
    rng = random.Random(0)
    return [
        Span(0, 12, random_parents(rng, 9)),  # a prompt and its draft
        Span(30, 4, (-1, 0, 1)),  # a chain
        Span(50, 64, random_parents(rng, MAX_DRAFT_NODES)),
        Span(150, 5, random_parents(rng, 40)),  # the other nodes are from earlier passes
        Span(40, 3),
    ]


def make_heads(num_heads, num_kv_heads, head_dim, window=0, **others):
    others.setdefault("scale", head_dim**-0.5)
    return AttentionParams(num_heads, num_kv_heads, head_dim, window=window, **others)


def make_rope(head_dim, qk_norm=False, value_norm=False, max_positions=700):
    angles = torch.rand(max_positions, head_dim // 2) * 6
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    return RopeParams(cos_sin, torch.rand(2, head_dim) + 0.5 if qk_norm else None, value_norm, 1e-5)


def make_batch(heads, spans, block_size, padding=0):
    """qkv, a cache and a Ragged for `Span`s, or tuples of their fields.

    The cache holds NaN in unused slots, and in the blocks that are behind every token's window.
    """
    spans = [Span(*span) for span in spans]
    counts = [-(-span.length // block_size) for span in spans]
    block_ids = torch.randperm(sum(counts) + 2)[: sum(counts)]
    shape = (2, sum(counts) + 2, heads.num_kv_heads, block_size, heads.head_dim)
    cache, tokens = torch.full(shape, torch.nan), []
    for span, blocks in zip(spans, block_ids.split(counts), strict=True):
        slots = (blocks[:, None] * block_size + torch.arange(block_size)).flatten()
        paths = span.paths()
        first_seen = max(0, min(map(len, paths)) - heads.window) if heads.window else 0
        live = slots[first_seen // block_size * block_size : span.num_cached]
        for half in cache:
            half[live // block_size, :, live % block_size] = torch.randn(len(live), *shape[2::2])
        for path in paths:
            ancestors = sum(1 << entry - span.draft_start for entry in path[span.draft_start :])
            tokens.append(
                (len(path) - 1, int(slots[path[-1]]), int(slots[path[-2:][0]]), ancestors)
            )

    tokens += [(0, -1, -1, 0)] * padding
    positions, slots, parent_slots, ancestors = map(torch.tensor, zip(*tokens, strict=True))
    nothing = [0] * padding
    ragged = Ragged(
        positions=positions.int(),
        slots=slots.int(),
        query_starts=torch.tensor([0, *accumulate([s.num_new for s in spans] + nothing)]).int(),
        context_lens=torch.tensor([span.length for span in spans] + nothing).int(),
        block_starts=torch.tensor([0, *accumulate(counts[:-1]), *nothing]).int(),
        block_ids=block_ids.int(),
        ancestors=ancestors,
        parent_slots=parent_slots.int(),
    )
    width = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim
    return torch.randn(len(tokens), width), cache, ragged


def stored_batch(heads, spans, block_size, padding=0):
    """`make_batch`, with the new tokens in the cache too."""
    qkv, cache, ragged = make_batch(heads, spans, block_size, padding)
    ReferenceOps().rope_store(qkv, heads, make_rope(heads.head_dim), cache, ragged)
    return qkv, cache, ragged


def read_entries(cache, ragged, request, entries):
    """[entries, 2, num_kv_heads, head_dim]"""
    entries, block_size = torch.tensor(entries, dtype=torch.int64), cache.shape[3]
    blocks = ragged.block_ids[ragged.block_starts[request] + entries // block_size]
    return cache[:, blocks, :, entries % block_size]


def slow_attention(qkv, heads, cache, ragged, spans, chosen=None):
    """Each real token's attention over its own path, or its `chosen` entries, in float64."""
    queries = (
        qkv[:, : heads.num_heads * heads.head_dim].double().unflatten(1, (heads.num_heads, -1))
    )
    group, rows = heads.num_heads // heads.num_kv_heads, []
    for request, span in enumerate(spans):
        for path in Span(*span).paths():
            seen = path[heads.first_position :][-heads.window :]  # -0 keeps all
            entries = read_entries(cache, ragged, request, chosen[len(rows)] if chosen else seen)
            entries = entries.double().repeat_interleave(group, dim=2)
            keys, values = entries[:, 0, :, : heads.head_dim], entries[:, -1, :, : heads.value_dim]
            scores = (keys * queries[len(rows)]).sum(2, keepdim=True) * heads.scale
            if heads.soft_cap:
                scores = heads.soft_cap * (scores / heads.soft_cap).tanh()
            if heads.sinks is not None:
                scores = torch.cat([scores, heads.sinks.view(1, -1, 1)])
            rows.append((scores.softmax(0)[: len(values)] * values).sum(0).flatten())
    return torch.stack(rows).float()
