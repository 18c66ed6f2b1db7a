import pytest

from specray import SamplingParams, SpeculationParams
from tests.support.scripted import says, scripted_llm
from tests.support.tiny import EOS

A, B, C = b"ABC"
RULES = ["coupled", "rejection"]


def run(folder, logits, draft, rule="coupled", prompt=(0,), **sampling):
    llm = scripted_llm(folder, lambda context: logits, draft, acceptance=rule)
    params = SamplingParams(**{"temperature": 0, "max_tokens": 6} | sampling)
    (answer,) = llm.generate([list(prompt)], params)
    assert answer.speculation.drafted_tokens
    (plain,) = llm.generate([list(prompt)], params, SpeculationParams(enabled=False))
    assert plain.token_ids == answer.token_ids
    return answer


@pytest.mark.parametrize("rule", RULES)
def test_the_frequency_penalty_counts_the_draft_so_far(tiny, rule):
    answer = run(tiny, {A: 5, B: 2.5}, says([], then=A), rule, frequency_penalty=1)
    assert answer.text == "AAABAB"


def test_the_drafter_applies_the_penalties_too(tiny):
    answer = run(tiny, {A: 5, B: 2.5}, lambda context: {A: 5, B: 2.5}, frequency_penalty=1)
    assert answer.speculation.accepted_tokens == answer.speculation.drafted_tokens == 4


def test_the_presence_penalty_counts_once_and_spares_the_prompt(tiny):
    answer = run(tiny, {A: 5, B: 4.5, C: 4.2}, says([], then=B), prompt=[B], presence_penalty=1)
    assert answer.text == "ABCAAA"


def test_the_repetition_penalty_counts_the_prompt_and_respects_signs(tiny):
    draft, settings = says([], then=B), {"prompt": [A], "repetition_penalty": 2}
    assert run(tiny, {A: 4, B: 3, C: 2.5}, draft, **settings).text == "BCAAAA"
    assert run(tiny, {A: -1, B: -1.5, C: -1.8}, draft, **settings).text == "BCAAAA"


@pytest.mark.parametrize("rule", RULES)
def test_a_banned_token_never_appears_though_always_drafted(tiny, rule):
    settings = {"logit_bias": {A: -100}, "temperature": 1, "max_tokens": 50, "seed": 0}
    assert run(tiny, {A: 9, B: 0}, says([], then=A), rule, **settings).text == "B" * 50


@pytest.mark.parametrize("draft", [lambda context: {EOS: 9, A: 0}, says([], then=A)])
def test_min_tokens_come_before_an_eos_that_is_always_on_top(tiny, draft):
    answer = run(tiny, {EOS: 9, A: 0}, draft, min_tokens=6, max_tokens=20)
    assert (answer.token_ids, answer.finish_reason) == ([A] * 6 + [EOS], "stop")
