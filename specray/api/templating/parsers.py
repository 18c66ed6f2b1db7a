"""The formats in which replies are read: the template's, unless the settings name others."""

from collections.abc import Sequence
from typing import TypeVar

from specray.api import reasoning_formats, tool_formats
from specray.api.reasoning_formats import HARMONY, ReasoningFormat, find_reasoning_format
from specray.api.tool_formats import find_tool_format
from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.harmony import Harmony
from specray.errors import ConfigError
from specray.resolved import ChatSettings

FormatT = TypeVar("FormatT", type[ToolFormat], ReasoningFormat)


def choose_formats(
    source: str, settings: ChatSettings
) -> tuple[ToolFormat | None, ReasoningFormat | None]:
    """Refuses a name that no format has. Harmony is one format for both calls and reasoning."""
    calls, reasoning = find_tool_format(source), find_reasoning_format(source)
    calls_name, reasoning_name = settings.tool_call_parser, settings.reasoning_parser
    if calls_name:
        calls = _look_up("tool_call_parser", calls_name, tool_formats.FORMATS)(source)
    if reasoning_name == "none":
        reasoning = None
    elif reasoning_name:
        reasoning = _look_up("reasoning_parser", reasoning_name, reasoning_formats.FORMATS, "none")

    has_harmony = isinstance(calls, Harmony), reasoning is HARMONY
    if calls_name and reasoning_name and any(has_harmony) and not all(has_harmony):
        raise ConfigError(
            f"tool_call_parser {calls_name} and reasoning_parser {reasoning_name} do not go "
            "together, since harmony is the format of both; leave one out"
        )
    if (calls_name and has_harmony[0]) or (reasoning_name and has_harmony[1]):
        return Harmony(source), HARMONY
    return calls, reasoning


def _look_up(setting: str, name: str, formats: Sequence[FormatT], *others: str) -> FormatT:
    by_name = {known: each for each in formats for known in (each.name, *each.aliases)}
    if name not in by_name:
        names = ", ".join(sorted([*by_name, *others]))
        raise ConfigError(f"{setting} is {name!r:.60}, but must be one of {names}")
    return by_name[name]
