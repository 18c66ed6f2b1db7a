"""Agents' conversations go through real chat templates. $CHAT_TEMPLATES names their folder."""

import json
import os
import re
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specray.api.tokenizer import Tokenizer
from tests.support.conversations import WEATHER, Prompter, assistant, call, result, system, user

FOLDER = os.environ.get("CHAT_TEMPLATES")
pytestmark = pytest.mark.skipif(not FOLDER, reason="needs CHAT_TEMPLATES, a folder with templates")
NAMES = sorted(path.stem for path in Path(FOLDER).glob("*.jinja")) if FOLDER else []
every_template = pytest.mark.parametrize("name", NAMES)

LEVEL = {"type": "integer", "enum": [1, 2], "default": 1}
TOOLS = [
    WEATHER,
    {"function": {"name": "clock_time"}},
    {"function": {"name": "set_level", "parameters": {"properties": {"level": LEVEL}}}},
]


@pytest.fixture(scope="module")
def prompter(tiny):
    tokenizer = Tokenizer(Path(tiny))
    return cache(lambda name: Prompter(tokenizer, read(name)))


def read(name):
    return Path(FOLDER, f"{name}.jinja").read_text(encoding="utf-8")


def words_in(text):
    return re.findall(r"word\d+x", text)


@st.composite
def conversations(draw):
    """Any order of roles. Each text is a word of its own."""
    words = (f"word{number}x" for number in range(100))
    kinds = st.sampled_from([system, user, assistant, "empty", "calls", "result"])
    messages = []
    for kind in draw(st.lists(kinds, min_size=1, max_size=7)):
        if kind == "calls":
            ids = [f"toolu_{len(messages)}_{i}" for i in range(draw(st.integers(1, 3)))]
            messages.append(assistant("", *(call(each, city=next(words)) for each in ids)))
            answered = draw(st.lists(st.sampled_from(ids), unique=True))
            messages += [result(each, next(words)) for each in answered]
        elif kind == "result":
            messages.append(result("trimmed", next(words)))
        else:
            messages.append(assistant("") if kind == "empty" else kind(next(words)))
    return messages


@every_template
@settings(max_examples=15, deadline=None)
@given(messages=conversations(), tools=st.sampled_from([[], TOOLS]))
def test_any_conversation_is_written_with_nothing_lost(prompter, name, messages, tools):
    text = prompter(name).text(*messages, tools=tools)
    assert sorted(words_in(text)) == sorted(words_in(json.dumps(messages)))
    assert all(tool["function"]["name"] in text for tool in tools)


@every_template
def test_text_beside_calls_comes_before_them_and_results_in_their_order(prompter, name):
    calls = call("a", city="word2x"), call("b", city="word4x")
    turn = assistant("word1x", *calls, reasoning="word0x"), result("b", "word5x")
    found = words_in(prompter(name).text(user("q"), *turn, result("a", "word3x"), tools=TOOLS))
    shows_reasoning = name not in ("DeepSeek-V3.1", "Llama-3.1", "gemma-3")
    order = "12345" if name in ("Llama-3.1", "gpt-oss") else "12435"
    assert found == [f"word{number}x" for number in "0" * shows_reasoning + order]


@every_template
def test_what_a_template_takes_is_written_as_transformers_writes_it(prompter, name):
    own, tools = prompter(name), None
    messages = [system("s"), user("a"), {"role": "assistant", "content": "b"}, user("c")]
    # The first two list no tools, and transformers' sandbox refuses Kimi's calls.
    if name not in ("DeepSeek-V3.1", "gemma-3", "Kimi-K2-Thinking"):
        past = call("abcdefghi") | {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
        messages, tools = [*messages, assistant("", past), result("abcdefghi", "rain")], [WEATHER]
    assert own.text(*messages, tools=tools) == own.tokenizer.hf.apply_chat_template(
        messages, tools, chat_template=read(name), add_generation_prompt=True, tokenize=False
    )


@every_template
@pytest.mark.parametrize("start", ["It is ", ""])
def test_a_last_message_is_continued(prompter, name, start):
    own = prompter(name)
    whole = own.text(user("q"), assistant(f"{start}END"), add_generation_prompt=False)
    text = own.text(user("q"), assistant(start), continue_final_message=True)
    assert text == whole[: whole.index("END")]
