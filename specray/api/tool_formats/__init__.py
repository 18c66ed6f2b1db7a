"""How models write tool calls. A new format is one file, and one entry in FORMATS."""

from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.hermes import HERMES
from specray.api.tool_formats.llama3 import LLAMA3

FORMATS = (HERMES, LLAMA3)  # a template that fits several gets the first
FORCED_FORMAT = LLAMA3  # the grammar of a forced call writes bare JSON, whatever the model


def find_format(template: str) -> ToolFormat | None:
    """The format that a chat template's source teaches its model."""
    return next((each for each in FORMATS if each.template_marker in template), None)
