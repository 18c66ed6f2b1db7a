"""How the Triton back end splits attention among programs, by the lengths on the device."""

from dataclasses import replace
from unittest import mock

import torch
from torch.testing import assert_close

from tests.support.attention import Span, make_batch, make_heads, slow_attention
from tests.support.backends import OnDevice, triton_ops

HEADS = make_heads(2, 1, 16)


def count_parts(device, spans, num_multiprocessors, heads=HEADS, num_empty=0, **options):
    """For each token, once its result has been checked. Empty requests follow the first one."""
    ops = triton_ops(device, **options)
    from specray_kernels.gpu import attention

    ops.chip = ops.chip._replace(num_multiprocessors=num_multiprocessors)
    qkv, cache, ragged = make_batch(heads, spans, 16)
    cache = torch.randn_like(cache)
    expected = slow_attention(qkv, heads, cache, ragged, spans)
    requests = [0, *[1] * num_empty, *range(1, len(spans))]
    ragged = replace(
        ragged,
        query_starts=ragged.query_starts[[*requests, -1]],
        context_lens=ragged.context_lens[requests],
        block_starts=ragged.block_starts[requests],
    )
    with mock.patch.object(attention, "merge_parts", wraps=attention.merge_parts) as merge:
        result = OnDevice(ops).attention(qkv, heads, cache, ragged)
    assert_close(result, expected, atol=2e-5, rtol=2e-5)
    _, part_sums, _, token_parts, *_ = merge.call_args.args
    assert token_parts.sum(1).max() <= len(part_sums)
    return token_parts[:, 1].tolist()


def test_batches_of_one_shape_are_split_by_their_contexts(device):
    """The budget is 8 programs, and a span has 128 entries."""
    assert count_parts(device, [Span(9, 1), Span(767, 1), Span(99, 1)], 2) == [0, 6, 0]
    assert count_parts(device, [Span(511, 1), Span(9, 1), Span(383, 1)], 2) == [4, 0, 3]


def test_a_window_is_split_by_its_own_length(device):
    assert count_parts(device, [Span(1000, 1)], 2, replace(HEADS, window=200)) == [2]


def test_a_prompt_with_tiles_for_all_programs_is_not_split(device):
    assert not any(count_parts(device, [Span(200, 97)], 1))


def test_a_request_is_found_behind_hundreds_of_others(device):
    assert count_parts(device, [Span(254, 2), Span(255, 1)], 1, num_empty=256) == [2, 2, 2]


def test_batch_invariant_stripes_come_round_again_in_a_long_context(device):
    """Two programs share 16 stripes. The window covers the last two, and then the first."""
    heads = replace(HEADS, window=400)
    assert count_parts(device, [Span(4200, 1)], 1, heads, batch_invariant=True) == [16]
