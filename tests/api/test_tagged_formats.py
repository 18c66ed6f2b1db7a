"""Reading the calls of Qwen3-Coder, GLM and Gemma 4."""

import json

import pytest

from specray.api.chat_format import ChatFormat
from specray.api.parsing.parser import ChatParser
from specray.api.parsing.parts import CallableTool
from specray.api.parsing.stops import StopFinder
from specray.api.tool_formats.gemma4 import Gemma4
from specray.api.tool_formats.glm import Glm
from specray.api.tool_formats.qwen3_coder import Qwen3Coder
from tests.support.replies import ScriptedServer, parse, save_chat_model
from tests.support.tiny import TEMPLATE

QWEN, GLM, GEMMA = Qwen3Coder(), Glm(), Gemma4()
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TWO_STRINGS = {"properties": {"a": STRING, "b": STRING}}
Q = '<|"|>'
# The text before and after the value of `a`.
AROUND = {
    QWEN: (
        "<tool_call>\n<function=f>\n<parameter=a>\n",
        "\n</parameter>\n</function>\n</tool_call>",
    ),
    GLM: ("<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>", "</arg_value>\n</tool_call>"),
    GEMMA: ("<|tool_call>call:f{a:" + Q, Q + "}<tool_call|>"),
}


def name_of(value):
    return getattr(value, "name", None)


def format_of(calls, parameters):
    return ChatFormat(calls=calls, tools={"f": CallableTool("f", parameters)})


def read(calls, text, parameters=TWO_STRINGS, is_cut=False):
    """The content and each call's arguments, which must not depend on how the text arrives."""
    chat_format = format_of(calls, parameters)
    _, content, found = whole = parse(chat_format, [text], is_cut)
    assert parse(chat_format, text, is_cut) == whole
    return content, [json.loads(arguments) for _, arguments in found]


def read_value(calls, text, parameters):
    content, (arguments,) = read(calls, text.join(AROUND[calls]), parameters)
    assert content == ""
    return arguments["a"]


@pytest.mark.parametrize("calls", [QWEN, GLM], ids=name_of)
@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (STRING, "123", "123"),
        (STRING, "null", "null"),
        (STRING, '{"x": 1}', '{"x": 1}'),
        (INTEGER, " 123 ", 123),
        (INTEGER, "1.5", "1.5"),
        (INTEGER, "", ""),
        ({"type": "number"}, "-1e-07", -1e-07),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "1", "1"),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "null\n", "null\n"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [STRING, INTEGER]}, "7", 7),
        ({"anyOf": [STRING, INTEGER]}, "007", "007"),
        ({"oneOf": [{"$ref": "#/$defs/a~1b"}, {"type": "null"}]}, "7", "7"),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "7", "7"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "true"}, "true", "true"),
        ({"type": "array"}, '[1, {"é": null}]', [1, {"é": None}]),
        ({"type": "array"}, "['x', True]", ["x", True]),
        ({"type": "array"}, '["x\ny"]', ["x\ny"]),
        ({"type": "array"}, "[1, ", "[1, "),
        ({"type": "object"}, "[1]", "[1]"),
        ({}, "[1]", [1]),
        ({}, "1 apple", "1 apple"),
        ({"type": "STRING"}, "7", "7"),
        ({"type": {}, "enum": 3, "anyOf": [4], "$ref": "#/nowhere"}, "7", 7),
        ({"$ref": "#/properties/a"}, "7", 7),
    ],
)
def test_a_value_gets_its_type_from_the_schema(calls, schema, text, expected):
    value = read_value(calls, text, {"properties": {"a": schema}, "$defs": {"a/b": STRING}})
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    "parameters",
    [
        {"additionalProperties": STRING},
        {"patternProperties": {"^a": STRING, "^b": INTEGER}, "additionalProperties": INTEGER},
        {"$ref": "#/definitions/x", "definitions": {"x": TWO_STRINGS}},
        {"anyOf": [{"properties": {"z": INTEGER}}, TWO_STRINGS]},
    ],
)
def test_a_key_finds_its_schema_wherever_that_stands(parameters):
    assert read_value(GLM, "7", parameters) == "7"


def test_none_is_a_possible_string_unless_the_template_writes_null_so():
    optional = {"properties": {"a": {"type": ["string", "null"]}}}
    assert read_value(QWEN, "None", optional) is None
    assert read_value(GLM, "None", optional) == "None"


def test_unions_that_multiply_are_not_all_followed():
    schema = {"allOf": [{"anyOf": [{}, {}]} for _ in range(60)]}
    assert read_value(GLM, "7", {"properties": {"a": schema}}) == 7


