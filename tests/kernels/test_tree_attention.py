"""Attention of a draft's nodes, each of which sees its own path."""

import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.support.attention import (
    Span,
    make_batch,
    make_heads,
    random_parents,
    random_spans,
    read_entries,
    slow_attention,
    stored_batch,
)

CLOSE = {"atol": 2e-5, "rtol": 2e-5}


@pytest.mark.parametrize(
    ("window", "first_position", "block_size"), [(0, 0, 16), (3, 0, 4), (35, 1, 5), (0, 6, 1)]
)
def test_a_node_sees_its_context_and_ancestors_within_the_window(
    any_ops, window, first_position, block_size
):
    heads = replace(make_heads(2, 1, 16, window), first_position=first_position)
    qkv, cache, ragged = stored_batch(heads, spans := random_spans(), block_size, padding=1)
    expected = slow_attention(qkv, heads, cache, ragged, spans)
    assert_close(any_ops.attention(qkv, heads, cache, ragged)[:-1], expected, **CLOSE)


@pytest.mark.parametrize("num_cached", [290, 90], ids=["split", "whole"])
@pytest.mark.parametrize("feature", ["scale", "soft cap", "sinks"])
def test_scores_may_be_scaled_or_capped_and_share_their_softmax_with_sinks(
    any_ops, feature, num_cached
):
    settings = {
        "scale": {"scale": 0.6},
        "soft cap": {"soft_cap": 0.8},
        "sinks": {"sinks": torch.tensor([-3.0, 0, 4, 60])},
    }
    heads, spans = make_heads(4, 2, 16, **settings[feature]), [Span(num_cached, 4, (-1, -1, 1))]
    qkv, cache, ragged = stored_batch(heads, spans, 16)
    queries = qkv[:, :64].contiguous()
    expected = slow_attention(queries, heads, cache, ragged, spans)
    assert_close(any_ops.attention(queries, heads, cache, ragged), expected, **CLOSE)


def test_a_draft_may_straddle_two_parts_of_a_split_context(any_ops):
    heads, spans = make_heads(2, 1, 16), [Span(119, 21, random_parents(random.Random(0), 20))]
    qkv, cache, ragged = stored_batch(heads, spans, 16)
    expected = slow_attention(qkv, heads, cache, ragged, spans)
    assert_close(any_ops.attention(qkv, heads, cache, ragged), expected, **CLOSE)


@pytest.mark.parametrize("position", [260, 0], ids=["split", "whole"])
def test_a_token_before_the_first_position_gets_zeros(any_ops, position):
    heads = replace(make_heads(2, 1, 16), first_position=position + 1)
    qkv, cache, ragged = stored_batch(heads, [Span(position, 1)], 4)
    assert not any_ops.attention(qkv, heads, cache, ragged)[0].any()


def test_other_nodes_do_not_change_one_bit_of_a_nodes_output(any_ops):
    heads = make_heads(2, 1, 16)
    qkv, cache, ragged = stored_batch(heads, [Span(9, 6, (-1, -1, 0, 1, 1))], 4)
    before = any_ops.attention(qkv, heads, cache, ragged)
    others = ragged.slots[[1, 3, 4]]
    cache[:, others // 4, :, others % 4] = 1e30
    on_path = [0, 2, 5]
    assert torch.equal(any_ops.attention(qkv, heads, cache, ragged)[on_path], before[on_path])


@pytest.mark.parametrize(
    ("shape", "first_position"),
    [((6, 2, 64), 0), ((2, 1, 128, 35), 1), ((4, 4, 12, 3), 0), ((3, 1, 100, 11), 6)],
)
def test_a_node_gets_the_bits_that_plain_decoding_of_its_path_gives(cpu_ops, shape, first_position):
    heads = replace(make_heads(*shape), first_position=first_position)
    qkv, cache, ragged = stored_batch(heads, spans := random_spans(), 8)
    together = cpu_ops.attention(qkv, heads, cache, ragged)

    paths = [(request, path) for request, span in enumerate(spans) for path in span.paths()]
    _, _, plain = make_batch(heads, [(0, 1)], 1)
    for token, (request, path) in enumerate(paths):
        # One block that holds the path in order.
        block = read_entries(cache, ragged, request, path).permute(1, 2, 0, 3)[:, None].contiguous()
        length = torch.tensor([len(path)]).int()
        alone = replace(plain, positions=length - 1, context_lens=length, block_ids=0 * length)
        result = cpu_ops.attention(qkv[token : token + 1], heads, block, alone)
        assert torch.equal(result[0], together[token])
