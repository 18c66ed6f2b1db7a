"""What real chat templates write is read back. $CHAT_TEMPLATES names a folder with them."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher
from transformers.utils.chat_template_utils import render_jinja_template

from specray.api.chat_format import choose_chat_format
from specray.api.grammar import write_grammar
from specray.api.options import Options
from specray.api.reasoning_formats import find_reasoning_format
from specray.api.tool_formats import find_tool_format
from tests.support.replies import parse
from tests.support.vocabulary import Vocabulary

pytestmark = pytest.mark.skipif(
    not os.environ.get("CHAT_TEMPLATES"), reason="needs CHAT_TEMPLATES, a folder with templates"
)


class Model(NamedTuple):
    format: str
    end: str  # the token with which it ends an answer that has calls
    writes_reasoning: bool = True  # its template does, beside calls
    joint: str | None = None  # between two calls, if its template writes only one


MODELS = {
    "DeepSeek-V3.1": Model("deepseek", "<\uff5cend\u2581of\u2581sentence\uff5c>", False),
    "GLM-4.5": Model("glm", ""),
    "GLM-4.7-Flash": Model("glm", ""),
    "Kimi-K2-Thinking": Model("kimi", "<|im_end|>"),
    "Llama-3.1": Model("llama3", "<|eot_id|>", False, "; "),
    "Ministral-3-14B-Reasoning": Model("mistral", "</s>"),
    "Nemotron-3-Nano": Model("qwen3_coder", "<|im_end|>\n"),
    "Qwen3.5": Model("qwen3_coder", "<|im_end|>\n"),
    "Qwen3.6": Model("qwen3_coder", "<|im_end|>\n"),
    "gemma-4-31B-it": Model("gemma4", "<|tool_response>"),
    "gpt-oss": Model("harmony", "<|call|>", True, "<|call|><|start|>assistant"),
}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
TYPES |= {type(None): "null", list: "array", dict: "object"}

# Gemma's template writes keys bare, so they cannot be just any text.
KEYS = st.from_regex(r"[a-cA-C_é世][a-c0-9_.é世-]{0,5}", fullmatch=True)
PIECES = [*"\n\t \"\\<>{}[],:'é世😀", "123", "true", "None", "null", "</", "\\n", "<b>"]
STRINGS = st.text(max_size=8) | st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
ARGUMENTS = st.lists(st.dictionaries(KEYS, VALUES, max_size=4), min_size=1, max_size=2)
NAMES = "get_weather", "files.read-2"
SAMPLE = {
    "city": "  Tromsø\n世界\n",
    "Zip": "123",
    "days": 3,
    "empty": "",
    "metric": True,
    "near": None,
    "area": {"box": [[-1.5, 1e-07], []], "more": {}, "note": 'a "b"', "unset": None},
}


class Template:
    def __init__(self, name):
        self.name, self.model = name, MODELS[name]
        self.source = Path(os.environ["CHAT_TEMPLATES"], f"{name}.jinja").read_text()
        self.calls = find_tool_format(self.source)

    def answer(self, calls, reasoning):
        """The prompt, and what the model would have written after it."""
        if self.model.joint and len(calls) > 1:
            prompt, first = self.answer(calls[:1], reasoning)
            return prompt, first + self.model.joint + self.answer(calls[1:], "")[1]
        listed = [{"function": {"name": name, "arguments": given}} for name, given in calls]
        reply = {"role": "assistant", "content": "", "tool_calls": listed}
        if reasoning and self.model.format == "mistral":
            reply["content"] = [{"type": "thinking", "thinking": reasoning}]
        elif reasoning:
            reply |= {"reasoning_content": reasoning, "thinking": reasoning}
        # Gemma's prompt has an empty thought when thinking is off, but its history has none.
        thinks = bool(reasoning) or self.model.format == "gemma4"
        prompt, whole = self._render([], thinks), self._render([reply], thinks)
        assert whole.startswith(prompt)
        assert whole.endswith(self.model.end)
        return prompt, whole.removeprefix(prompt).removesuffix(self.model.end)

    def chat_format(self, options, prompt):
        formats = find_reasoning_format(self.source), self.calls
        return choose_chat_format(options, prompt, {}, *formats)

    def _render(self, replies, thinks):
        # Kimi's template appends to a list, which transformers refuses. Only tools' results use it.
        source = self.source.replace("tool_response_queue.ids.append(formatted_id)", "none")
        (text,), _ = render_jinja_template(
            [[{"role": "user", "content": "Hello"}, *replies]],
            chat_template=source,
            add_generation_prompt=not replies,
            enable_thinking=thinks,
            bos_token="<s>",
            eos_token="</s>",
        )
        return text


@pytest.fixture(scope="module", params=MODELS)
def template(request):
    return Template(request.param)


def options_for(calls, **options):
    tools = []
    for name, arguments in calls:
        properties = {key: {"type": TYPES[type(value)]} for key, value in arguments.items()}
        tools.append({"function": {"name": name, "parameters": {"properties": properties}}})
    return Options(tools=tools, **options)


def canonical(calls):
    """As JSON, in which true is not 1."""
    return json.dumps(calls, sort_keys=True)


def test_the_template_tells_its_format(template):
    assert template.calls.name == template.model.format


@settings(max_examples=15, deadline=None)
@given(arguments=ARGUMENTS, reasons=st.booleans(), cuts=st.lists(st.integers(0, 400), max_size=4))
@example(arguments=[SAMPLE, {}], reasons=True, cuts=[])
@example(arguments=[{}, SAMPLE], reasons=False, cuts=[])
def test_a_rendered_call_is_read_back_however_it_is_split(template, arguments, reasons, cuts):
    calls = list(zip(NAMES, arguments, strict=False))
    reasoning = "Is 1 < 2?\nJa, så." if reasons and template.model.writes_reasoning else ""
    prompt, text = template.answer(calls, reasoning)
    chat_format = template.chat_format(options_for(calls), prompt)
    cuts = sorted(cuts)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

    thought, content, found = whole = parse(chat_format, [text])

    assert canonical([(name, json.loads(each)) for name, each in found]) == canonical(calls)
    assert (thought.strip(), content) == (reasoning, "")
    assert parse(chat_format, pieces) == whole
    assert parse(chat_format, list(text)) == whole


def test_calls_are_written_as_the_template_writes_them(template):
    if template.model.format in ("harmony", "kimi"):
        pytest.skip("its template orders or numbers a call's header otherwise")
    calls = list(zip(NAMES, [SAMPLE, {}], strict=True))
    _, text = template.answer(calls, "")
    assert template.calls.write_calls(calls) == text.strip()


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("reasons", [True, False])
def test_a_forced_call_may_be_what_the_template_writes(template, has_tokens, reasons):
    calls = list(zip(NAMES, [SAMPLE, {}], strict=True))
    if template.model.format == "harmony":  # its first call ends the answer
        calls.pop()
    reasoning = "Hm." if reasons and template.model.writes_reasoning else ""
    prompt, text = template.answer(calls, reasoning)
    options = options_for(calls, tool_choice="required", reasoning_effort="low")
    chat_format = template.chat_format(options, prompt)
    vocabulary = Vocabulary(sorted(chat_format.markers) if has_tokens else ())
    grammar = write_grammar(options, chat_format, vocabulary.special_tokens)
    matcher = LLMatcher(vocabulary.tokenizer, grammar)
    # A forced answer has no line break before its first marker, or after its last.
    text = text.rstrip() if reasoning else text.strip("\n")
    assert vocabulary.rest_after(matcher, text) is None
