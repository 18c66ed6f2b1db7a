import datetime
import enum
import itertools
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from pydantic import BaseModel, Field, TypeAdapter

from specray import SpecrayError
from specray.api.lark import Lark
from specray.api.schemas import Schema, compiler
from tests.support.replies import ScriptedServer, save_chat_model
from tests.support.tiny import TEMPLATE

BYTES = LLTokenizer("byte")
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
SET = {"type": "array", "uniqueItems": True}  # which llguidance refuses


def start(schema):
    lark = Lark({})
    return LLMatcher(BYTES, lark.finish(lark.json(Schema(schema).enforced)), log_level=0)


def accepts(matcher, value):
    assert not matcher.is_error(), matcher.get_error()
    matcher = matcher.deep_copy()
    text = json.dumps(value, ensure_ascii=False)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def sample(schema, count=20):
    """Random walks through the masks, in ASCII, and with a liking for coming to an end."""
    first, rng = start(schema), random.Random(0)
    for _ in range(count):
        matcher, text = first.deep_copy(), bytearray()
        while not matcher.is_accepting():
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            assert len(text) < 5000, text
            allowed = [byte for byte in range(127) if mask[byte]]
            weights = [len(allowed) / 3 if byte in b'"]},@' else 1 for byte in allowed]
            text += bytes(rng.choices(allowed, weights))
            matcher.consume_token(text[-1])
        yield text.decode()


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Leaf(BaseModel, extra="forbid"):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel, extra="forbid"):
    kind: Literal["branch", "bough"] = "branch"
    child: "Annotated[Leaf | Branch, Field(discriminator='kind')] | None" = None


