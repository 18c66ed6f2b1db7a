"""The settings chat_template, tool_call_parser and reasoning_parser."""

import shutil
from pathlib import Path

import pytest

from specray import LLM, SamplingParams
from specray.api.frontend import Frontend
from specray.api.options import Options
from specray.api.template import ChatTemplate
from specray.api.tokenizer import Tokenizer
from specray.config import EngineConfig
from specray.errors import ConfigError
from specray.prompts import Sample
from specray.resolve import resolve
from specray.resolved import ChatSettings
from specray.train.answers import Teacher
from tests.support.conversations import user

SOURCE = "{% for m in messages %}\né\n{{ m.content }}{% endfor %}\n"
PROMPT = [*"é\nhi".encode()]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_templates_file_is_needed_only_at_the_start(tiny, tmp_path, mark, newline):
    path = tmp_path / "own.jinja"
    path.write_text(mark + SOURCE, encoding="utf-8", newline=newline)
    resolved, _ = resolve(EngineConfig(model=tiny, chat_template=path), has_gpu=False)
    path.unlink()
    assert Frontend(resolved, Tokenizer(Path(tiny))).tokenize([user("hi")], Options()) == PROMPT


def test_a_base_model_takes_messages_with_a_given_template(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    llm = LLM(folder, chat_template=SOURCE)
    (answer,) = llm.generate([user("hi")], SamplingParams(max_tokens=1))
    assert answer.usage.prompt_tokens == len(PROMPT)
    assert (
        Teacher(str(folder), chat_template=SOURCE).encode(Sample(1, "", [user("hi")]), 8) == PROMPT
    )


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (None, "own.jinja is neither Jinja nor a readable file"),
        (b"", "own.jinja holds no Jinja"),
        (b"a\n{% for %}", "own.jinja, line 2"),
        (b"{{ messages | nonsense }}", "line 1: No filter named 'nonsense'"),
        (SOURCE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_template_that_cannot_work_is_refused_at_the_start(tiny, tmp_path, content, named):
    if content is not None:
        (tmp_path / "own.jinja").write_bytes(content)
    with pytest.raises(ConfigError, match=named):
        LLM(tiny, chat_template=tmp_path / "own.jinja")


@pytest.mark.parametrize(
    ("calls", "reasoning", "expected"),
    [
        (None, None, ("hermes", "think")),
        ("deepseek_v31", "mistral", ("deepseek", "mistral")),
        ("llama3", "none", ("llama3", None)),
        (None, "qwen3", ("hermes", "think")),
        ("openai", None, ("harmony", "harmony")),
        (None, "openai_gptoss", ("harmony", "harmony")),
    ],
)
def test_a_named_parser_overrides_the_templates(tiny, calls, reasoning, expected):
    settings = ChatSettings("<think><tool_call>{{ tools }}", calls, reasoning)
    template = ChatTemplate(Tokenizer(Path(tiny)), settings)
    formats = template.tool_format, template.reasoning_format
    assert tuple(each and each.name for each in formats) == expected


def test_another_parser_turns_off_both_halves_of_harmony(tiny):
    tokenizer, source = Tokenizer(Path(tiny)), "<|channel|>{{ tools }}"
    assert ChatTemplate(tokenizer, ChatSettings(source, "hermes")).reasoning_format is None
    assert ChatTemplate(tokenizer, ChatSettings(source, None, "none")).tool_format is None


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"tool_call_parser": "none"}, "must be one of .*hermes.*llama3_json"),
        ({"reasoning_parser": "deep"}, "'deep', but must be one of .*deepseek_r1.*none"),
        ({"tool_call_parser": "harmony", "reasoning_parser": "think"}, "do not go together"),
    ],
)
def test_a_wrong_parser_is_refused_at_the_start(tiny, settings, named):
    with pytest.raises(ConfigError, match=named):
        resolve(EngineConfig(model=tiny, **settings), has_gpu=False)
