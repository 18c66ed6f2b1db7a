import json
import re
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from specray import LLM, SamplingParams, SpecrayError, SpeculationParams
from tests.support.scripted import says, scripted_llm
from tests.support.tiny import EOS

PLAIN = SpeculationParams(enabled=False)
NESTED = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "kind": {"enum": ["cat", "dog", None]},
        "visits": {"type": "array", "items": {"$ref": "#/$defs/visit"}, "maxItems": 3},
    },
    "required": ["name", "kind", "visits"],
    "additionalProperties": False,
    "$defs": {
        "visit": {
            "type": "object",
            "properties": {
                "day": {"type": "integer", "minimum": 1, "maximum": 31},
                "paid": {"type": "boolean"},
            },
            "required": ["day"],
            "additionalProperties": False,
        }
    },
}


@pytest.fixture(scope="module")
def llm(tiny, tiny_draft):
    return LLM(tiny, speculative_model=tiny_draft, num_speculative_tokens=4, kv_cache_tokens=512)


def generate(llm, shape, count=8, speculation=None):
    params = [SamplingParams(seed=seed, max_tokens=300, top_p=0.95) for seed in range(count)]
    return llm.generate(["x"] * count, params, speculation, structured_outputs=shape)


def test_50_sampled_answers_validate_and_equal_those_without_speculation(llm):
    answers, plain = (generate(llm, {"json": NESTED}, 50, arm) for arm in (None, PLAIN))
    assert llm._engine.scheduler.num_preemptions  # after which the matchers were rebuilt
    for answer in answers:
        jsonschema.validate(json.loads(answer.text), NESTED)
        assert answer.speculation.accepted_tokens > 10
    assert [each.token_ids for each in answers] == [each.token_ids for each in plain]
    assert len({each.text for each in answers}) > 40


def test_the_rejection_rule_keeps_to_the_schema_too(tiny, tiny_draft):
    llm = LLM(tiny, speculative_model=tiny_draft, acceptance="rejection", num_speculative_tokens=3)
    for answer in generate(llm, {"json": NESTED}):
        jsonschema.validate(json.loads(answer.text), NESTED)


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    tricks: set[Literal["sit", "beg"]] = set()


class Home(BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    doors: dict[Literal["front", "back"], bool]
    code: str = Field(json_schema_extra={"pattern": r"^(?!0)(?=.*1)[01]{3}$"})


def test_answers_fit_a_schema_that_had_to_be_rewritten(llm):
    answers = generate(llm, {"json": Home.model_json_schema()}, 16)
    homes = [Home.model_validate_json(each.text) for each in answers]
    assert len({each.text for each in answers}) > 4
    assert {home.code for home in homes} <= {"100", "101", "110", "111"}


def test_an_answer_that_breaks_what_no_grammar_can_hold_is_an_error(tiny):
    shape = {"json": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}}

    def answer(text):
        llm = scripted_llm(tiny, says([*text.encode(), EOS]))
        return llm.generate([[0]], SamplingParams(temperature=0), structured_outputs=shape)[0]

    assert answer("[1, 2]").text == "[1, 2]"
    with pytest.raises(SpecrayError, match="uniqueItems"):
        answer("[1, 1]")


def test_a_regex_and_a_choice(llm):
    assert all(
        re.fullmatch(r"[a-c]{3}-\d", each.text)
        for each in generate(llm, {"regex": "[a-c]{3}-[0-9]"})
    )
    choices = ["yes", 'a "no"\n', "é🙂"]
    assert {each.text for each in generate(llm, {"choice": choices}, 40)} <= set(choices)


def test_a_json_object_may_be_any_object(tiny):
    text = '{"a": [1, {"b": null}]}'
    script = says([*text.encode(), EOS])
    llm = scripted_llm(
        tiny, lambda context: {ord("["): 5 if len(context) == 1 else -5} | script(context)
    )
    (answer,) = llm.generate(
        [[0]], SamplingParams(temperature=0), response_format={"type": "json_object"}
    )
    assert answer.text == text