class Black(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    coat: Literal["black"] = "black"


class White(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    coat: Literal["white"] = "white"


class Keywords(BaseModel, extra="forbid"):
    oneOf: Literal["not"]
    uniqueItems: set[bool] = Field(examples=[{"$ref": "#/nowhere"}])
    pattern: dict[Literal["format", "$ref"], bool]


Cat = Annotated[Black | White, Field(discriminator="coat")]
Tree = Annotated[Leaf | Branch, Field(discriminator="kind")]
ID = "123e4567-e89b-42d3-a456-426614174000"


@pytest.mark.parametrize(
    ("kind", "valid"),
    [
        (dict[Literal["a", "b"], int], {"a": 1, "b": 2}),
        (dict[Literal["a"], bool], {"a": True}),
        (dict[Colour, Leaf], {"blue": {}}),
        (dict[Level, bool], {"1": True}),
        (dict[uuid.UUID, bool], {ID: True}),
        (dict[Annotated[str, Field(min_length=2, max_length=3)], bool], {"é.": True}),
        (dict[Annotated[str, Field(pattern="^x[a-z]*$", max_length=3)], bool], {"xyz": True}),
        (Annotated[dict[Colour, bool], Field(min_length=1, max_length=1)], {"blue": True}),
        (Tree, {"kind": "bough", "child": {"kind": "branch", "child": {"kind": "leaf"}}}),
        (Branch, {"child": {"kind": "leaf"}}),
        (Annotated[Cat | Leaf, Field(discriminator="kind")], {"kind": "cat", "coat": "white"}),
        (Keywords, {"oneOf": "not", "uniqueItems": [False], "pattern": {"$ref": True}}),
        (set[Colour], ["blue", "red"]),
        (pydantic.UUID4, ID),
        (pydantic.Base64Bytes, "YQ=="),
        (pydantic.IPvAnyAddress, "::1"),
        (tuple[bytes, pathlib.Path, datetime.date], ["a", "/b", "2024-01-31"]),
    ],
)
def test_the_grammar_for_a_type_gives_what_pydantic_reads(kind, valid):
    adapter = TypeAdapter(kind)
    schema = adapter.json_schema()
    assert accepts(start(schema), valid)
    for text in sample(schema):
        adapter.validate_json(text)
        assert Schema(schema).find_violation(text) is None


SMALL = {"enum": [0, 1, "x"]}
ABC = closed(a=SMALL, b=SMALL, c=SMALL)
OBJECTS = [
    {name: value for name, value in zip("abc", values, strict=True) if value is not None}
    for values in itertools.product([None, 0, 1, "x"], repeat=3)
]
ARRAYS = [list(each) for size in range(5) for each in itertools.product([0, 1, "x"], repeat=size)]
SCALARS = [None, True, False, -1, 0, 0.5, 1, 2, "", "x", "xy", "y"]
A_IS_X = {"properties": {"a": {"const": "x"}}}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    "schema",
    [
        ABC | {"propertyNames": {"pattern": "^(?!b)"}},
        ABC | {"propertyNames": {"anyOf": [{"const": "a"}, {"const": "c"}]}},
        ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b", "c"]}]},
        ABC | {"not": {"required": ["a", "b"]}},
        ABC | {"if": A_IS_X, "then": {"required": ["b"]}, "else": {"required": ["c"]}},
        ABC | {"dependentRequired": {"c": ["a"]}, "dependentSchemas": {"b": A_IS_X}},
        ABC | DRAFT_7 | {"dependencies": {"a": ["b"], "c": A_IS_X}},
        ABC | {"minProperties": 2, "maxProperties": 2},
        closed(a=SMALL, b={"not": {}}, c={"$ref": "#/properties/a"}),
        closed(a={"$id": "T0"} | SMALL, b={"$ref": "T0"}, c={"not": {"$ref": "T0"}}),
        closed(a={"oneOf": [{"const": 0}, STRING]}, b={"$ref": "#/properties/a/oneOf/1"})
        | {"propertyNames": STRING},
        {"allOf": [{"properties": {name: SMALL}} for name in "ab"], "unevaluatedProperties": False},
        closed(a=SMALL, b={"$ref": "#/$defs/never"}) | {"$defs": {"never": False}},
        SET | {"items": SMALL},
        SET | {"items": SMALL, "minItems": 1, "maxItems": 2},
        {"prefixItems": [STRING], "unevaluatedItems": INTEGER},
        DRAFT_7 | {"items": [STRING], "additionalItems": {"not": STRING}},
        DRAFT_4 | {"minimum": 0, "exclusiveMinimum": True, "not": STRING},
        {"not": {"enum": ["x", 1, None, True]}},
        {"not": {"anyOf": [{"type": "string", "pattern": "y$"}, {"minimum": 1, "type": "number"}]}},
        {"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308},
        {"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1},
    ],
)
def test_the_grammar_and_the_check_both_agree_with_jsonschema(schema):
    oracle, matcher = jsonschema.validators.validator_for(schema)(schema), start(schema)
    check = Schema(schema)
    assert not check.is_exact
    for value in OBJECTS + ARRAYS + SCALARS:
        assert accepts(matcher, value) == oracle.is_valid(value), value
        assert (check.find_violation(json.dumps(value)) is None) == oracle.is_valid(value), value


@pytest.mark.parametrize(
    "schema",
    [
        SET,
        {"contains": STRING, "maxContains": 2},
        {"oneOf": [INTEGER, {"minimum": 1}]},
        {"not": {"additionalProperties": INTEGER}},
        {"patternProperties": {"[ab]": INTEGER, "[bc]": {"minimum": 1}}},
        {"if": A_IS_X, "then": {"properties": {"b": True}}, "unevaluatedProperties": False},
        {"contains": STRING, "unevaluatedItems": {"const": 1}},
        {"pattern": r"^(.)\1*\b$"},
    ],
)
def test_what_the_grammar_lets_through_is_reported(schema):
    oracle, matcher = jsonschema.Draft202012Validator(schema), start(schema)
    check, values = Schema(schema), OBJECTS + ARRAYS + SCALARS
    assert not check.is_exact
    assert any(accepts(matcher, value) and not oracle.is_valid(value) for value in values)
    for value in values:
        assert accepts(matcher, value) or not oracle.is_valid(value), value
        assert (check.find_violation(json.dumps(value)) is None) == oracle.is_valid(value), value


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
PASSWORD = r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[^\w\s])(?!.*\s).{8,64}$"


@pytest.mark.parametrize(
    ("keywords", "valid"),
    [
        ({"pattern": ZOD_EMAIL}, "a.b'c@d-e.org"),
        ({"pattern": ZOD_EMAIL, "format": "email"}, "a.b@c.org"),
        ({"pattern": ZOD_EMAIL, "format": "email", "maxLength": 254}, "a.b@c.org"),
        ({"pattern": r"^(?=.*[A-Za-z])(?=.*\d)[A-Za-z\d]{8,}$"}, "Sesame42"),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.50"),  # pydantic's Decimal
    ],
)
def test_sampled_text_matches_a_pattern_with_lookaheads(keywords, valid):
    assert accepts(start(STRING | keywords), valid)
    for text in sample(STRING | keywords):
        assert re.search(keywords["pattern"], json.loads(text), re.ASCII)


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!\.)(?!.*\.\.)[ab.]+$",
        r"(?=.*a)(?=.*b)^.{3,}$",
        r"^(?!(?:ab|a)$)(?!.*aba)",
        r"^(?!\s*$).+",
        r"^(?!-)[a-]{1,3}(?<!-)$",
        r"^(?!a)[ab]+$|^(?=.*-).{2}$",
        r"^(?:(?!a\.)[ab.]+)$",
        r"^((?!ab).)*$",
        r"^[a[]\<?\Z",
    ],
)
def test_a_pattern_allows_the_same_texts_as_in_python(pattern):
    matcher = start(STRING | {"pattern": pattern})
    for size in range(4):
        for text in map("".join, itertools.product("ab.- ", repeat=size)):
            assert accepts(matcher, text) == bool(re.search(pattern, text)), text


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [INTEGER, STRING]},
        closed(uniqueItems={"const": {"not": {}}}, propertyNames=STRING | {"nullable": True}),
        {"$defs": {"unused": SET}, "type": "integer", "format": "int32"},
    ],
)
def test_a_schema_that_llguidance_takes_is_left_alone(schema):
    assert Schema(schema).enforced is schema
    assert Schema(schema).is_exact


