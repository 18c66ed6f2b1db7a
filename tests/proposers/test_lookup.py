from specray import SamplingParams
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
