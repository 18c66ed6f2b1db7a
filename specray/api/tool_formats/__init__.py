"""How models write tool calls. A new format is one file, and one entry in FORMATS."""

from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.hermes import HERMES
from specray.api.tool_formats.llama3 import LLAMA3

FORMATS = (HERMES, LLAMA3)  # a template that fits several gets the first
FORCED_FORMAT = LLAMA3  # the grammar of a forced call writes bare JSON, whatever the model

# Formats that have no parser, by a text that only their templates hold. Some use Hermes' tags too.
_UNPARSED = {
    "<parameter=": "qwen3_coder",
    "<arg_key>": "glm",
    "<minimax:tool_call>": "minimax",
    "tool▁call▁begin": "deepseek",
    "<|tool_call_begin|>": "kimi",
    "<|tool_call>": "gemma4",
    "<|channel|>": "harmony",
    "[TOOL_CALLS]": "mistral",
}


def name_format(template: str) -> str | None:
    """The format that a chat template's source teaches its model, or None if it has no tools."""
    names = _UNPARSED | {each.template_marker: each.name for each in FORMATS}
    otherwise = "unknown" if "tools" in template or "tool_calls" in template else None
    return next((name for marker, name in names.items() if marker in template), otherwise)


def find_format(template: str) -> ToolFormat | None:
    """That format, if it has a parser."""
    name = name_format(template)
    return next((each for each in FORMATS if each.name == name), None)
