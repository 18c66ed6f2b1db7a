"""Whose prompt is computed when, and how often."""

import pytest

from specray import LLM, SamplingParams
from specray.protocol.jobs import Job
from tests.support.scripted import all_free, always, record_plans, scripted_llm
from tests.support.tiny import save_model


def engine_for(folder, **settings):
    settings = {"proposers": "none", "max_num_batched_tokens": 16, "max_num_seqs": 8} | settings
    return scripted_llm(folder, always([1.0]), block_size=4, **settings)._engine


def finished(engine):
    return {output.id for output in engine.step() if output.finish_reason}


def test_a_short_prompt_passes_a_long_one(tiny):
    engine = engine_for(tiny)
    engine.add(Job("long", [1] * 400, 1))
    engine.add(Job("next long", [2] * 400, 1))
    engine.step()
    engine.add(Job("short", [3] * 4, 1))
    assert finished(engine) == {"short"}


def test_a_long_prompt_that_is_mostly_cached_counts_as_short(tiny):
    engine = engine_for(tiny)
    engine.add(Job("first turn", [1] * 300, 1))
    while engine.has_work:
        engine.step()
    engine.add(Job("long", [2] * 400, 1))
    engine.add(Job("second turn", [1] * 305, 1))
    assert finished(engine) == {"second turn"}


@pytest.mark.parametrize("kv_cache_tokens", [512, 404], ids=["running", "waiting for memory"])
def test_a_stream_of_short_prompts_does_not_starve_a_long_one(tiny, kv_cache_tokens):
    engine, done = engine_for(tiny, kv_cache_tokens=kv_cache_tokens), []
    engine.add(Job("holds memory", [3] * 6, 9))
    engine.step()
    engine.add(Job("long", [1] * 400, 1))
    # With half of each step's 16 tokens, less the decoding ones, it needs about 60 steps.
    for step in range(80):
        for name in "ab":
            engine.add(Job(f"{name}{step}", [step + 4, ord(name), 5, 6], 2))
        done += finished(engine)
    assert "long" in done
    assert done.index("long") >= 5


def count_prompt_tokens(plans):
    return sum(c.num_tokens for plan, _ in plans for c in plan.chunks if c.num_tokens > 1)


@pytest.mark.parametrize("length", [3, 17, 18, 41])
@pytest.mark.parametrize("window", [None, 6])
def test_choices_share_one_prefill_and_say_what_each_would_alone(tmp_path, length, window):
    folder = save_model(tmp_path, "mistral", sliding_window=window)
    llm = LLM(folder, proposers="none", block_size=4, max_num_batched_tokens=32)
    prompt = list(range(length))
    sampling = SamplingParams(n=5, seed=1, max_tokens=9, ignore_eos=True, logprobs=1)
    plans = record_plans(llm)
    together = llm.generate([prompt], sampling, echo=True)
    assert count_prompt_tokens(plans) == length - 1
    assert all_free(llm._engine.scheduler.cache)

    llm._engine.scheduler.prefills.join = lambda request: False
    assert llm.generate([prompt], sampling, echo=True) == together
    assert count_prompt_tokens(plans) > 5 * length
    assert len({tuple(each.token_ids) for each in together}) == 5


def test_more_choices_than_the_batch_holds_take_turns_through_the_prefix_cache(tiny):
    llm = LLM(tiny, proposers="none", block_size=4, max_num_seqs=3)
    plans, sampling = record_plans(llm), SamplingParams(n=9, seed=1, max_tokens=5, ignore_eos=True)
    answers = llm.generate([list(range(43))], sampling)
    assert count_prompt_tokens(plans) == 42 + 2 + 2
    roomy = LLM(tiny, proposers="none").generate([list(range(43))], sampling)
    assert [each.token_ids for each in answers] == [each.token_ids for each in roomy]
