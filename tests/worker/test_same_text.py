"""One seed gives one text, whatever the batch, the drafts and the ranks."""

import pytest
import torch

from specray import LLM, SamplingParams, SpeculationParams
from tests.support.ranks import sharded_llm
from tests.support.tiny import VOCAB_SIZE, greedy

PLAIN = SpeculationParams(enabled=False)
PROMPT = list(b"abcabcabcabcab")
COMMON = {"seed": 7, "max_tokens": 40, "ignore_eos": True}
SETTINGS = [
    SamplingParams(temperature=0, **COMMON),
    SamplingParams(temperature=0.8, **COMMON),
    SamplingParams(top_k=9, top_p=0.9, **COMMON),
    SamplingParams(top_p=0.8, min_p=0.02, **COMMON),
    SamplingParams(temperature=0.3, min_p=0.1, logit_bias={3: 2, 200: 3}, **COMMON),
    SamplingParams(temperature=0.5, frequency_penalty=0.5, repetition_penalty=1.2, **COMMON),
]


@pytest.fixture(scope="module")
def llm(tiny, tiny_draft):
    return LLM(tiny, speculative_model=tiny_draft, max_num_batched_tokens=48, block_size=4)


def test_greedy_tokens_are_transformers(llm, oracle):
    (answer,) = llm.generate([PROMPT], SETTINGS[0], SpeculationParams(num_tokens=4))
    assert answer.token_ids == greedy(oracle, PROMPT, 40)
    assert 0 < answer.speculation.accepted_tokens < answer.speculation.drafted_tokens


@pytest.mark.parametrize("sampling", SETTINGS)
def test_alone_or_among_seven_others_with_any_drafts(llm, sampling):
    (plain,) = llm.generate([PROMPT], sampling, PLAIN)
    others = [list(range(i, 9 * i + 1)) for i in range(1, 8)]
    for proposers in (["draft"], ["lookup"], ["draft", "lookup"]):
        for k in (1, 3, 8, "auto"):
            speculation = SpeculationParams(proposers=proposers, num_tokens=k)
            params = [*SETTINGS, SamplingParams(max_tokens=9), sampling]
            assert (
                llm.generate([*others, PROMPT], params, speculation)[7].token_ids == plain.token_ids
            )


@pytest.mark.parametrize("size", [2, 3])
def test_on_several_ranks(llm, tiny, tiny_draft, size):
    settings = {"speculative_model": tiny_draft, "num_speculative_tokens": 3}
    with sharded_llm(size, tiny, **settings) as sharded:
        for batch in [*([each] for each in SETTINGS), SETTINGS]:
            prompts = [PROMPT] * len(batch)
            expected = [each.token_ids for each in llm.generate(prompts, batch, PLAIN)]
            assert [each.token_ids for each in sharded.generate(prompts, batch)] == expected


def test_twenty_unseeded_requests_all_differ(llm):
    sampling = SamplingParams(max_tokens=20, ignore_eos=True)
    assert len({tuple(llm.generate([PROMPT], sampling)[0].token_ids) for _ in range(20)}) == 20


def test_seeded_choices_differ_from_each_other_and_repeat(llm):
    sampling = SamplingParams(n=3, **COMMON)
    first, again = ([each.token_ids for each in llm.generate([PROMPT], sampling)] for _ in range(2))
    assert first == again
    assert len(set(map(tuple, first))) == 3


def test_logprobs_are_the_targets_for_accepted_corrected_and_bonus_tokens(llm, oracle):
    sampling = SamplingParams(temperature=0.7, top_k=20, logprobs=3, presence_penalty=1, **COMMON)
    (answer,) = llm.generate([PROMPT], sampling, SpeculationParams(num_tokens=1))
    stats = answer.speculation
    assert 0 < stats.accepted_tokens < stats.drafted_tokens  # so all three occur
    assert answer.logprobs == llm.generate([PROMPT], sampling, PLAIN)[0].logprobs

    logits = oracle(torch.tensor([PROMPT + answer.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    for entry, row in zip(answer.logprobs, logits[:, :VOCAB_SIZE].log_softmax(1), strict=True):
        assert entry.logprob == pytest.approx(float(row[entry.token_id]), abs=1e-4)
        assert [each.token_id for each in entry.top] == row.topk(3).indices.tolist()
