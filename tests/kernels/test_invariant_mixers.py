"""With `batch_invariant`, the Triton mixers give a row the same bits wherever it is computed."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from specray_kernels import IndexerParams
from specray_kernels.reference import ReferenceOps
from tests.support.attention import (
    Span,
    make_batch,
    make_heads,
    make_rope,
    read_entries,
    stored_batch,
)
from tests.support.backends import OnDevice, triton_ops
from tests.support.delta_net import make_inputs, make_net, make_ragged, make_states, run_pass

BFLOAT16 = torch.bfloat16
# A span is 256 entries. The tree has nodes from an earlier pass, and forks across a span's end.
CROWD = [
    Span(253, 5, (-1, -1, 0, 1, 1, 3, 5)),
    Span(508, 7),  # a prompt's chunk
    Span(61, 5, (-1, 0, 1, 2)),  # a chain
]
ROWS = [2, 4, 11, 16]  # of the crowd's 17


def make_ops(device, batch_invariant, dtype=BFLOAT16, num_multiprocessors=1):
    ops = triton_ops(device, dtype, batch_invariant=batch_invariant)
    ops.chip = ops.chip._replace(num_multiprocessors=num_multiprocessors)
    return OnDevice(ops)


def decode_alone(cache, ragged, row):
    """A cache and a batch for one token of the crowd, as if plain decoding had taken its path."""
    request, path = [(i, path) for i, span in enumerate(CROWD) for path in span.paths()][row]
    block = read_entries(cache, ragged, request, path).permute(1, 2, 0, 3)[:, None]
    num_blocks = -(-len(path) // 16)
    blocks = torch.nn.functional.pad(block, (0, 0, 0, 16 * num_blocks - len(path)))
    _, _, alone = make_batch(make_heads(1, 1, 2), [(len(path) - 1, 1)], 16)
    alone = replace(alone, block_ids=torch.arange(num_blocks).int())
    return blocks.unflatten(3, (-1, 16))[:, 0].transpose(1, 2).contiguous(), alone


def attend(ops, queries, heads, cache, ragged, top_k):
    """With a `top_k`, a row of `queries` ends with the indexer's queries and weights."""
    selected = None
    if top_k:
        index_queries, weights = queries[:, -36:-4].clone(), queries[:, -4:].float().clone()
        indexer = IndexerParams(4, 8, top_k, 600, heads.first_position)
        selected = ops.select_keys(index_queries, weights, indexer, cache, ragged)
    return ops.attention(queries, heads, cache, ragged, selected)


def count_changed_rows(device, heads, top_k, dtype, batch_invariant):
    """The crowd has one program a tile, and a row alone has several."""
    _, cache, ragged = stored_batch(replace(heads, latent_dim=0), CROWD, 16, padding=1)
    cache = (cache[:1] if heads.latent_dim else cache).to(dtype)
    queries = torch.randn(18, heads.num_heads * heads.head_dim + 40).to(dtype)
    unsplit = make_ops(device, batch_invariant, dtype, num_multiprocessors=0)
    together = attend(unsplit, queries, heads, cache, ragged, top_k)
    expected = attend(ReferenceOps("cpu", dtype), queries, heads, cache, ragged, top_k)
    assert_close(together[:-1], expected[:-1], atol=0.03, rtol=0.03)
    ops, num_changed = make_ops(device, batch_invariant, dtype), 0
    for row in ROWS:
        alone = attend(ops, queries[row : row + 1], heads, *decode_alone(cache, ragged, row), top_k)
        num_changed += not torch.equal(alone[0], together[row])
    return num_changed


# Rounding to bfloat16 hides most changes in the order of a float32 sum, so some are in float32.
KINDS = {
    "grouped": (make_heads(4, 1, 128), 0, BFLOAT16),
    "window": (make_heads(4, 1, 64, 70, sinks=torch.arange(4.0), soft_cap=9.0), 0, torch.float32),
    "sparse latent": (make_heads(4, 1, 80, latent_dim=64, first_position=1), 258, torch.float32),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_attends_alike_alone_and_in_a_tree_a_chain_or_a_prompt(device, kind):
    assert count_changed_rows(device, *KINDS[kind], batch_invariant=True) == 0


def test_attention_depends_on_the_batch_without_the_option(device):
    assert count_changed_rows(device, *KINDS["grouped"], batch_invariant=False) > 0


@pytest.mark.parametrize("batch_invariant", [True, False])
def test_a_delta_net_rounds_a_prompt_as_its_pieces_only_with_the_option(device, batch_invariant):
    net, ops = make_net(1, 1, 16, 16), make_ops(device, batch_invariant)
    inputs, states = [x.to(BFLOAT16) for x in make_inputs(net, 67)], make_states(net, 2)
    states[1] = states[0]
    whole = run_pass(ops, net, inputs, states, make_ragged([67], [0]), [67])
    pieces = []
    for start, num_run, num_kept in [(0, 1, 1), (1, 5, 2), (3, 64, 64)]:
        piece, ragged = [x[start : start + num_run] for x in inputs], make_ragged([num_run], [1])
        pieces.append(run_pass(ops, net, piece, states, ragged, [num_kept])[:num_kept])
    assert_close(whole, torch.cat(pieces), atol=0.1, rtol=0.1)
    assert torch.equal(whole, torch.cat(pieces)) == batch_invariant
    assert torch.equal(*states) == batch_invariant


def test_norms_and_rope_treat_a_row_alike_alone_and_in_a_crowd(device):
    ops, heads, rope = make_ops(device, True), make_heads(3, 1, 64), make_rope(64, True, True)
    x, cache, ragged = make_batch(heads, [(0, 3), (20, 2)], 16)
    x, weight, results = x.to(BFLOAT16), torch.randn(x.shape[1]), []
    for rows in (slice(None), slice(4, 5)):
        own = replace(ragged, positions=ragged.positions[rows], slots=ragged.slots[rows])
        qkv, stored = ops.add_rms_norm(x[rows], x[rows] / 3, weight, 1e-5), cache.to(BFLOAT16)
        ops.rope_store(qkv, heads, rope, stored, own)
        results.append((qkv[-1], read_entries(stored, ragged, 1, [21])))
    assert_close(*results, atol=0, rtol=0)