def test_forced_tokens_are_free_drafts(tiny):
    llm = LLM(tiny, proposers="none", num_speculative_tokens=8)
    (answer,) = generate(llm, {"choice": ["x" * 46]}, 1)
    assert (answer.speculation.target_steps, answer.speculation.accepted_tokens) == (7, 40)


TEXT = b'{"a": 12}'
SMALL = {"type": "object", "properties": {"a": {"type": "integer"}}, "additionalProperties": False}


@pytest.mark.parametrize("rule", ["coupled", "rejection"])
@pytest.mark.parametrize("wrong_at", range(1, len(TEXT) + 1))
def test_a_forbidden_token_anywhere_in_a_draft_or_after_the_closing_brace(tiny, rule, wrong_at):
    def target(context):
        """It would rather say what the draft says, if the grammar let it."""
        return says([*TEXT, EOS])(context) | {ord("!"): 9.0}

    draft = says([*TEXT[:wrong_at], *b"!", *TEXT[wrong_at + 1 :]], then=ord("!"))
    llm = scripted_llm(tiny, target, draft, acceptance=rule, num_speculative_tokens=12)
    llm._engine.speculator.selector.proposers.pop("grammar")
    (answer,) = llm.generate(
        [[0]], SamplingParams(max_tokens=30), structured_outputs={"json": SMALL}
    )
    assert (answer.token_ids, answer.finish_reason) == ([*TEXT, EOS], "stop")
    assert answer.speculation.drafted_tokens > answer.speculation.accepted_tokens >= len(TEXT) - 2


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"structured_outputs": {"regex": "("}}, "format is invalid"),
        ({"structured_outputs": {"json": {"type": "thing"}}}, "format is invalid"),
        ({"structured_outputs": {"json": {"$ref": "#/nowhere"}}}, "format is invalid"),
        ({"structured_outputs": {"json": {"type": "array", "uniqueItems": 3}}}, "uniqueItems"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
        ({"structured_outputs": {"regex": "a" * 300_000}}, "256 KiB"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"response_format": {"type": "json_schema"}}, "json_schema must be given"),
    ],
)
def test_a_bad_format_is_named_and_the_next_request_works(llm, options, named):
    with pytest.raises(SpecrayError, match=named):
        llm.generate("x", **options)
    assert generate(llm, {"choice": ["ok"]}, 1)[0].text == "ok"


LONG = "ab" * 100_000


@pytest.mark.parametrize(
    ("shape", "start"),
    [
        ({"choice": [LONG]}, "ab"),
        ({"choice": [f"x{LONG[:9000]}", f"y{LONG[:9000]}"]}, "[xy]ab"),
        ({"regex": "[xy](ab){100000}"}, "[xy]ab"),
        ({"regex": "((ab){90}){90}"}, "ab"),
        ({"json": {"enum": [f"x{LONG[:9000]}", f"y{LONG[:9000]}"]}}, '"[xy]ab'),
    ],
)
def test_a_long_forced_text_is_followed_without_being_tokenized_for_every_mask(llm, shape, start):
    sampling = SamplingParams(seed=0, n=3, max_tokens=20)
    answers = llm.generate("x", sampling, SpeculationParams(proposers=()), structured_outputs=shape)
    assert all(re.fullmatch(f"{start}(ab)+a?", answer.text) for answer in answers)
    assert {answer.speculation.drafted_tokens for answer in answers} == {0}  # nothing was forced
    drafted = llm.generate("x", sampling, structured_outputs=shape)
    assert [each.token_ids for each in drafted] == [each.token_ids for each in answers]


def test_a_long_forced_text_that_shows_only_within_an_answer_is_refused(llm):
    shape, sampling = {"regex": "[xy]((ab){90}){90}"}, SamplingParams(n=3, max_tokens=20)
    for stage in ("could not be followed", "is invalid"):
        with pytest.raises(SpecrayError, match=f"{stage}: it dictates more than 2048 bytes"):
            llm.generate("x", sampling, structured_outputs=shape)