@pytest.mark.parametrize("calls", AROUND, ids=name_of)
@pytest.mark.parametrize(
    "text",
    [
        "",
        "\n",
        '    if a < b:\n\t\tprint("\\n世")\n\n',
        "x</parameter>\ny\n</parameter>\n",
        "x</arg_value> y</arg_value>",
        "<tool_call>\n</function>\n</tool_call>\n<tool_call>",
        "\n<parameter=a>\n<arg_key>z</arg_key> <parameter=b>",
        f"{Q}x{Q} <tool_call|>{Q}",
    ],
)
def test_a_string_keeps_its_whitespace_and_the_tags_within_it(calls, text):
    assert read_value(calls, text, TWO_STRINGS) == text


@pytest.mark.parametrize("calls", AROUND, ids=name_of)
@pytest.mark.parametrize("schema", [STRING, {"type": ["string", "null"]}, {}])
def test_a_string_streams_before_it_ends(calls, schema):
    parser = ChatParser(format_of(calls, {"properties": {"a": schema}}), StopFinder(()))
    parser.feed(AROUND[calls][0] + 'no "end')
    deltas, _ = parser.parts.take()
    assert [delta.text for delta in deltas] == ['{"a": "no \\"end']


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (QWEN, "<function=f><parameter=a>x</parameter><parameter=b>y</parameter></function>"),
        (QWEN, '<tool_call><function=f><parameter="a">x</parameter><parameter=b>y</parameter>'),
        (QWEN, "<tool_call>\n<function=f>\n<parameter=a>\nx\n<parameter=b>\ny\n</function>\n"),
        (QWEN, '<tool_call>\n{"name": "f", "arguments": {"a": "x", "b": "y"}}\n</tool_call>'),
        (
            GLM,
            "<tool_call> f <arg_key> a </arg_key> <arg_value>x</arg_value>"
            "<arg_key>b</arg_key><arg_value>y</tool_call>",
        ),
        (GEMMA, f'<|tool_call>call:f{{ {Q}a{Q} : {Q}x{Q} , "b": "\\u0079", }}'),
        (GEMMA, "<|tool_call>call:f{a: x, b: y}<tool_call|>"),
    ],
    ids=name_of,
)
def test_common_slips_still_give_the_call(calls, text):
    assert read(calls, "So: " + text) == ("So: ", [{"a": "x", "b": "y"}])


def test_gemma_has_typed_values_and_keys_with_colons():
    text = f"<|tool_call>call:f{{a:[1,-2.5e-07,[],{{}},None,true],dc:n:3,x:y z:{{b:{Q}4{Q}}}}}"
    expected = {"a": [1, -2.5e-07, [], {}, None, True], "dc:n": 3, "x:y z": {"b": "4"}}
    assert read(GEMMA, text) == ("", [expected])


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (QWEN, "<tool_call>\n<function=other>\n</function>\n</tool_call>"),
        (QWEN, "<tool_call>\n<function=f>\n<parameter=a>\nnever closed"),
        (GLM, "Write <tool_call>f and then the arguments."),
        (GLM, "<tool_call>f<arg_key>a</arg_key></tool_call>"),
        (GEMMA, "<|tool_call>call:f{a:[1}}<tool_call|>"),
        (GEMMA, "<|tool_call>call:f{a:,b:1}<tool_call|>"),
    ],
    ids=name_of,
)
def test_what_is_no_call_stays_content(calls, text):
    assert read(calls, text) == (text, [])


@pytest.mark.parametrize("calls", AROUND, ids=name_of)
def test_a_call_that_is_cut_off_is_dropped(calls):
    call = "x".join(AROUND[calls])
    for length in range(len(call) - len(calls.tail)):
        assert read(calls, call + call[:length], is_cut=True) == ("", [{"a": "x"}])


def test_nesting_too_deep_for_json_is_kept_as_text():
    deep = "[" * 4000 + "]" * 4000
    assert read_value(GLM, deep, {"properties": {"a": {"type": "array"}}}) == deep
    text = f"<|tool_call>call:f{{a:{deep}}}<tool_call|>"
    assert read(GEMMA, text) == (text, [])


@pytest.mark.parametrize("calls", AROUND, ids=name_of)
def test_a_server_returns_free_strict_and_forced_calls(calls, tmp_path):
    reply = "12".join(AROUND[calls])
    template = f"{{# {reply} #}}{TEMPLATE}"
    with ScriptedServer(save_chat_model(tmp_path, template, calls.markers)) as server:
        for strict, choice in [(False, "auto"), (True, "auto"), (False, "required")]:
            function = {"name": "f", "parameters": TWO_STRINGS, "strict": strict}
            request = {
                "messages": [{"role": "user", "content": "Hello"}],
                "tools": [{"type": "function", "function": function}],
                "tool_choice": choice,
            }
            server.will_say(reply)
            (answer,) = server.http.post("/v1/chat/completions", json=request).json()["choices"]
            (call,) = answer["message"]["tool_calls"]
            assert call["function"] == {"name": "f", "arguments": '{"a": "12"}'}
            assert not answer["message"]["content"]
