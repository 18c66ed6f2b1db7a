"""A family that only the tests define, whose mixer has a recurrent state."""

import pytest
import torch
from torch.testing import assert_close

from specray.errors import ConfigError
from specray.models.base import RecurrentBuffers
from tests.support.logits import (
    Chunk,
    all_logits,
    allocate,
    load_model,
    make_pass,
    on_thread_ranks,
    tiny_spec,
)
from tests.support.recurrent import recurrent_logits, register, save_recurrent_model
from tests.support.tiny import VOCAB_SIZE

TEXTS = torch.randint(VOCAB_SIZE, (2, 32), generator=torch.Generator().manual_seed(0)).tolist()


@pytest.fixture(scope="module", params=[True, False], ids=["hybrid", "recurrent only"])
def folder(request, tmp_path_factory):
    return save_recurrent_model(tmp_path_factory.mktemp("recurrent"), hybrid=request.param)


@pytest.fixture
def spec(folder, monkeypatch):
    register(monkeypatch)
    return tiny_spec(folder)


def run(model, caches, chunks, num_kept, padding=0, rows=None):
    """One pass and its commit. Returns the logits of the tokens that are no padding."""
    token_ids, raggeds = make_pass(model.cache_specs, chunks, padding)
    logits = model.logits(model.forward(token_ids, caches, raggeds, rows=rows).normed)
    model.commit(caches, raggeds, torch.tensor(num_kept + [0] * padding, dtype=torch.int32))
    return logits[: len(token_ids) - padding]


def test_the_family_is_refused_unless_it_is_registered(folder):
    with pytest.raises(ConfigError, match="ToyRecurrentForCausalLM"):
        tiny_spec(folder)


@pytest.mark.parametrize("size", [1, 2])
def test_chunks_match_the_oracle_on_one_and_two_ranks(spec, size):
    for logits in on_thread_ranks(size, lambda rank: all_logits(load_model(spec, rank), TEXTS[0])):
        assert_close(logits, recurrent_logits(spec.name, TEXTS[0]), atol=1e-4, rtol=0)


def test_a_pass_leaves_the_states_alone_and_they_matter_to_its_logits(spec):
    model = load_model(spec)
    caches = allocate(model.cache_specs)
    states = [cache.states for cache in caches if isinstance(cache, RecurrentBuffers)]
    run(model, caches, [Chunk(TEXTS[0][:9], 0)], [9])
    before = [each.clone() for each in states]
    logits = run(model, caches, [Chunk(TEXTS[0][9:12], 9)], [0])
    assert_close(states, before, atol=0, rtol=0)
    for each in states:
        each.zero_()
    assert (run(model, caches, [Chunk(TEXTS[0][9:12], 9)], [0]) - logits).abs().mean() > 0.5


@pytest.mark.parametrize("padding", [0, 3])
def test_rejected_drafts_in_a_batch_leave_the_bits_of_plain_decoding(spec, padding):
    model = load_model(spec)
    plain = []
    for text in TEXTS:
        caches = allocate(model.cache_specs)
        plain.append([run(model, caches, [Chunk([x], at)], [1])[0] for at, x in enumerate(text)])

    caches, starts = allocate(model.cache_specs), [9, 4]
    prompts = [Chunk(TEXTS[i][: starts[i]], 0, i) for i in (0, 1)]
    run(model, caches, prompts, starts, padding, rows=torch.empty(0, dtype=torch.int32))
    for num_kept in ([1, 4], [3, 1], [4, 2], [2, 2], [1, 1]):
        right = [TEXTS[i][starts[i] :][: num_kept[i]] for i in (0, 1)]
        chunks = [Chunk([*right[i], 7, 8, 9][:4], starts[i], i) for i in (0, 1)]
        logits = run(model, caches, chunks, num_kept, padding).split(4)
        for i, count in enumerate(num_kept):
            assert torch.equal(logits[i][:count], torch.stack(plain[i][starts[i] :][:count]))
        starts = [start + count for start, count in zip(starts, num_kept, strict=True)]
