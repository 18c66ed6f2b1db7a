import pytest

from specray import LLM, SamplingParams, SpeculationParams
from tests.support.costs import roofline
from tests.support.scripted import all_free, draft_model_of, drafter_of, drafting_ahead

PROMPTS = [list(b"The quick brown fox"), list(b"jumps over")]


def ahead(target, draft, costs=None, **settings):
    llm = LLM(target, speculative_model=draft, proposers="draft", block_size=4, **settings)
    llm._engine.speculator.planner.costs = costs or roofline(ridge=64)
    return drafting_ahead(llm)


def sampled(temperature, **more):
    return SamplingParams(temperature=temperature, seed=2, max_tokens=90, ignore_eos=True, **more)


@pytest.mark.parametrize("sampling", [sampled(0), sampled(1, top_p=0.9, frequency_penalty=0.5)])
def test_a_twin_hits_every_time_and_every_prepared_draft_is_accepted(tiny, sampling):
    llm = ahead(tiny, tiny, num_speculative_tokens=3)
    stats = llm.generate(PROMPTS[:1], sampling)[0].speculation
    assert stats.accepted_tokens == stats.drafted_tokens > 60
    assert draft_model_of(llm).num_hits > 15
    assert draft_model_of(llm).num_misses == 0


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_hits_and_misses_give_the_drafts_that_would_have_been_made_anyway(
    tiny, tiny_draft, temperature
):
    llm = ahead(tiny, tiny_draft, num_speculative_tokens=3)
    in_turn = LLM(tiny, speculative_model=tiny_draft, proposers="draft", num_speculative_tokens=3)
    sampling = sampled(temperature, repetition_penalty=1.2)
    assert llm.generate(PROMPTS, sampling) == in_turn.generate(PROMPTS, sampling)
    assert draft_model_of(llm).num_hits > 20
    assert draft_model_of(llm).num_misses > 5
    assert all_free(drafter_of(llm).cache)


def test_under_auto_the_text_is_plain_decodings(tiny, tiny_draft):
    llm = ahead(tiny, tiny_draft)
    drafted, plain = (
        llm.generate(PROMPTS, sampled(0.8), SpeculationParams(enabled=on)) for on in (True, False)
    )
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    assert draft_model_of(llm).num_hits


def test_nothing_is_drafted_ahead_that_would_outlast_the_verification(tiny):
    llm = ahead(tiny, tiny, roofline(draft_share=0.5), num_speculative_tokens=3)
    llm.generate(PROMPTS, sampled(0))
    assert draft_model_of(llm).num_hits == draft_model_of(llm).num_misses == 0
