"""How models write tool calls. A new format is one file, and one entry in FORMATS."""

from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.deepseek import DeepSeek
from specray.api.tool_formats.gemma4 import Gemma4
from specray.api.tool_formats.glm import Glm
from specray.api.tool_formats.harmony import Harmony
from specray.api.tool_formats.hermes import Hermes
from specray.api.tool_formats.kimi import Kimi
from specray.api.tool_formats.llama3 import Llama3
from specray.api.tool_formats.mistral import Mistral
from specray.api.tool_formats.qwen3_coder import Qwen3Coder

# A template that fits several gets the first, so those that borrow Hermes' tags stand before it.
FORMATS: tuple[type[ToolFormat], ...] = (
    DeepSeek,
    Kimi,
    Harmony,
    Mistral,
    Gemma4,
    Glm,
    Qwen3Coder,
    Hermes,
    Llama3,
)


def find_tool_format(template: str) -> ToolFormat | None:
    """By a chat template's source."""
    return next((each(template) for each in FORMATS if each.template_marker in template), None)
