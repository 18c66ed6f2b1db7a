import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from specray_kernels import noise
from specray_kernels.reference import ReferenceOps
from tests.support.backends import OnDevice, triton_ops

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


@pytest.fixture
def gpu_ops(device):
    return OnDevice(triton_ops(device))


WIDE = 8199  # three blocks, and rows of each alignment
AWKWARD_ROWS = {
    "16 bits": lambda x: (3 * x).bfloat16().float(),
    "nearly flat": lambda x: x / 1000,
    "all equal": lambda x: x * 0 - 7,
    "one far above": lambda x: x.index_fill(0, torch.tensor(9), 100),
    "mostly masked": lambda x: x.where(x > 3, -math.inf),
    "falling": lambda x: 3 * x.sort(descending=True).values,
}


@pytest.mark.parametrize("kind", AWKWARD_ROWS)
def test_truncation_keeps_what_the_reference_keeps_whatever_the_bins(gpu_ops, kind):
    settings = [(1.0, 0, 0.8, 0.0), (30.0, 0, 0.3, 0.0), (2.0, 40, 0.9, 0.0), (9.0, 6000, 0.7, 0.0)]
    assert_truncates_as_the_reference(gpu_ops, AWKWARD_ROWS[kind](torch.randn(WIDE)), settings)


def intercept(monkeypatch, name, change):
    """`change` gets the logits and tallies meant for that kernel, and returns what it is to get."""
    from specray_kernels.gpu.sampling import truncation

    kernel = getattr(truncation, name)

    class Changed:
        def __getitem__(self, grid):
            return lambda *given, **options: kernel[grid](
                *change(*given[:2]), *given[2:], **options
            )

    monkeypatch.setattr(truncation, name, Changed())


def assert_truncates_as_the_reference(ops, row, settings):
    logits, expected = row.repeat(len(settings), 1), row.repeat(len(settings), 1)
    REFERENCE.truncate(expected, *columns(settings))
    ops.truncate(logits, *columns(settings))
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("spread", [1, 4])
def test_a_usual_cutoff_is_found_without_searching_the_whole_row(gpu_ops, monkeypatch, spread):
    intercept(monkeypatch, "_find_cutoffs", lambda logits, tallies: (logits * 0, tallies))
    settings = [(1.0, 0, 0.95, 0.0), (0.6, 50, 0.9, 0.0)]
    assert_truncates_as_the_reference(gpu_ops, spread * torch.randn(5003), settings)


@pytest.mark.parametrize("shift", [-1, 1])
def test_the_cutoff_is_exact_even_if_the_wrong_bin_is_chosen(gpu_ops, monkeypatch, shift):
    from specray_kernels.gpu.sampling.masses import BINS

    def shift_bins(logits, tallies):
        tallies[:, BINS.value + 1 : -1] = tallies[:, BINS.value :].roll(shift, 1)[:, 1:-1]
        return logits, tallies

    intercept(monkeypatch, "_copy_candidates", shift_bins)
    assert_truncates_as_the_reference(gpu_ops, torch.randn(1003), [(1.0, 0, 0.5, 0.0)])


def test_truncating_broken_rows_leaves_their_neighbours_alone(gpu_ops):
    logits = torch.randn(8, 1003)
    logits[1], logits[3], logits[5, 7], logits[6, 7] = math.nan, -math.inf, math.inf, math.nan
    on, off = (1.0, 0, 0.5, 0.0), (1.0, 0, 1.0, 0.0)
    result = logits.clone()
    gpu_ops.truncate(result, *columns([off, on, off, on, off, on, (1.0, 5, 0.5, 0.1), off]))
    assert torch.equal(result[[0, 2, 4, 7]], logits[[0, 2, 4, 7]])


def test_a_row_gives_the_same_bits_at_any_place_in_a_batch(gpu_ops):
    """Four copies of a row of odd width start at each alignment."""
    row = torch.randn(WIDE)
    row[[0, 4094, 4095, 4096, -1]] = 5.0  # these change blocks, or lie next to another row
    draft = torch.tensor(2).int(), torch.arange(5).int(), torch.full((5,), 0.2)

    def run(count):
        logits, keys = row.repeat(count, 1), torch.full((count,), 3)
        temperature, *cutoffs = columns([(0.9, 0, 0.95, 0.0)] * count)
        gpu_ops.truncate(logits, temperature, *cutoffs)
        ranked = gpu_ops.rank(logits, temperature * 0, keys, 6)
        gpu_ops.reject(logits, temperature, keys, *(torch.stack([x] * count) for x in draft))
        return logits, *ranked, *gpu_ops.sample(logits, temperature, keys, 0)

    alone = run(1)
    assert alone[2][0, :5].tolist() == [0, 4094, 4095, 4096, WIDE - 1]
    for single, batched in zip(alone, run(4), strict=True):
        assert torch.equal(batched, single.expand_as(batched))


def test_reject_leaves_the_references_residual_in_a_row_of_several_blocks(gpu_ops):
    logits = torch.randn(2, WIDE)
    logits[:, [1, 5000, -1]] = torch.tensor([-9.0, 7.0, 8.0])
    settings = torch.tensor([0.8, 1.5]), torch.arange(2), torch.ones(2).int()
    draft = torch.tensor([[1, 5000, WIDE - 1]] * 2).int(), torch.tensor([[0.9, 0.09, 0.01]] * 2)
    expected = logits.clone()
    REFERENCE.reject(expected, *settings, *draft)
    gpu_ops.reject(logits, *settings, *draft)
    assert_close(*((each / settings[0][:, None]).softmax(1) for each in (logits, expected)))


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
