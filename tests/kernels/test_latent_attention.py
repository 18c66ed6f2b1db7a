"""Attention over a latent cache: dense, and over the entries that an indexer selects."""

import pytest
import torch
from torch.testing import assert_close

from specray_kernels import IndexerParams
from specray_kernels.reference import ReferenceOps
from tests.support.attention import (
    Span,
    make_heads,
    random_spans,
    read_entries,
    slow_attention,
    stored_batch,
)

CLOSE = {"atol": 2e-5, "rtol": 2e-5}
SPANS = [Span(0, 12, (-1, -1, 0, 1, 1)), Span(300, 4, (-1, -1, 1)), Span(40, 1)]
INDEX_DIM = 16


def make_latent_batch(num_heads, latent_dim, rope_dim, spans, first_position=0):
    """The cache's rows end with an indexer's key."""
    dim = latent_dim + rope_dim
    _, cache, ragged = stored_batch(make_heads(1, 1, dim + INDEX_DIM), spans, 8, padding=1)
    heads = make_heads(num_heads, 1, dim, latent_dim=latent_dim, first_position=first_position)
    return torch.randn(len(ragged.slots), num_heads * dim), heads, cache[:1].clone(), ragged


def make_indexer(num_tokens, top_k, first_position):
    indexer = IndexerParams(3, INDEX_DIM, top_k, 400, first_position)
    return torch.randn(num_tokens, 3 * INDEX_DIM), torch.randn(num_tokens, 3), indexer


def choose_slowly(queries, weights, indexer, cache, ragged):
    """For each real token: its best entries, and their slots. ReLU makes many scores tie at 0."""
    chosen, slots = [], []
    for request, span in enumerate(SPANS):
        for path in span.paths():
            token, seen = len(chosen), path[indexer.first_position :]
            keys = read_entries(cache, ragged, request, seen)[:, 0, 0, -INDEX_DIM:].double()
            products = (keys @ queries[token].view(-1, INDEX_DIM).double().T).relu()
            scores = dict(zip(seen, (products @ weights[token].double()).tolist(), strict=True))
            chosen.append(sorted(sorted(seen, key=lambda x: -scores[x])[: indexer.top_k]))
            blocks = ragged.block_ids[ragged.block_starts[request] :].tolist()
            own = [blocks[entry // 8] * 8 + entry % 8 for entry in chosen[-1]]
            slots.append(own + [-1] * (indexer.top_k - len(own)))
    return chosen, slots


@pytest.mark.parametrize(("shape", "first_position"), [((3, 24, 6), 1), ((20, 512, 64), 0)])
def test_values_are_the_start_of_the_keys(any_ops, shape, first_position):
    spans = random_spans() if first_position else SPANS
    queries, heads, cache, ragged = make_latent_batch(*shape, spans, first_position)
    expected = slow_attention(queries, heads, cache, ragged, spans)
    assert_close(any_ops.attention(queries, heads, cache, ragged)[:-1], expected, **CLOSE)


@pytest.mark.parametrize(("top_k", "first_position"), [(5, 1), (150, 0), (400, 0)])
def test_the_indexer_selects_the_best_of_a_tokens_own_path(any_ops, top_k, first_position):
    _, _, cache, ragged = make_latent_batch(3, 24, 6, SPANS)
    arguments = *make_indexer(len(ragged.slots), top_k, first_position), cache, ragged
    assert any_ops.select_keys(*arguments)[:-1].tolist() == choose_slowly(*arguments)[1]


@pytest.mark.parametrize(("top_k", "first_position"), [(5, 1), (150, 0)])
def test_a_token_attends_only_to_its_selected_entries(any_ops, top_k, first_position):
    queries, heads, cache, ragged = make_latent_batch(3, 24, 6, SPANS, first_position)
    arguments = *make_indexer(len(queries), top_k, first_position), cache, ragged
    selected = ReferenceOps().select_keys(*arguments)
    expected = slow_attention(queries, heads, cache, ragged, SPANS, choose_slowly(*arguments)[0])
    assert_close(any_ops.attention(queries, heads, cache, ragged, selected)[:-1], expected, **CLOSE)
