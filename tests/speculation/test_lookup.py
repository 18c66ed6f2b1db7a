from specray import SamplingParams
from specray.engine.request import Request
from specray.protocol.jobs import Job, Sampling, Speculation
from specray.speculation.proposers.lookup import LookupProposer
from tests.support.scripted import says, scripted_llm


def stats(folder, prompt, answer):
    llm = scripted_llm(folder, says(answer, after=len(prompt)), proposers=["lookup"])
    (result,) = llm.generate([list(prompt)], SamplingParams(max_tokens=len(answer)))
    assert result.text == answer.decode()
    return result.speculation.drafted_tokens, result.speculation.accepted_tokens


def test_a_passage_of_the_prompt_is_copied(tiny):
    assert stats(tiny, b"<abcdefghijklm>", b"abcdefghijkl") == (8, 8)


def test_the_longest_match_wins_over_the_latest(tiny):
    assert stats(tiny, b"1abcWXYZ 2xbcQRST ab", b"cWXYZ.") == (4, 4)


def test_a_repetition_is_continued_past_the_end_of_the_text(tiny):
    assert stats(tiny, b"abab", b"ababab") == (4, 4)


def test_new_text_gets_no_draft(tiny):
    assert stats(tiny, b"abc", b"defghij") == (0, 0)


def test_a_match_is_as_sure_as_its_part_in_the_answer_makes_it():
    markers, reply = list(range(100, 140)), list(range(20))

    def confidence(num_markers, num_generated):
        prompt = markers + reply + markers[-num_markers:]
        request = Request(Job("a", prompt, 50, Sampling(), Speculation()), 1000)
        request.append(reply[:num_generated])
        return LookupProposer().propose(request, 1).confidences[0]

    assert confidence(40, 1) == confidence(2, 1) < 0.5
    assert confidence(40, 15) > 0.8


def accepted(llm, prompt, **hints):
    (result,) = llm.generate([[prompt]], SamplingParams(max_tokens=12), **hints)
    return result.speculation.accepted_tokens


def alphabets(folder, **settings):
    """Prompt n is answered by the letters from the n-th on."""
    return scripted_llm(folder, lambda context: {context[0] + len(context): 0.0}, **settings)


def test_an_earlier_answer_is_found_but_only_under_its_salt(tiny):
    llm = alphabets(tiny)
    assert accepted(llm, 64, cache_salt="a") == 0
    assert accepted(llm, 64, cache_salt="b") == accepted(llm, 64) == 0
    assert accepted(llm, 64, cache_salt="a") == 8


def test_the_store_can_be_turned_off(tiny):
    llm = alphabets(tiny, lookup_store_tokens=0)
    assert accepted(llm, 64) == accepted(llm, 64) == 0


def test_the_store_forgets_the_oldest_answers(tiny):
    llm = alphabets(tiny, lookup_store_tokens=30)
    assert [accepted(llm, prompt) for prompt in (20, 40, 60, 40, 20)] == [0, 0, 0, 8, 0]
    store = llm._engine.speculator.selector.proposers["lookup"]._store
    assert len({id(tokens) for shard in store._shards for tokens, _ in shard.values()}) == 2
