import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from specray_kernels import noise
from specray_kernels.reference import ReferenceOps

REFERENCE = ReferenceOps()
# temperature, top_k, top_p, min_p
SETTINGS = [
    (1.0, 0, 1.0, 0.0),
    (0.7, 1, 1.0, 0.0),
    (0.7, 40, 1.0, 0.0),
    (1.5, 0, 0.9, 0.0),
    (1.0, 0, 1e-9, 0.0),
    (1.0, 0, 1.0, 0.05),
    (1.0, 0, 1.0, 1.0),
    (2.0, 20, 0.8, 0.3),
    (0.3, 5000, 0.99, 0.0),
]


def columns(settings):
    temperature, top_k, top_p, min_p = map(torch.tensor, zip(*settings, strict=True))
    return temperature, top_k.int(), top_p, min_p


def truncated(ops, width):
    logits = torch.randn(len(SETTINGS), width, generator=torch.Generator().manual_seed(0)) * 3
    logits[:, 5] = -math.inf
    kept = logits.clone()
    ops.truncate(kept, *columns(SETTINGS))
    return logits, kept


def test_the_reference_keeps_what_transformers_keeps():
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    rows = zip(*truncated(REFERENCE, 1003), SETTINGS, strict=True)
    for row, result, (temperature, top_k, top_p, min_p) in rows:
        scores = row[None] / temperature
        warpers = TopKLogitsWarper(top_k or 9999), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)
        for warper in warpers:
            scores = warper(None, scores)
        assert torch.equal(result, row.where(scores[0].isfinite(), -math.inf))


@pytest.mark.parametrize("width", [1003, 5003])
def test_truncation_keeps_what_the_reference_keeps(ops, width):
    assert torch.equal(truncated(ops, width)[1], truncated(REFERENCE, width)[1])


def test_equal_logits_stay_together_and_greedy_rows_whole(ops):
    logits = torch.tensor([[2.0, 1.0, 1.0, 0.0]]).repeat(3, 1)
    ops.truncate(logits, *columns([(1.0, 2, 1.0, 0.0), (1.0, 0, 0.6, 0.0), (0.0, 1, 0.1, 0.9)]))
    assert logits.isfinite().sum(1).tolist() == [3, 3, 4]


def test_the_noise_is_splitmix64():
    # The generator's first outputs for seed 0, as its authors' code gives them.
    known = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert noise.derive_keys(np.zeros(3, np.int64), np.arange(3)).view(np.uint64).tolist() == known
    uniforms = noise.uniform(torch.tensor(0), torch.arange(3))
    assert_close(uniforms, torch.tensor([bits / 2**64 for bits in known]))


def test_tensors_derive_the_keys_that_arrays_do():
    keys, counters = torch.randint(-(2**63), 2**63 - 1, (50,)), torch.randint(2**31 - 1, (50,))
    expected = noise.derive_keys(keys.numpy(), counters.numpy())
    assert noise.derive_key_tensors(keys, counters.int()).tolist() == expected.tolist()


def test_the_extreme_bits_give_finite_noise():
    def key_for(bits):
        for shift, multiplier in zip((31, 27, 30), (*noise.MULTIPLIERS[::-1], 1), strict=True):
            bits = (bits ^ bits >> shift ^ bits >> 2 * shift) * pow(multiplier, -1, 2**64) % 2**64
        return (bits - noise.INCREMENT + 2**63) % 2**64 - 2**63

    keys, ids = torch.tensor([key_for(0), key_for(2**64 - 1)]), torch.tensor(0)
    assert noise.uniform(keys, ids).tolist() == [2.0**-63, 1 - 2.0**-24]
    assert noise.gumbel(keys, ids).isfinite().all()


@pytest.mark.parametrize(("width", "first_id"), [(3, 0), (1003, 77), (9000, 120_000)])
def test_sample_uses_the_reference_noise(ops, width, first_id):
    logits, keys = torch.randn(12, width) * 2, torch.randint(-(2**62), 2**62, (12,)) * 2
    logits[:, 1] = -math.inf
    temperature = torch.tensor([0.0, 0.5, 1.0, 3.0]).repeat(3)
    scores, ids = ops.sample(logits, temperature, keys, first_id)
    expected_scores, expected_ids = REFERENCE.sample(logits, temperature, keys, first_id)
    assert torch.equal(ids, expected_ids)
    assert_close(scores, expected_scores)


def test_the_lowest_id_wins_a_tie_and_a_broken_row_still_gives_a_valid_id(ops):
    logits = torch.zeros(3, 9000)
    logits[0, [7, 8, 8500]], logits[1], logits[2] = 1.0, -math.inf, math.nan
    _, ids = ops.sample(logits, torch.zeros(3), torch.zeros(3).long(), 0)
    assert ids[0] == 7
    assert ((ids >= 0) & (ids < 9000)).all()


@pytest.mark.parametrize(("width", "count"), [(5, 1), (1003, 8), (4200, 3)])
def test_rank_orders_tokens_by_their_noisy_logits(any_ops, width, count):
    logits, keys = torch.randn(4, width) * 2, torch.randint(-(2**62), 2**62, (4,)) * 2
    logits[:, -1] += 6  # so that the winners come from both ends of a row
    temperature = torch.tensor([0.0, 0.5, 1.0, 3.0])
    noisy = logits + temperature[:, None] * noise.gumbel(keys[:, None], torch.arange(width))
    scores, ids = any_ops.rank(logits.clone(), temperature, keys, count)
    assert_close(scores, noisy.topk(count).values)
    assert_close(ids, noisy.topk(count).indices.int())

    for place in range(min(count, 2)):
        best, winners = any_ops.sample(logits, temperature, keys, 0)
        assert torch.equal(winners, ids[:, place])
        assert torch.equal(best * temperature.where(temperature > 0, 1), scores[:, place])
        logits[range(4), winners] = -math.inf


def test_rank_breaks_ties_by_id_and_gives_valid_ids_when_tokens_run_out(any_ops):
    logits = torch.full((3, 4200), -math.inf)
    logits[0, [7, 8, 4100, 4101]], logits[0, 4199] = 1.0, 2.0
    logits[1, 4150], logits[2] = 1.0, math.nan
    scores, ids = any_ops.rank(logits, torch.tensor([0.0, 1.0, 0.0]), torch.zeros(3).long(), 4)
    assert ids[0].tolist() == [4199, 7, 8, 4100]
    assert ids[1, 0] == 4150
    assert scores[1, 1:].tolist() == [-math.inf] * 3
    assert ((ids >= 0) & (ids < 4200)).all()


def test_reject_leaves_the_draft_token_or_the_residual(ops):
    target, count = torch.tensor([0.5, 0.3, 0.2, 0.0]), 24
    temperature, keys = torch.full((count,), 2.0), torch.arange(count)
    logits = (target.log() * 2).repeat(count, 1)
    drafted = torch.tensor([2] * (count - 1) + [-1]).int()
    draft_ids = torch.tensor([2, 0, 1]).int().repeat(count, 1)
    draft_probs = torch.tensor([0.6, 0.2, 0.2]).repeat(count, 1)
    ops.reject(logits, temperature, keys, drafted, draft_ids, draft_probs)

    accepted = noise.uniform(keys, torch.tensor(0)) < 0.2 / 0.6
    assert 0 < accepted.sum() < count - 1
    expected = torch.tensor([0, 0, 1.0, 0]).where(
        accepted[:, None], torch.tensor([0.75, 0.25, 0, 0])
    )
    expected[-1] = target
    assert_close((logits / 2).softmax(1), expected)
