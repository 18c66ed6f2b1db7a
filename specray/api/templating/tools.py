"""Shows a model its tools: through its template, or else in its system prompt."""

import json
from collections.abc import Sequence
from typing import Any

from specray.api.templating.jinja import Message
from specray.api.templating.traits import Traits
from specray.api.tool_formats.base import ToolFormat

ToolSpec = dict[str, Any]  # in OpenAI's shape

_INSTRUCTIONS = """\
You have access to the following tools:
<tools>
{tools}
</tools>

If the user asks for something that a tool provides, call it, in exactly this format:
{example}

For any other question, and once you have a tool's result, call nothing and answer in plain text."""


def add_tools_to_system(
    messages: Sequence[Message], tools: Sequence[ToolSpec], traits: Traits, tool_format: ToolFormat
) -> list[Message]:
    """They follow the request's system prompt, or the one that the template has by default."""
    instructions = _INSTRUCTIONS.format(
        tools="\n".join(json.dumps(_put_type_first(tool), ensure_ascii=False) for tool in tools),
        example=tool_format.write_calls([("function_name", {"argument_name": "value"})]),
    )
    system, *rest = messages
    if system["role"] != "system":
        system, rest = {"role": "system", "content": traits.default_system}, list(messages)
    content = "\n\n".join(filter(None, (system["content"], instructions)))
    return [system | {"content": content}, *rest]


def fit_tool(tool: ToolSpec, traits: Traits) -> ToolSpec:
    function = dict(tool["function"])
    if not traits.takes_tool_without_description:
        function.setdefault("description", "")
    if not traits.takes_tool_without_parameters:
        function.setdefault("parameters", {"type": "object", "properties": {}})
    properties = function.get("parameters", {}).get("properties")
    if isinstance(properties, dict) and not traits.takes_number_as_enum_default:
        properties = {name: _quote_default(schema) for name, schema in properties.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return tool | {"function": function}


def _put_type_first(tool: ToolSpec) -> ToolSpec:
    """After a schema that starts with `properties`, as LangChain's do, a small model wraps its
    arguments in that key."""
    function = tool["function"]
    if "type" not in (schema := function.get("parameters", {})):
        return tool
    return tool | {"function": function | {"parameters": {"type": schema["type"]} | schema}}


def _quote_default(schema: Any) -> Any:
    """gpt-oss's template takes the default of any choice for a string."""
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if not is_choice or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
