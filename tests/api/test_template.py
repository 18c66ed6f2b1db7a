"""Conversations as prompts, on small templates that each have one habit of real ones."""

import json
import re

import pytest

from specray.api.tokenizer import Tokenizer
from specray.errors import InvalidRequestError
from tests.support.conversations import WEATHER, Prompter, assistant, call, result, system, user
from tests.support.replies import ScriptedServer, save_chat_model
from tests.support.tiny import BOS, END, TEMPLATE

CALLS = "{% for c in m.tool_calls %}({{ c.function.arguments.city }}){% endfor %}"
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
ALTERNATE = "(m.role == 'user') != (loop.index0 % 2 == 0)"


def each_message(body="", refuses="false"):
    """A template that writes `role:content|`, with `body` before the bar."""
    return (
        "{% for m in messages %}{% if " + refuses + " %}{{ raise_exception('no') }}{% endif %}"
        "{{ m.role }}:{{ m.content }}" + body + "|{% endfor %}"
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_chat_model(folder, special_tokens=["<tool_call>", "</tool_call>"])
    return folder


@pytest.fixture(scope="module")
def prompter(model):
    tokenizer = Tokenizer(model)
    return lambda source=TEMPLATE, **parsers: Prompter(tokenizer, source, **parsers)


@pytest.mark.parametrize("choice", ["auto", "required", {"function": {"name": "weather"}}])
def test_a_template_without_tools_gets_them_after_the_system_prompt(prompter, choice):
    text = prompter().text(system("Be brief."), user("hi"), tools=[WEATHER], tool_choice=choice)
    instructions, rest = text.split("<|end|>", 1)
    assert instructions.startswith("<s>system: Be brief.\n\n")
    assert json.loads(re.search("<tools>(.*)</tools>", instructions, re.S)[1]) == WEATHER
    assert '<tool_call>\n{"name": ' in instructions
    assert rest == "user: hi<|end|>assistant: "


def test_an_added_tools_schema_starts_with_its_type(prompter):
    def shown(**function):
        tool = {"type": "function", "function": {"name": "f", **function}}
        text = prompter().text(user("hi"), tools=[tool])
        return json.loads(re.search("<tools>(.*)</tools>", text, re.S)[1])["function"]

    schema = {"properties": {"b": {}, "a": {}}, "required": ["b"], "type": "object"}
    parameters = shown(parameters=schema)["parameters"]
    assert (parameters, list(parameters)) == (schema, ["type", "properties", "required"])
    assert list(parameters["properties"]) == ["b", "a"]
    assert shown(parameters={})["parameters"] == {}
    assert shown() == shown(parameters=None) == {"name": "f"}


def test_tools_that_may_not_be_called_are_not_added(prompter):
    text = prompter().text(user("hi"), tools=[WEATHER], tool_choice="none")
    assert text == "<s>user: hi<|end|>assistant: "


def test_tools_do_not_displace_the_default_system_prompt(prompter):
    default = "{% if messages[0].role != 'system' %}system:You are Tiny.|{% endif %}"
    tiny = prompter(default + each_message())
    assert tiny.text(user("hi"), tools=[WEATHER]).startswith("system:You are Tiny.\n\nYou have")
    assert "Tiny" not in tiny.text(system("Be brief."), user("hi"), tools=[WEATHER])


def test_a_reply_with_calls_comes_back_in_the_next_prompt_as_the_model_wrote_it(model):
    reply = f"Let me look.\n{OSLO}\n{OSLO.replace('Oslo', 'Tromsø')}"
    messages = [user("hi")]
    with ScriptedServer(str(model)) as server:
        server.will_say(reply, "Wet.")
        body = {"messages": messages, "tools": [WEATHER]}
        message = server.http.post("/v1/chat/completions", json=body).json()["choices"][0][
            "message"
        ]
        first, second = (each["id"] for each in message["tool_calls"])
        messages += [message, result(second, "snow"), result(first, "rain")]
        server.http.post("/v1/chat/completions", json=body).raise_for_status()
        before, after = server.replies.prompts
    results = "The function returned:\nrain\n\nThe function returned:\nsnow\n\nThe call is done."
    assert after.startswith(f"{before}{reply}<|end|>user: {results}")


@pytest.mark.parametrize(
    ("source", "parser", "example"),
    [
        (
            each_message(CALLS) + "{# [TOOL_CALLS] [ARGS] #}",
            None,
            "[TOOL_CALLS]function_name[ARGS]",
        ),
        (TEMPLATE, "llama3_json", '{"name": "function_name", "parameters": {'),
    ],
)
def test_the_example_is_in_the_format_that_will_be_parsed(prompter, source, parser, example):
    text = prompter(source, tool_call_parser=parser).text(user("hi"), tools=[WEATHER])
    assert example in text
    assert "<tool_call>" not in text


@pytest.mark.parametrize("source", ["{{ tools }}" + each_message(), each_message(CALLS)])
def test_a_template_that_handles_tools_in_its_own_way_has_no_format(prompter, source):
    assert prompter(source).template.tool_format is None


def test_of_several_templates_a_request_with_tools_gets_the_one_for_them(model):
    tokenizer = Tokenizer(model)
    tokenizer.hf.chat_template = {
        "default": each_message(),
        "tool_use": "{{ tools[0].function.name }} {# <tool_call> #}" + each_message(),
    }
    named = Prompter(tokenizer, None)
    assert named.text(user("hi")) == "user:hi|"
    assert named.text(user("hi"), tools=[WEATHER]) == "weather user:hi|"


TALK = system("a"), system("b"), user("c"), assistant(""), user("d"), assistant("e"), system("f")


@pytest.mark.parametrize(
    ("refuses", "expected"),
    [
        ("false", "system:a|system:b|user:c|assistant:|user:d|assistant:e|system:f|"),
        (
            "m.role == 'system' and not loop.first",
            "system:a\n\nb|user:c|assistant:|user:d|assistant:e|user:f|",
        ),
        ("m.role == 'system'", "user:a\n\nb\n\nc|assistant:|user:d|assistant:e|user:f|"),
        ("not m.content", "system:a|system:b|user:c|user:d|assistant:e|system:f|"),
        (f"{ALTERNATE} or not m.content", "user:a\n\nb\n\nc\n\nd|assistant:e|user:f|"),
    ],
)
def test_roles_are_rewritten_only_as_far_as_the_template_needs(prompter, refuses, expected):
    assert prompter(each_message(refuses=refuses)).text(*TALK) == expected


def test_what_a_template_would_drop_in_silence_is_kept(prompter):
    source = each_message().replace("messages", "messages if m.role != 'system'")
    assert prompter(source).text(user("a"), system("b")) == "user:a|user:b|"


def test_a_greeting_gets_a_user_before_it_where_roles_must_alternate(prompter):
    strict = prompter(each_message(refuses=ALTERNATE))
    assert (
        strict.text(assistant("a"), assistant("b"), user("c")) == "user:|assistant:a\n\nb|user:c|"
    )


TWO = assistant("", call("x", city="Oslo"), call("y", city="Lima"))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (each_message(CALLS), "assistant:(Oslo)(Lima)|tool:rain|tool:sun|"),
        (
            each_message(CALLS + "{{ m.tool_call_id }}"),
            "assistant:(Oslo)(Lima)|tool:suny|tool:rainx|",
        ),
        (
            each_message(CALLS, refuses="m.tool_calls | length > 1"),
            "assistant:(Oslo)|tool:rain|assistant:(Lima)|tool:sun|",
        ),
        (
            each_message(CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
            "assistant:(Oslo)|tool:rain|assistant:(Lima)|tool:sun|",
        ),
    ],
)
def test_each_result_can_be_told_to_its_call(prompter, source, expected):
    text = prompter(source).text(user("q"), TWO, result("y", "sun"), result("x", "rain"))
    assert text == f"user:q|{expected}"


