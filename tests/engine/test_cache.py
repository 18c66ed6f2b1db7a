from specray import LLM, SamplingParams
from tests.support.scripted import all_free
from tests.support.tiny import greedy


def test_the_blocks_of_a_request_that_ended_mid_draft_serve_the_next(tiny, oracle):
    prompt = list(b"hello")
    whole = greedy(oracle, prompt, 14)
    for end in {whole.index(token) for token in whole[1:]}:
        llm = LLM(tiny, speculative_model=tiny, block_size=4, num_speculative_tokens=6)
        sampling = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
        (first,) = llm.generate(
            [prompt], sampling.model_copy(update={"stop_token_ids": [whole[end]]})
        )
        assert first.token_ids == whole[: end + 1]

        longer = prompt + first.token_ids + list(b" and more")
        (second,) = llm.generate([longer], sampling)
        assert second.usage.cached_tokens == (len(prompt) + end) // 4 * 4
        assert second.token_ids == greedy(oracle, longer, 30)


def test_six_requests_in_room_for_two_are_preempted_and_unharmed(tiny, tiny_draft):
    prompts = [list(range(i, i + 10)) for i in range(6)]
    sampling = SamplingParams(seed=3, max_tokens=38, ignore_eos=True, frequency_penalty=1)
    llm = LLM(
        tiny,
        speculative_model=tiny_draft,
        block_size=4,
        kv_cache_tokens=96,
        num_speculative_tokens=4,
    )
    answers = llm.generate(prompts, sampling)
    plain = LLM(tiny, proposers="none").generate(prompts, sampling)

    scheduler = llm._engine.scheduler
    assert scheduler.num_preemptions
    assert [each.token_ids for each in answers] == [each.token_ids for each in plain]
    assert all_free(scheduler.cache)


def test_a_block_is_found_only_after_its_own_prefix(tiny):
    llm = LLM(tiny, block_size=4)
    prompts = [b"aaaabbbb.", b"ccccbbbb.", b"aaaabbbb", b"aaaabbbb!"]
    answers = [llm.generate([list(each)], SamplingParams(max_tokens=1))[0] for each in prompts]
    assert [each.usage.cached_tokens for each in answers] == [0, 0, 4, 8]


def test_a_salt_keeps_prefixes_apart(tiny):
    llm, sampling = LLM(tiny, block_size=4), SamplingParams(max_tokens=1)
    answers = [
        llm.generate("aaaabbbb", sampling, cache_salt=salt)[0] for salt in ("a", "b", None, "a")
    ]
    assert [each.usage.cached_tokens for each in answers] == [0, 0, 0, 8]
