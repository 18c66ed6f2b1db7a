"""Reasoning and calls in a text, for the formats whose arguments are JSON."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic_core import from_json

from specray.api import reasoning_formats
from specray.api.chat_format import ChatFormat
from specray.api.parsing import reader
from specray.api.parsing.parser import ChatParser
from specray.api.parsing.parts import CallableTool
from specray.api.parsing.stops import StopFinder
from specray.api.reasoning_formats import THINK
from specray.api.tool_formats import FORMATS, deepseek, harmony, hermes, kimi, llama3, mistral
from tests.support.replies import parse

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = {"weather": CallableTool("weather", CITY), "time": CallableTool("time", {})}
HERMES = ChatFormat(THINK, hermes.Hermes(), TOOLS)
LLAMA = ChatFormat(None, llama3.Llama3(), TOOLS)
MISTRAL = ChatFormat(reasoning_formats.MISTRAL, mistral.Mistral(), TOOLS)
DEEPSEEK = ChatFormat(THINK, deepseek.DeepSeek(), TOOLS)
KIMI = ChatFormat(THINK, kimi.Kimi(), TOOLS)
HARMONY = ChatFormat(reasoning_formats.HARMONY, harmony.Harmony(), TOOLS)
GEMMA = ChatFormat(reasoning_formats.GEMMA4)

ARGUMENTS = '{"city": "Oslo"}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
OSLO, TIME = ("weather", {"city": "Oslo"}), ("time", {})
NEXT = "<|end|><|start|>assistant"
R1_CALL = (
    f"<|tool calls begin|><|tool call begin|>function<|tool sep|>weather\n```json\n{ARGUMENTS}\n```"
    "<|tool call end|><|tool calls end|>"
)
R1_CALL = R1_CALL.replace("|", "\uff5c").replace(" ", "\u2581").replace(":\u2581", ": ")


def read(chat_format, text, **settings):
    """It must read the same whole and by character."""
    reasoning, content, calls = parse(chat_format, [text], **settings)
    assert parse(chat_format, text, **settings) == (reasoning, content, calls)
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def chat_format_of(kind):
    return HARMONY if kind is harmony.Harmony else ChatFormat(None, kind(), TOOLS)


every_format = pytest.mark.parametrize(
    "chat_format", list(map(chat_format_of, FORMATS)), ids=[each.name for each in FORMATS]
)


@pytest.mark.parametrize(
    ("chat_format", "text", "expected"),
    [
        (HERMES, "<think>hm</think>\n\nYes.", ("hm", "Yes.")),
        (HERMES, "\n<think>cut sho", ("cut sho", "")),
        (HERMES, " No <think> here ", ("", " No <think> here ")),
        (HERMES._replace(start="reasoning"), "hm</think>Yes.", ("hm", "Yes.")),
        (HERMES._replace(start="content"), " <think>", ("", " <think>")),
        (HERMES._replace(may_reason=False), "<think>", ("", "<think>")),
        (HERMES, f"<think>{TAGGED}</think>", (TAGGED, "")),
        (MISTRAL, "[THINK]hm[/THINK][1]", ("hm", "[1]")),
        (GEMMA, "<|channel>thought\nhm<channel|>Yes.", ("hm", "Yes.")),
        (
            HARMONY,
            f"<|channel|>analysis<|message|>hm{NEXT}<|channel|>final<|message|>Yes.",
            ("hm", "Yes."),
        ),
        (HARMONY, "No header.", ("", "No header.")),
        (HARMONY._replace(start="content"), " and so on", ("", " and so on")),
    ],
)
def test_reasoning_is_set_apart(chat_format, text, expected):
    assert read(chat_format, text) == (*expected, [])


@pytest.mark.parametrize(
    ("chat_format", "text", "content", "calls"),
    [
        (HERMES, f"Look:{TAGGED}\n{TAGGED}\nDone.", "Look:Done.", [OSLO] * 2),
        (HERMES._replace(max_calls=1), TAGGED * 2, "", [OSLO]),
        (HERMES, f"\n<tool_call>{CALL}", "", [OSLO]),
        (HERMES, f'<tool_call>[{CALL}, {{"name": "time"}}]</tool_call>', "", [OSLO, TIME]),
        (HERMES, f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "weather"}}', "", [OSLO]),
        (
            HERMES,
            TAGGED.replace("Oslo", '</tool_call>\\"}\n'),
            "",
            [("weather", {"city": '</tool_call>"}\n'})],
        ),
        (HERMES, f"<tool_call>oops{TAGGED}", "<tool_call>oops", [OSLO]),
        (LLAMA, "<|python_tag|>" + CALL.replace("arguments", "parameters"), "", [OSLO]),
        (LLAMA, f' {CALL}; {{"name": "time"}}\n{CALL}, {CALL}', "", [OSLO, TIME, OSLO, OSLO]),
        (LLAMA, f'{{"type": "function", {CALL[1:]}', "", [OSLO]),
        (MISTRAL, f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}]', "", [OSLO]),
        (MISTRAL, f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}", "", [OSLO]),
        (DEEPSEEK, R1_CALL, "", [OSLO]),
        (KIMI, "<|tool_call_begin|> time:12 <|tool_call_argument_begin|> {}", "", [TIME]),
        (
            HARMONY,
            f"<|channel|>commentary<|message|>Let me see.{NEXT}<|channel|>commentary "
            f"to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
            "Let me see.",
            [OSLO],
        ),
    ],
)
def test_calls_are_read_as_models_write_them(chat_format, text, content, calls):
    assert read(chat_format, text) == ("", content, calls)


@pytest.mark.parametrize(
    ("chat_format", "text"),
    [
        (HERMES, "a < b <tool"),
        (HERMES, TAGGED.replace("weather", "rm")),
        (HERMES, TAGGED[:52]),
        (HERMES, TAGGED.replace('"Oslo"', "NaN")),
        (HERMES, TAGGED.replace('"Oslo"', "'Oslo'")),
        (HERMES, TAGGED.replace('"Oslo"', "[" * 64 + "]" * 64)),
        (HERMES._replace(has_format=True), f'"{TAGGED}"'),
        (LLAMA, '{"answer": 42}'),
        (LLAMA, '{"name": "weather", "mood": 1}'),
        (LLAMA, f"Call {CALL}"),
    ],
)
def test_what_is_no_valid_call_of_a_listed_tool_stays_content(chat_format, text):
    assert read(chat_format, text) == ("", text, [])


@every_format
def test_a_reply_that_is_cut_in_its_second_call_has_the_first_and_no_markup(chat_format):
    first, both = (chat_format.calls.write_calls([OSLO] * count) for count in (1, 2))
    results = [read(chat_format, both[:end], is_cut=True) for end in range(len(both) + 1)]
    assert {result[:2] for result in results} == {("", "")}
    counts = [len(result[2]) for result in results]
    assert counts == sorted(counts)
    assert (results[len(first)][2], counts[both.rindex("Oslo") + 4], counts[-1]) == ([OSLO], 1, 2)


@every_format
def test_a_calls_name_and_arguments_are_passed_on_as_they_come(chat_format):
    text, parser = chat_format.calls.write_calls([OSLO]), ChatParser(chat_format, StopFinder([]))
    parser.feed(text[: text.index("Oslo") + 2])
    (delta,), calls = parser.parts.take()
    assert (delta.name, delta.text, calls) == ("weather", '{"city": "Os', [])


@pytest.mark.parametrize("value", ["Oslo", "'a'", "True", "01", '"\\d"', "[1,]", "1 2", '"\\u12"'])
def test_what_has_been_sent_of_a_broken_call_is_the_start_of_valid_json(value):
    parser = ChatParser(HERMES, StopFinder([]))
    parser.feed(TAGGED.replace('"Oslo"', value))
    (sent, *_), calls = parser.parts.take()
    assert (sent.kind, calls) == ("call", [])
    assert isinstance(from_json(sent.text, allow_partial=True), dict)


@every_format
@given(data=st.data())
def test_no_text_fails_or_depends_on_how_it_is_cut(chat_format, data):
    call = chat_format.calls.write_calls([OSLO])
    slices = st.slices(len(call)).map(lambda each: call[each.start : each.stop])
    fragments = st.sampled_from([call, *sorted(chat_format.markers), *'<{}" \na;']) | slices
    text = "".join(data.draw(st.lists(fragments, max_size=6)))
    read(chat_format, text, is_cut=data.draw(st.booleans()))


@every_format
@pytest.mark.parametrize("repeated", ["value", "call", "opening", "space"])
def test_the_text_that_is_held_does_not_grow_with_the_reply(chat_format, repeated, monkeypatch):
    """All that a piece costs is bounded by that text, so the time is linear."""
    write, lengths, add = chat_format.calls.write_calls, [], reader.Reader.add
    text = {
        "value": write([("weather", {"city": "word " * 400})]),
        "call": write([OSLO] * 20),
        "opening": write([OSLO]).split("Oslo")[0] * 20,
        "space": " " * 2000,
    }[repeated]

    def measuring(self, piece):
        add(self, piece)
        lengths.append(len(self._text))

    monkeypatch.setattr(reader.Reader, "add", measuring)
    parse(chat_format, text)
    assert max(lengths) < 50


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>Answer: hm</think>Yes. Answer: no", ("Answer: hm", "Yes. ", [])),
        (TAGGED.replace("Oslo", "Answer:"), ("", "", [("weather", {"city": "Answer:"})])),
        (f"Ans{TAGGED}wer:", ("", "Answer:", [OSLO])),
        (f"Answer:{TAGGED}", ("", "", [])),
    ],
)
def test_stop_strings_apply_to_the_content(text, expected):
    assert read(HERMES, text, stops=["Answer:"]) == expected
