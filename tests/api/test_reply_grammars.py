"""What a grammar allows beside a format: reasoning before it, and calls in the model's own form."""

import json

import jsonschema
import pytest

from specray import LLM, SamplingParams, SpecrayError
from specray.api import reasoning_formats
from specray.api.tool_formats import FORMATS
from tests.support.replies import Replies, save_chat_model
from tests.support.tiny import EOS, TEMPLATE, TOOLS, edit_json

HI = [{"role": "user", "content": "hi"}]
GREEDY = SamplingParams(temperature=0, max_tokens=400)
OSLO, TIME = ("weather", {"city": "Oslo"}), ("time", {})
STRICT = [{"type": "function", "function": each["function"] | {"strict": True}} for each in TOOLS]
AGE = {"properties": {"age": {"type": "integer"}}, "required": ["age"], "type": "object"}
FORMATTED = {"response_format": {"type": "json_schema", "json_schema": {"schema": AGE}}}
REASONING = {"harmony": "harmony", "mistral": "mistral", "gemma4": "gemma4"}


class Model:
    """It says what it is told to, as far as the grammar lets it."""

    def __init__(self, folder, kind, has_tokens, template=TEMPLATE):
        name = REASONING.get(kind.name, "think")
        self.calls = kind()
        self.reasoning = next(each for each in reasoning_formats.FORMATS if each.name == name)
        markers = sorted({*kind.markers, *self.reasoning.markers}) if has_tokens else []
        self.folder = save_chat_model(folder, template, markers)
        edit_json(folder / "generation_config.json", eos_token_id=EOS)  # `<|end|>` is Harmony's
        self.settings = {"tool_call_parser": kind.name, "reasoning_parser": name}
        self.thought = f"{self.reasoning.opening}hm{self.reasoning.closing}"
        self._replies = Replies()
        self._llm = self._replies.build(self.folder, **self.settings)

    def content(self, text):
        return self.reasoning.answer_opening + text

    def answer(self, reply, sampling=GREEDY, **options):
        self._replies.queue.append(reply)
        (answer,) = self._llm.generate(HI, sampling, **options)
        calls = [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]
        return answer.reasoning, answer.text, calls


@pytest.fixture(
    scope="module",
    params=[(kind, has_tokens) for kind in FORMATS for has_tokens in (True, False)],
    ids=lambda param: f"{param[0].name}-{'tokens' if param[1] else 'text'}",
)
def model(request, tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"), *request.param)


@pytest.fixture(scope="module")
def hermes(tmp_path_factory):
    kind = next(each for each in FORMATS if each.name == "hermes")
    template = TEMPLATE + "{% if opened %}<think>\n{% endif %}"
    return Model(tmp_path_factory.mktemp("model"), kind, True, template)


def test_a_forced_call_is_in_the_models_own_format(model):
    calls = [OSLO] if model.calls.name == "harmony" else [OSLO, TIME]
    reply = model.calls.write_calls(calls)
    assert model.answer(reply, tools=TOOLS, tool_choice="required") == ("", "", calls)
    options = {"tools": TOOLS, "tool_choice": "required", "reasoning_effort": "low"}
    assert model.answer(model.thought + reply, **options) == ("hm", "", calls)


def test_a_strict_tool_binds_the_model_only_once_a_call_has_opened(model):
    free = model.content('{"name": "Bob"} <tool')
    assert model.answer(model.thought + free, tools=STRICT) == ("hm", '{"name": "Bob"} <tool', [])
    reply = model.thought + model.calls.write_calls([("weather", {"city": "Osaka"})])
    assert model.answer(reply, tools=TOOLS) == ("hm", "", [("weather", {"city": "Osaka"})])
    reply = reply.replace("Osaka", "Osxx")
    assert model.answer(reply, tools=STRICT) == ("hm", "", [OSLO])


def test_with_tools_and_a_format_the_model_may_call_or_answer(model):
    options = {"tools": TOOLS, **FORMATTED}
    assert model.answer(model.calls.write_calls([OSLO]), **options) == ("", "", [OSLO])
    assert model.answer(model.content('{"age": 3}'), **options) == ("", '{"age": 3}', [])


def test_the_model_reasons_before_a_format_only_if_asked(model):
    reply = model.thought + model.content("yes")
    shape = {"structured_outputs": {"regex": "yes|no"}}
    assert model.answer(reply, reasoning_effort="high", **shape) == ("hm", "yes", [])
    assert model.answer(reply, **shape) in [("", "yes", []), ("", "no", [])]


@pytest.mark.parametrize("variable", ["opened", "enable_thinking"])
def test_a_template_or_its_variable_opens_the_reasoning_before_a_format(hermes, variable):
    reply = "<think>" * (variable != "opened") + 'hm</think>\n\n{"age": 3}'
    answer = hermes.answer(reply, chat_template_kwargs={variable: True}, **FORMATTED)
    assert answer == ("hm", '{"age": 3}', [])


def test_a_random_models_forced_calls_fit_their_tools(model):
    llm = LLM(model.folder, **model.settings)
    schemas = {each["function"]["name"]: each["function"].get("parameters", {}) for each in TOOLS}
    sampling = SamplingParams(n=6, seed=0, max_tokens=2000, logit_bias={EOS: 9}, temperature=3)
    answers = llm.generate(HI, sampling, tools=TOOLS, tool_choice="required")
    assert {(each.finish_reason, each.text) for each in answers} == {("tool_calls", "")}
    for call in (call for each in answers for call in each.tool_calls):
        jsonschema.validate(json.loads(call.arguments), schemas[call.name])


def test_a_strict_call_that_no_grammar_can_bind_is_checked_afterwards(hermes):
    sampling = SamplingParams(temperature=0, min_tokens=1)
    assert hermes.answer(hermes.calls.write_calls([OSLO]), sampling, tools=STRICT)[2] == [OSLO]
    with pytest.raises(SpecrayError, match="weather breaks the tool's schema"):
        hermes.answer(hermes.calls.write_calls([("weather", {})]), sampling, tools=STRICT)


def test_a_strict_tool_with_an_invalid_schema_does_not_keep_the_model_from_the_others(hermes):
    broken = {"function": {"name": "odd", "strict": True, "parameters": {"$ref": "#/nowhere"}}}
    reply = hermes.calls.write_calls([("weather", {"city": "Osxx"})])
    assert hermes.answer(reply, tools=[broken, *STRICT])[2] == [OSLO]
