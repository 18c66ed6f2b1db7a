"""A toy recurrent mixer, which the product knows nothing of, is served like any other."""

import pytest

from specray import LLM, SamplingParams, SpeculationParams
from specray.protocol.drafts import Draft
from specray.protocol.jobs import Job, Speculation
from tests.support import recurrent
from tests.support.ranks import sharded_llm
from tests.support.scripted import all_free, overlapping
from tests.support.tiny import save_model

GREEDY = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
SMALL = {"block_size": 4, "max_num_batched_tokens": 24, "max_num_seqs": 4}
DRAFTS = {"proposers": "draft", "num_speculative_tokens": 3}
PROMPTS = [list(range(i, 7 * i + 5)) for i in range(5)]


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    recurrent.register(monkeypatch)


@pytest.fixture(scope="module", params=[True, False], ids=["hybrid", "recurrent only"])
def folder(request, tmp_path_factory):
    return recurrent.save_recurrent_model(tmp_path_factory.mktemp("toy"), hybrid=request.param)


def assert_greedy(folder, prompt, token_ids):
    logits = recurrent.recurrent_logits(folder, prompt + token_ids)
    assert token_ids == logits[len(prompt) - 1 : -1].argmax(1).tolist() != []


def check(llm, folder, prompts=PROMPTS, sampling=GREEDY):
    answers = llm.generate(prompts, sampling)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(folder, prompt, answer.token_ids)
    assert all_free(llm._engine.scheduler.cache)
    return answers


def count_drafts(answers):
    stats = [answer.speculation for answer in answers]
    return sum(each.drafted_tokens for each in stats), sum(each.accepted_tokens for each in stats)


def test_its_twin_drafts_and_is_always_accepted(folder):
    drafted, accepted = count_drafts(
        check(LLM(folder, speculative_model=folder, **SMALL, **DRAFTS), folder)
    )
    assert drafted == accepted > 30


def test_wrong_drafts_are_rolled_back_on_two_ranks(folder, tmp_path):
    with sharded_llm(2, folder, speculative_model=save_model(tmp_path), **SMALL, **DRAFTS) as llm:
        drafted, accepted = count_drafts(check(llm, folder))
    assert drafted > 10 * accepted


def test_partly_right_trees_are_cut_to_chains_in_overlapping_steps_through_graphs(folder):
    llm = overlapping(LLM(folder, **SMALL))
    (plain,) = llm.generate([PROMPTS[1]], GREEDY, SpeculationParams(enabled=False))
    whole, engine, outputs = PROMPTS[1] + plain.token_ids, llm._engine, []
    llm._target.runner.allocate(llm._target.runner.num_blocks, use_graphs=True)

    def propose(request, limit):
        """Three tokens are right and then one is wrong, beside a wrong first token."""
        start = len(request.token_ids)
        first, *rest = [*whole, 0, 0, 0][start : start + 3]
        nodes = [first, first ^ 1, *rest, 201]
        return Draft(request.seq_id, start, nodes, [0.99] * 5, "lookup", [-1, -1, 0, 2, 3])

    engine.speculator.selector.proposers["lookup"].propose = propose
    engine.add(Job("a", PROMPTS[1], 16, speculation=Speculation(("lookup",)), cache_salt="new"))
    while engine.has_work:
        outputs += engine.step()
    assert_greedy(folder, PROMPTS[1], [token for each in outputs for token in each.token_ids])
    assert any(0 < each.num_accepted < each.num_drafted for each in outputs)


def test_a_prefix_hit_is_as_long_as_the_last_snapshot_allows(folder):
    llm, prompt = LLM(folder, speculative_model=folder, **SMALL, **DRAFTS), list(range(50))
    turns = [
        (prompt, 0),
        ([*prompt, 9, 8, 7], 48),  # the last block boundary
        ([*prompt[:45], 9, 8, 7], 32),  # the last one before a generation prompt
        ([*prompt[:30], 9, 8, 7], 0),
    ]
    for tokens, num_cached in turns:
        (answer,) = check(llm, folder, [tokens])
        assert answer.usage.cached_tokens == num_cached


def test_where_prompts_branch_a_snapshot_is_kept_for_the_next(tmp_path):
    folder = recurrent.save_recurrent_model(tmp_path)
    llm, system = LLM(folder, **SMALL), list(range(22))
    answers = [check(llm, folder, [system + [last] * 40])[0] for last in (1, 2, 3)]
    assert [answer.usage.cached_tokens for answer in answers] == [0, 0, 20]


def test_preempted_requests_and_forked_choices_are_unharmed(tmp_path):
    folder = recurrent.save_recurrent_model(tmp_path)
    llm = LLM(folder, speculative_model=folder, kv_cache_tokens=60, **SMALL, **DRAFTS)
    check(llm, folder, sampling=GREEDY.model_copy(update={"max_tokens": 24}))
    assert llm._engine.scheduler.num_preemptions
    for choice in llm.generate([PROMPTS[1]], GREEDY.model_copy(update={"n": 3})):
        assert_greedy(folder, PROMPTS[1], choice.token_ids)


def test_a_choice_that_cannot_be_forked_scores_the_prompt_itself(folder):
    llm = overlapping(LLM(folder, block_size=4, max_num_seqs=1, max_num_batched_tokens=8))
    sampling = GREEDY.model_copy(update={"n": 2, "logprobs": 0})
    first, second = llm.generate([list(range(40))], sampling, echo=True)
    assert first.logprobs == second.logprobs
    assert_greedy(folder, list(range(40)), second.token_ids)
