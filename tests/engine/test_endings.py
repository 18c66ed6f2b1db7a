"""Answers that end inside an accepted draft."""

from dataclasses import replace

import pytest

from specray import LLM, SamplingParams, SpeculationParams
from specray.errors import InvalidRequestError
from tests.support.scripted import says, scripted_llm
from tests.support.tiny import END, EOS, OP, ST, greedy


def answer(folder, tokens, k=4, draft=None, **sampling):
    """With a perfect draft, unless another is given; checked against plain decoding."""
    llm = scripted_llm(folder, says(tokens), says(draft or tokens), num_speculative_tokens=k)
    params = SamplingParams(**{"max_tokens": 20, "logprobs": 1} | sampling)
    (drafted,) = llm.generate([[0]], params)
    (plain,) = llm.generate([[0]], params, SpeculationParams(enabled=False))
    assert replace(drafted, speculation=None) == replace(plain, speculation=None)
    return drafted


@pytest.mark.parametrize("eos", [EOS, END])
@pytest.mark.parametrize("position", range(7))
def test_nothing_follows_any_of_the_models_eos_ids(tiny, eos, position):
    result = answer(tiny, [*b"abcdefg"[:position], eos, *b"xyz"])
    assert (result.text, result.finish_reason) == ("abcdefg"[:position], "stop")
    assert result.token_ids == [*b"abcdefg"[:position], eos]


def test_a_rejected_eos_ends_nothing(tiny):
    assert answer(tiny, b"abcdef", draft=[*b"ab", EOS, *b"def"], max_tokens=6).text == "abcdef"


def test_ignore_eos_leaves_the_requests_own_stop_ids(tiny):
    result = answer(tiny, [*b"a", EOS, *b"bcd"], ignore_eos=True, stop_token_ids=[ord("c")])
    assert (result.text, result.token_ids) == ("ab", [*b"a", EOS, *b"bc"])


def test_a_stop_string_inside_one_step(tiny):
    result = answer(tiny, [*b"-a", ST, OP, *b"bc"], k=5, stop="STOP")
    assert (result.text, result.finish_reason) == ("-a", "stop")
    assert result.token_ids == [*b"-a", ST, OP]
    assert (result.usage.completion_tokens, result.speculation.target_steps) == (4, 2)


def test_a_stop_string_does_not_count_before_min_tokens(tiny):
    assert answer(tiny, b"a;b;c;d", stop=";", min_tokens=3).text == "a;b"


@pytest.mark.parametrize("stop", [{"stop": "c"}, {"stop_token_ids": [ord("c")]}])
@pytest.mark.parametrize(("limit", "reason"), [(5, "stop"), (3, "stop"), (2, "length")])
def test_the_first_of_stop_and_length_wins(tiny, stop, limit, reason):
    result = answer(tiny, b"abcdefg", k=6, max_tokens=limit, **stop)
    assert (result.text, result.finish_reason) == ("ab", reason)


@pytest.mark.parametrize("limit", range(1, 12))
def test_max_tokens_is_exact(tiny, limit):
    result = answer(tiny, b"abcdefghijklmnop", max_tokens=limit)
    assert (result.text, result.finish_reason) == ("abcdefghijklmnop"[:limit], "length")


def test_the_context_fills_exactly_and_a_full_prompt_is_refused(tiny, oracle):
    llm = LLM(
        tiny,
        speculative_model=tiny,
        max_model_len=64,
        kv_cache_tokens=64,
        num_speculative_tokens=16,
    )
    sampling = SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
    with pytest.raises(InvalidRequestError, match="64 tokens"):
        llm.generate([[1, 2], list(range(64))], sampling)
    for length in range(56, 64):
        prompt = list(range(length, 2 * length))
        (result,) = llm.generate([prompt], sampling)
        assert result.token_ids == greedy(oracle, prompt, 64 - length)
        assert result.finish_reason == "length"
