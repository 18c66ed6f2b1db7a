"""Forced and strict calls of Qwen3-Coder, GLM and Gemma 4, followed through llguidance's masks."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from specray.api.chat_format import choose_chat_format
from specray.api.grammar import write_grammar
from specray.api.lark import Lark
from specray.api.options import Options
from specray.api.tool_formats.gemma4 import Gemma4
from specray.api.tool_formats.glm import Glm
from specray.api.tool_formats.qwen3_coder import Qwen3Coder
from tests.support.replies import parse
from tests.support.vocabulary import Vocabulary

FORMATS = {
    "qwen": Qwen3Coder(),
    "glm45": Glm(),
    "glm47": Glm("</arg_key><arg_value>"),
    "gemma": Gemma4(),
}
NAMES = "f", "f2"
FORMAT_CHECKER = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def closed(required=None, **properties):
    required = list(properties) if required is None else required
    rest = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": properties} | rest


def array(items, **limits):
    return {"type": "array", "items": items} | limits


FORMATTED = {
    "date": "2024-02-29",
    "time": "23:59:01.5+02:00",
    "date-time": "1999-12-31T00:00:00Z",
    "duration": "P1DT2H",
    "email": "a.b+c@example.org",
    "hostname": "a-b.example",
    "ipv4": "10.0.255.1",
    "ipv6": "fe80::1",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
    "uri": "https://me@example.org:8/a%20b?c=d#e",
}
MANY = {f"p{i}": {"type": "null"} for i in range(67)}
# Each has a schema, and arguments that fit it.
CASES = {
    "any": ({"type": "object"}, {"x y": [1, {"é": None}], "b": "a < b\n"}),
    "open": ({"properties": {"b": INTEGER}, "required": ["b"]}, {"b": 1, "c": 2}),
    "none": (closed(), {}),
    "optional": (
        closed(["ab"], a=STRING, ab={"type": "boolean"}, abc=INTEGER, never=False),
        {"abc": -3, "ab": True, "a": " <b>x</parameter>\n<tool_call>\n"},
    ),
    "strings": (
        closed(
            a={"enum": ["x", "xy", "", "1"]},
            b=STRING | {"minLength": 2, "maxLength": 4},
            c=STRING | {"pattern": r"^\d+/[a-c]$"},
            d=STRING | {"pattern": "a|b", "maxLength": 5},
            e=STRING | {"pattern": "(^x$)|(^yz$)"},
        ),
        {"a": "", "b": "世界\n!", "c": "12/b", "d": "-b-", "e": "yz"},
    ),
    "formats": (closed(**{name: STRING | {"format": name} for name in FORMATTED}), FORMATTED),
    "unions": (
        closed(
            a={"anyOf": [STRING | {"maxLength": 2}, NULL]},
            b={"anyOf": [{"const": "auto"}, INTEGER | {"minimum": 5, "maximum": 20}]},
            c={"enum": [1, 12, "1", None, False]},
            d={"anyOf": [STRING | {"pattern": "^[0-9]$"}, INTEGER | {"minimum": 100}]},
            e={"anyOf": [STRING | {"maxLength": 3}, array(INTEGER)]},
            f={"type": ["number", "null"], "exclusiveMinimum": 0, "maximum": 1},
        ),
        {"a": None, "b": 12, "c": False, "d": "7", "e": [10, 20], "f": 0.25},
    ),
    "arrays": (
        closed(
            a=array(STRING, minItems=2, maxItems=3),
            b=array(False, prefixItems=[INTEGER, {"type": "boolean"}], minItems=1),
            c=array(NULL, maxItems=0),
        ),
        {"a": ["</arg_value></tool_call>", '"</parameter></function>'], "b": [1, True], "c": []},
    ),
    "references": (
        closed(["a"], a={"$ref": "#/$defs/pet"}, again={"$ref": "#"})
        | {
            "$defs": {
                "pet": {"anyOf": [{"$ref": "#/$defs/cat"}, closed(kind={"const": "dog"})]},
                "cat": closed(kind={"const": "cat"}, lives={"allOf": [INTEGER, {"maximum": 9}]}),
            }
        },
        {"a": {"kind": "cat", "lives": 9}, "again": {"a": {"kind": "dog"}}},
    ),
    "mappings": (
        {
            "properties": {"a": {"type": "boolean"}},
            "patternProperties": {"^n": INTEGER},
            "additionalProperties": STRING | {"maxLength": 1},
            "minProperties": 1,
        },
        {"n1": 10, "ab": "1", "a": False},
    ),
    "union with a free string": (
        closed(a={"type": ["string", "integer"], "minimum": 50}),
        {"a": "7"},
    ),
    "many": (closed(list(MANY)[:65], **MANY), dict.fromkeys(MANY)),
}


@pytest.fixture(scope="module", params=FORMATS)
def calls(request):
    return FORMATS[request.param]


@pytest.fixture(scope="module", params=["tokens", "text"])
def vocabulary(request, calls):
    """Some tokens span the markup's parts, and some spell its markers."""
    words = [">\n", "\n<", "><", '",', "},", "\n</parameter>\n", "<parameter=", "<function="]
    words += [marker[:-1] for marker in calls.markers]
    if request.param == "tokens":
        return Vocabulary(calls.markers, words)
    return Vocabulary((), [*words, *calls.markers])


