"""Llama 3: the whole answer is `{"name": ..., "parameters": ...}`, or several with semicolons."""

from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.json_calls import parse_json_calls

# Its templates give a tool's result the role `ipython`.
LLAMA3 = ToolFormat(name="llama3", template_marker="ipython", tags=None, parse=parse_json_calls)
