"""The Triton indexer where its paths differ: long rows, ties, trees, and several slabs."""

import pytest
import torch

from specray_kernels import IndexerParams
from specray_kernels.reference import ReferenceOps
from tests.support.attention import Span, make_heads, stored_batch
from tests.support.backends import OnDevice, triton_ops

SPANS = [
    Span(600, 3, (-1, -1, 0, 1, 1, 2)),  # a tree, some of whose nodes are from earlier passes
    Span(19, 4),  # crosses `top_k`
    Span(126, 4, (-1, -1, 0, 1)),  # forks at the end of a tile
]


@pytest.mark.parametrize(("num_heads", "share", "first_position"), [(64, 1, 1), (3, 0.02, 0)])
def test_the_selection_is_exact_however_many_scores_tie(
    device, monkeypatch, num_heads, share, first_position
):
    """Small integers make scores exact. All keys but a `share` are 0, and so tie."""

    def draw(*shape):
        return torch.randint(-2, 3, shape).half()

    ops, indexer = triton_ops(device), IndexerParams(num_heads, 16, 20, 640, first_position)
    monkeypatch.setattr("specray_kernels.gpu.indexer._MAX_SCORES", 4000)  # slabs of 5 tokens
    monkeypatch.setattr("specray_kernels.gpu.indexer.scores._NUM_PROGRAMS", 10)
    _, cache, ragged = stored_batch(make_heads(1, 1, 24), SPANS, 8, padding=1)
    keys = draw(*cache[:1].shape) * (torch.rand_like(cache[:1, ..., :1]) < share)
    cache = keys.masked_fill(cache[:1].isnan(), torch.nan)
    queries, weights = draw(12, num_heads * 16), draw(12, num_heads).float()
    arguments = queries, weights, indexer, cache, ragged
    expected = ReferenceOps().select_keys(*arguments)
    assert OnDevice(ops).select_keys(*arguments).tolist() == expected.tolist()