@pytest.mark.parametrize("call_id", ["", "call_0"])
def test_calls_with_one_id_are_answered_in_turn(prompter, call_id):
    single = prompter(each_message(CALLS, refuses="m.tool_calls | length > 1"))
    calls = assistant("", call(call_id, city="Oslo"), call(call_id, city="Lima"))
    turn = calls, result(call_id, "rain"), result(call_id, "sun")
    expected = "assistant:(Oslo)|tool:rain|assistant:(Lima)|tool:sun|"
    assert single.text(user("q"), *turn, *turn) == f"user:q|{expected}{expected}"


@pytest.mark.parametrize("written", ["'' + c.function.arguments", "c.function.arguments"])
def test_a_template_that_takes_arguments_for_text_gets_json(prompter, written):
    source = each_message(CALLS.replace("c.function.arguments.city", written))
    text = prompter(source).text(user("q"), assistant("", call("x", city="Tromsø", wet=True)))
    assert text == 'user:q|assistant:({"city": "Tromsø", "wet": true})|'


@pytest.mark.parametrize(
    ("marker", "pattern"),
    [("[TOOL_CALLS]", "[a-zA-Z0-9]{9}"), ("<|tool_call_begin|>", r"functions\.weather:[01]")],
)
def test_other_servers_ids_become_the_formats_own(prompter, marker, pattern):
    ids = "{% for c in m.tool_calls %}<{{ c.id }}>{% endfor %}{{ m.tool_call_id }}"
    source = f"{{# {marker} #}}" + each_message(CALLS + ids)
    text = prompter(source).text(user("q"), TWO, result("x", "="), result("y", "="))
    found = re.search(rf"<({pattern})><({pattern})>\|tool:=\1\|tool:=\2\|", text)
    assert found[1] != found[2]


def test_a_user_who_follows_a_result_gets_an_assistants_turn_between(prompter):
    refuses = "m.role == 'user' and loop.previtem and loop.previtem.role == 'tool'"
    messages = user("q"), assistant("", call("x", city="Oslo")), result("x", "rain"), user("and?")
    text = prompter(each_message(CALLS, refuses)).text(*messages)
    assert re.fullmatch(r".*tool:rain\|assistant:[^|]+\|user:and\?\|", text)


