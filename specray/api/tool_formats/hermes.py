"""Hermes and Qwen: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, amid other text."""

from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.json_calls import parse_json_calls

HERMES = ToolFormat(
    name="hermes",
    template_marker="<tool_call>",
    tags=("<tool_call>", "</tool_call>"),
    parse=parse_json_calls,
)