def constrain(calls, vocabulary, schema, tool_choice):
    tools = [{"function": {"name": name, "parameters": schema, "strict": True}} for name in NAMES]
    options = Options(tools=tools, tool_choice=tool_choice)
    chat_format = choose_chat_format(options, "", {}, None, calls)
    grammar = write_grammar(options, chat_format, vocabulary.special_tokens)
    matcher = LLMatcher(vocabulary.tokenizer, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return chat_format, matcher


def walk(matcher, vocabulary, rng, start=""):
    """A random answer. Markup and the characters that end things are likelier than the rest."""
    matcher, text = matcher.deep_copy(), start.encode()
    assert matcher.consume_tokens(vocabulary.encode(start))
    weights = np.array([30.0 if len(each) > 1 else 0.2 for each in vocabulary.pieces])
    weights[list(b'"]},:\n<>10an')] = 10
    weights[vocabulary.eos] = 1e4
    for _ in range(20_000):
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        assert not matcher.is_error(), (text, matcher.get_error())
        allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little"))
        (token,) = rng.choices(allowed.tolist(), weights[allowed].tolist())
        if token == vocabulary.eos:
            assert matcher.is_accepting(), text
            return text.decode()
        assert matcher.consume_token(token), text
        text += vocabulary.pieces[token]
    raise AssertionError(f"no end after {text[:1000]}")


def assert_valid_calls(chat_format, text, schema):
    _, content, found = parse(chat_format, [text])
    assert found, text
    assert chat_format.calls.opening not in content, text
    for _, arguments in found:
        jsonschema.validate(json.loads(arguments), schema, format_checker=FORMAT_CHECKER)


@pytest.mark.parametrize("case", CASES)
def test_a_forced_call_fits_its_schema(calls, vocabulary, case):
    schema, rng = CASES[case][0], random.Random(0)
    chat_format, matcher = constrain(calls, vocabulary, schema, "required")
    assert_valid_calls(chat_format, walk(matcher, vocabulary, rng), schema)


@pytest.mark.parametrize("case", CASES)
def test_the_grammar_accepts_valid_calls_and_they_are_read_back(calls, vocabulary, case):
    schema, arguments = CASES[case]
    text = calls.write_calls([(name, arguments) for name in NAMES])
    for tool_choice, content in (("required", ""), ("auto", "Let me see.")):
        chat_format, matcher = constrain(calls, vocabulary, schema, tool_choice)
        assert vocabulary.rest_after(matcher, content + text) is None
        found = parse(chat_format, content + text)[2]
        assert [json.loads(each) for _, each in found] == [arguments, arguments]


def test_a_strict_call_fits_once_it_has_opened(calls, vocabulary):
    schema, rng = CASES["unions"][0], random.Random(0)
    chat_format, matcher = constrain(calls, vocabulary, schema, "auto")
    for opening in calls.openings:
        assert_valid_calls(chat_format, walk(matcher, vocabulary, rng, opening), schema)


@pytest.mark.parametrize(
    "arguments", [{}, {"a": 1}, {"A1": 1, "b": 2}, {"b": 1, "a": "x"}, {"b": 1, "c": 2, "b ": 3}]
)
def test_a_missing_misnamed_or_mistyped_argument_is_refused(calls, vocabulary, arguments):
    schema = {"properties": {"a": INTEGER, "b": INTEGER}, "required": ["b"]}
    _, matcher = constrain(calls, vocabulary, schema, "required")
    assert vocabulary.rest_after(matcher, calls.write_calls([("f", arguments)]))


def test_an_invalid_schema_gives_an_invalid_grammar(calls):
    lark = Lark({})
    rule = calls.arguments_rule(lark, closed(a={"$ref": "#/nowhere"}))
    assert "nowhere" in LLMatcher.validate_grammar(lark.finish(rule))


@pytest.mark.parametrize("day", ["2023-02-29", "1900-02-29", "2024-04-31", "0000-01-01"])
def test_a_day_that_never_was_is_refused(calls, vocabulary, day):
    _, matcher = constrain(calls, vocabulary, closed(a=STRING | {"format": "date"}), "required")
    assert vocabulary.rest_after(matcher, calls.write_calls([("f", {"a": day})]))