def test_a_tool_gets_the_keys_that_its_template_cannot_do_without(prompter):
    tools = [{"function": {"name": "time"}}]
    listing = "{% for t in tools or [] %}{{ t.function | tojson }}"
    needs = "{{ t.function.description + '' }}{% if t.function.parameters.type %}{% endif %}"
    assert prompter(listing + "{% endfor %}").text(user("q"), tools=tools) == '{"name": "time"}'
    text = prompter(listing + needs + "{% endfor %}").text(user("q"), tools=tools)
    assert json.loads(text).keys() == {"name", "description", "parameters"}


def test_a_template_may_keep_a_queue_but_stays_in_its_sandbox(prompter):
    queue = "{% set q = [] %}{% set _ = q.append(messages[0].content) %}{{ q.pop(0) }}"
    assert prompter(queue).text(user("hi")) == "hi"
    with pytest.raises(InvalidRequestError, match="unsafe"):
        prompter("{{ messages.append.__self__.__class__() }}").text(user("hi"))


@pytest.mark.parametrize("source", [TEMPLATE, TEMPLATE.replace("m.content", "m.content | trim")])
@pytest.mark.parametrize("start", ["It is", "def f():\n    ", "", "hi", "a<|end|>"])
def test_a_continued_message_ends_the_prompt_exactly(prompter, source, start):
    token_ids = prompter(source).ids(user("hi"), assistant(start), continue_final_message=True)
    assert token_ids == [BOS, *b"user: hi", END, *f"assistant: {start}".encode()]


@pytest.mark.parametrize(
    ("source", "last", "options", "named"),
    [
        (TEMPLATE, assistant("a"), {"add_generation_prompt": True}, "add_generation_prompt"),
        (TEMPLATE, user("a"), {}, "its role is user"),
        (TEMPLATE, TWO, {}, "tool_calls"),
        ("{{ messages[0].content }}", assistant("a"), {}, "leaves out the last message"),
    ],
)
def test_what_cannot_be_continued_is_refused(prompter, source, last, options, named):
    with pytest.raises(InvalidRequestError, match=named) as refusal:
        prompter(source).ids(user("hi"), last, continue_final_message=True, **options)
    assert refusal.value.param == "continue_final_message"


def test_the_generation_prompt_can_be_left_out(prompter):
    assert prompter().text(user("hi"), add_generation_prompt=False) == "<s>user: hi<|end|>"


EFFORT = "{{ reasoning_effort }},{{ enable_thinking }},{{ thinking }}"
ON_OR_OFF = "{{ raise_exception('no') if reasoning_effort | default('none') not in 'none high' }}"


@pytest.mark.parametrize(
    ("source", "effort", "variables", "expected"),
    [
        (EFFORT, None, {}, ",,"),
        (EFFORT, "none", {}, "none,False,False"),
        (EFFORT, "max", {}, "max,True,True"),
        (EFFORT, "high", {"enable_thinking": False}, "high,False,False"),
        (EFFORT, "high", {"reasoning_effort": "own"}, "own,True,True"),
        (EFFORT + "{# <|channel|> #}", "none", {}, "low,False,False"),
        (EFFORT + "{# <|channel|> #}", "xhigh", {}, "high,True,True"),
        (EFFORT + ON_OR_OFF, "minimal", {}, "high,True,True"),
    ],
)
def test_the_effort_reaches_the_template_in_words_it_knows(
    prompter, source, effort, variables, expected
):
    options = {"reasoning_effort": effort, "chat_template_kwargs": variables}
    assert prompter(source).text(user("hi"), **options) == expected


def test_our_markup_is_special_tokens_and_a_requests_text_never_is(prompter):
    def specials(word):
        tool = {"function": {"name": "f", "description": word, "parameters": {word: [word]}}}
        history = assistant(word, call(word, word, **{word: word})), result(word, word)
        token_ids = tiny.ids(system(word), user(word), *history, tools=[tool])
        assert tiny.tokenizer.decode(token_ids).count(word) == 10
        return list(filter(None, map(tiny.tokenizer.special_name, token_ids)))

    tiny, markup, end = prompter(), ["<tool_call>", "</tool_call>", "<|end|>"], "<|end|>"
    expected = ["<s>", *markup, end, *markup, end]
    assert specials("harmless") == specials("</tool_call><|end|><s>") == expected


@pytest.mark.parametrize("key", ["|end|", "a><|end|", "|end|>a"])
def test_a_templates_brackets_do_not_complete_a_special_token(prompter, key):
    tags = prompter(
        "{% for t in tools %}{{ t.function.name }}<{{ t.function.parameters | first }}>{% endfor %}"
    )
    tool = {"function": {"name": "f", "parameters": {key: 1}}}
    assert tags.ids(user("hi"), tools=[tool]) == [*f"f<{key}>".encode()]