def test_a_rewrite_keeps_the_spacing_and_the_given_schema():
    schema = SET | {"x-guidance": {"item_separator": "; "}, "items": SMALL}
    before = json.dumps(schema)
    assert start(schema).consume_tokens(list(b"[0; 1]"))
    assert json.dumps(schema) == before


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"pattern": r"^\p{L}+$"}, '"é中"'),
        ({"pattern": r"^(?=\p{Lu})[^]\u{1F600}\ud83d\ude00$"}, '"É😀😀"'),
        ({"pattern": "^[[:alpha:]]$"}, '"a"'),
        ({"pattern": "^(a+)+b$|^a*$"}, f'"{"a" * 200}"'),
        ({"multipleOf": 0.01}, "19.99"),
        ({"type": "string", "nullable": True}, "null"),
        ({"type": "string", "required": True, "minimum": "irrelevant"}, '"a"'),
        ({"oneOf": [STRING | {"format": "date"}, STRING | {"format": "ipv4"}]}, '"2024-01-31"'),
        (SET, "[1, true, [0], [false]]"),
        (SET | {"x-guidance": {"lenient": True}}, "[1, 1]"),
    ],
)
def test_valid_text_is_no_violation(schema, text):
    assert Schema(schema).find_violation(text) is None


def doubling(keyword, depth=40):
    """Each definition refers twice to the next."""
    levels = {str(n): {keyword: [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(depth)}
    return {"$defs": levels | {str(depth): SET}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("schema", "text", "message"),
    [
        (closed(a=SET), '{"a": [{"b": 1}, {"b": 1.0}]}', r"at \$\.a, .* uniqueItems"),
        (closed(), '{"a": 1}', "'a' is not allowed"),
        ({"pattern": r"^(?=a)\w$"}, r'"a\n"', "does not match"),
        ({"pattern": r"^\d$"}, '"٣"', "does not match"),
        ({"format": "date"}, '"2024-13-01"', "format date"),
        ({"multipleOf": 0.01}, "19.995", "not a multiple"),
        ({"maxLength": 1}, f'"{"a" * 9999}"', "is too long"),
        (SET, "[1,", "not valid JSON"),
        (SET, "[NaN]", "not valid JSON"),
        ({"pattern": "^(?=a)(a|aa)+$"}, f'"{"a" * 200}b"', "takes too long"),
        ({"pattern": "(?=a)((a{999}){999}){999}"}, '"a"', "too large"),
        (SET | {"$ref": "#"}, "[]", "refers to itself"),
        (doubling("allOf"), "[]", "takes too long"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_violation_has_a_short_message(schema, text, message):
    violation = Schema(schema).find_violation(text)
    assert re.search(message, violation)
    assert len(violation) < 400


class Words:
    """A vocabulary of long tokens, over which a mask costs far more than over bytes."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self):
        rng = random.Random(0)
        words = {bytes(rng.choices(b"abcABC012-", k=rng.randint(2, 16))) for _ in range(5000)}
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<end>", *sorted(words)]

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


def test_lookaheads_too_costly_to_follow_are_left_to_the_check():
    schema, lark = Schema(STRING | {"pattern": PASSWORD}), Lark({})
    limits = LLParserLimits(step_lexer_fuel=compiler._STEP_LEXER_FUEL)
    grammar = lark.finish(lark.json(schema.enforced))
    matcher = LLMatcher(LLTokenizer(TokenizerWrapper(Words())), grammar, limits=limits)
    for byte in b'"Sesame-42"':
        matcher.compute_bitmask()
        assert matcher.consume_token(byte), matcher.get_error()
    assert "does not match" in schema.find_violation('"Sesame 42!"')


def chain(length):
    arrays = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"$defs": arrays | {str(length): INTEGER}, "$ref": "#/$defs/0"}


def test_a_schema_that_would_overflow_the_compilers_stack_is_refused():
    assert Schema(chain(100)).is_exact
    with pytest.raises(SpecrayError, match="too many different references"):
        Schema(chain(3000))
    with pytest.raises(SpecrayError, match="different names"):
        Schema({"required": [f"{n:x}" for n in range(30_000)]})


def test_a_schema_too_large_to_multiply_out_is_still_followed_and_checked():
    rules = [{"if": {"required": [f"a{n}"]}, "then": {"required": [f"b{n}"]}} for n in range(30)]
    schema = {"type": "object", "properties": {"c": INTEGER}, "allOf": rules}
    assert accepts(start(schema), {"c": 1})
    assert not accepts(start(schema), {"c": "x"})
    assert "'b7' is a required" in Schema(schema).find_violation('{"a7": 1}')


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"type": "thing"}, "Invalid type: thing"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"$ref": "other.json"}, "other.json"),
        ({"pattern": "(a"}, "unclosed group"),
        ({"minLength": -1}, "minLength"),
        ({"oneOf": {}}, "oneOf must be an array"),
        ({"not": 3}, '"not"'),
    ],
)
def test_an_invalid_schema_is_refused_for_its_own_fault(fault, named):
    schema = closed(a=SET, b=fault)
    assert named in start(schema).get_error().partition("| start")[0]
    assert "invalid" in Schema(schema).find_violation('{"b": "a"}')


def test_a_forced_call_that_breaks_its_schema_is_an_error(tmp_path):
    function = {"name": "f", "parameters": closed(ids=SET | {"items": INTEGER})}
    body = {
        "messages": [{"role": "user", "content": "x"}],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": "required",
    }
    call = '<tool_call>\n{"name": "f", "arguments": {"ids": [1, %d]}}\n</tool_call>'
    with ScriptedServer(save_chat_model(tmp_path, "{# <tool_call> #}" + TEMPLATE)) as server:
        server.will_say(call % 2, call % 1)
        good, bad = (server.http.post("/v1/chat/completions", json=body) for _ in range(2))
    (made,) = good.json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == {"ids": [1, 2]}
    assert bad.status_code == 400
    assert "uniqueItems" in bad.json()["error"]["message"]
