"""Stop strings and special tokens in an answer."""

import pytest

from specray import SamplingParams
from tests.support.replies import Replies, save_chat_model
from tests.support.tiny import TEMPLATE


@pytest.fixture(scope="module")
def answer(tmp_path_factory):
    special = ["<|note|>", "<|other|>", "<think>", "</think>"]
    folder = save_chat_model(tmp_path_factory.mktemp("model"), "{#<think>#}" + TEMPLATE, special)
    replies = Replies()
    llm = replies.build(folder)

    def run(reply, sampling=None, begun=None, **options):
        replies.queue.append(reply)
        sampling = SamplingParams(temperature=0, **sampling or {})
        chat = [{"role": "user", "content": "hi"}]
        chat += [{"role": "assistant", "content": begun}] * bool(begun)
        return llm.generate(chat, sampling, continue_final_message=bool(begun), **options)[0]

    return run


@pytest.mark.parametrize(
    ("stop", "text", "num_tokens"),
    [
        ("<|note|>", "a", 2),
        ("b<|note|>", "a", 5),
        ("<|note|>c", "ab", 6),
        ("<|note|>x", "abc", 7),
        ("bc", "a", 6),
    ],
)
def test_a_stop_string_may_name_a_special_token(answer, stop, text, num_tokens):
    result = answer("a<|note|><|other|>b<|note|>c", {"stop": stop})
    assert (result.text, result.usage.completion_tokens) == (text, num_tokens)


def test_a_stop_string_ends_the_reasoning_only_if_it_names_markup(answer):
    reply = "<think>a b</think>c b d"
    results = [answer(reply, {"stop": stop}) for stop in ("b", "</think>")]
    assert [(each.reasoning, each.text) for each in results] == [("a b", "c "), ("a b", "")]
    assert [each.usage.reasoning_tokens for each in results] == [5, 5]


@pytest.mark.parametrize(
    ("sampling", "options", "text"),
    [
        ({}, {"skip_special_tokens": False}, "a<|note|>bc"),
        ({}, {"skip_special_tokens": False, "include_stop_str_in_output": True}, "a<|note|>bc</s>"),
        ({"stop": "b"}, {"include_stop_str_in_output": True}, "ab"),
        ({"stop": "<|note|>"}, {"include_stop_str_in_output": True}, "a<|note|>"),
        ({"stop_token_ids": [ord("b")]}, {"include_stop_str_in_output": True}, "ab"),
        ({"stop_token_ids": [ord("b")]}, {}, "a"),
    ],
)
def test_special_tokens_and_stops_are_shown_if_asked(answer, sampling, options, text):
    assert answer("a<|note|>bc", sampling, **options).text == text


@pytest.mark.parametrize(
    ("begun", "expected"), [("<think>So", (" a", "b")), ("<think></think>So", ("", " a</think>b"))]
)
def test_a_continued_message_goes_on_in_its_reasoning_or_its_content(answer, begun, expected):
    result = answer(" a</think>b", begun=begun)
    assert (result.reasoning, result.text) == expected
