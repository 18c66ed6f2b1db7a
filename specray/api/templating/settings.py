"""The settings that replace a model's chat template, or the formats that follow from it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from jinja2 import TemplateSyntaxError

from specray.api import reasoning_formats, tool_formats
from specray.api.reasoning_formats import HARMONY, ReasoningFormat, find_reasoning_format
from specray.api.templating.jinja import compile_template
from specray.api.tool_formats import find_tool_format
from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.harmony import Harmony
from specray.config import EngineConfig
from specray.errors import ConfigError
from specray.resolved import ChatSettings

FormatT = TypeVar("FormatT")

_TOOL_FORMATS = {name: each for each in tool_formats.FORMATS for name in (each.name, *each.aliases)}
_REASONING_FORMATS: dict[str, ReasoningFormat | None] = {
    "none": None,
    **{name: each for each in reasoning_formats.FORMATS for name in (each.name, *each.aliases)},
}


def resolve_chat(config: EngineConfig) -> ChatSettings:
    """Reads the template, and refuses what could otherwise fail only once a request came."""
    source = _read_source(config.chat_template) if config.chat_template else None
    settings = ChatSettings(source, config.tool_call_parser, config.reasoning_parser)
    choose_formats(source or "", settings)
    return settings


def _read_source(given: str) -> str:
    source, name = given, "chat_template"
    if not _is_jinja(given):
        name = f"chat_template {given}"
        try:
            source = Path(given).expanduser().read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError(f"{name} is not UTF-8 text; save it in that encoding") from None
        except (OSError, ValueError, RuntimeError) as error:  # the last is for an unknown ~user
            raise ConfigError(f"{name} is neither Jinja nor a readable file: {error}") from None
        if not _is_jinja(source):
            raise ConfigError(f"{name} holds no Jinja, so it would leave out the messages")
    try:
        compile_template(source)
    except TemplateSyntaxError as error:
        raise ConfigError(f"{name}, line {error.lineno}: {error.message}") from None
    return source


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def choose_formats(
    source: str, settings: ChatSettings
) -> tuple[ToolFormat | None, ReasoningFormat | None]:
    """Refuses a name that no format has."""
    calls, reasoning = find_tool_format(source), find_reasoning_format(source)
    calls_name, reasoning_name = settings.tool_call_parser, settings.reasoning_parser
    if calls_name:
        calls = _look_up("tool_call_parser", calls_name, _TOOL_FORMATS)(source)
    if reasoning_name:
        reasoning = _look_up("reasoning_parser", reasoning_name, _REASONING_FORMATS)
    if isinstance(calls, Harmony) == (reasoning is HARMONY):
        return calls, reasoning

    # Harmony is the format of both or of neither, so the one that was named decides.
    if calls_name and reasoning_name:
        raise ConfigError(
            f"tool_call_parser {calls_name} and reasoning_parser {reasoning_name} do not go "
            "together, since harmony is the format of both; leave one out"
        )
    if reasoning_name:
        return Harmony(source) if reasoning is HARMONY else None, reasoning
    return calls, HARMONY if isinstance(calls, Harmony) else None


def _look_up(setting: str, name: str, formats: Mapping[str, FormatT]) -> FormatT:
    if name not in formats:
        names = ", ".join(sorted(formats))
        raise ConfigError(f"{setting} is {name!r:.60}, but must be one of {names}")
    return formats[name]
