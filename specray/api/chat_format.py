"""What one answer may hold. The grammar and the parser both follow it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from specray.api.limits import MAX_GRAMMAR_BYTES, MAX_SCHEMAS_S, check_format_size
from specray.api.options import Function, Options
from specray.api.parsing.parts import CallableTool
from specray.api.reasoning_formats import HARMONY, ReasoningFormat
from specray.api.schemas import Schema
from specray.api.schemas.deadline import Deadline
from specray.api.schemas.optional import TooManyOptionalError
from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.hermes import Hermes
from specray.errors import InvalidRequestError

# Where the prompt ends: before the reply, or within its reasoning or its content.
Start = Literal["reply", "reasoning", "content"]
# Above the limit for their grammar, since that may leave out their descriptions.
_MAX_TOOLS_BYTES = 8 * MAX_GRAMMAR_BYTES


class ChatFormat(NamedTuple):
    reasoning: ReasoningFormat | None = None
    calls: ToolFormat | None = None  # None if the answer may hold no calls
    tools: Mapping[str, CallableTool] = {}
    start: Start = "reply"
    may_reason: bool = True
    max_calls: int | None = None
    has_format: bool = False  # a grammar fixes the content, so nothing within it is markup
    schema: Schema | None = None  # of the content

    @property
    def markers(self) -> set[str]:
        return {each for kind in (self.reasoning, self.calls) if kind for each in kind.markers}


def choose_plain_format(options: Options) -> ChatFormat:
    """For a prompt that is no conversation."""
    schema = options.output_schema
    if schema is not None and not options.forces_call:
        check_format_size(len(json.dumps(schema)))
    return ChatFormat(
        start="content",
        has_format=options.has_format,
        schema=None if schema is None else Schema(schema),
    )


def choose_chat_format(
    options: Options,
    prompt: str,
    last_message: Mapping[str, Any],
    reasoning: ReasoningFormat | None,
    calls: ToolFormat | None,
) -> ChatFormat:
    """Takes the prompt that the template wrote, and the template's formats."""
    functions = options.callable_tools
    if functions and not calls and not (options.forces_call or options.has_format):
        raise InvalidRequestError(
            "tools: specray does not know the format of calls in this model's chat template; "
            "name one with --tool-call-parser, or force a call with tool_choice",
            param="tools",
        )
    continued = str(last_message.get("content")) if options.continue_final_message else None
    is_free = not (options.has_format or options.forces_call)
    # Harmony's prompts all end as its reasoning does.
    has_reasoned = (
        reasoning and reasoning is not HARMONY and prompt.rstrip().endswith(reasoning.closing)
    )
    return choose_plain_format(options)._replace(
        reasoning=reasoning,
        calls=(calls or Hermes()) if functions else None,
        tools=_describe_tools(functions, options.forces_call),
        start=_find_start(prompt, reasoning, continued),
        may_reason=is_free or (options.asks_for_reasoning and not has_reasoned),
        max_calls=None if options.parallel_tool_calls else 1,
    )


def _find_start(prompt: str, reasoning: ReasoningFormat | None, continued: str | None) -> Start:
    """`continued` is the assistant's own beginning, if the request gave one."""
    if reasoning and prompt.rstrip().endswith(reasoning.opening.rstrip()):
        return "reasoning"
    if continued is None:
        return "reply"
    is_open = reasoning and reasoning.opening in continued and reasoning.closing not in continued
    return "reasoning" if is_open else "content"


def _describe_tools(functions: Sequence[Function], are_forced: bool) -> dict[str, CallableTool]:
    """Past a limit, forced tools are refused. Strict ones go free, since they may never be called.

    Their calls are still checked when complete.
    """
    parameters = [each.parameters or {"additionalProperties": False} for each in functions]
    schemas = {
        i: {"type": "object"} | parameters[i]
        for i, each in enumerate(functions)
        if are_forced or each.strict
    }
    num_bytes = sum(map(len, {json.dumps(schema) for schema in schemas.values()}))
    if are_forced:
        check_format_size(num_bytes, _MAX_TOOLS_BYTES)
    deadline = Deadline(MAX_SCHEMAS_S if num_bytes <= _MAX_TOOLS_BYTES else 0)
    read = {i: _read_schema(schema, are_forced, deadline) for i, schema in schemas.items()}
    return {
        each.name: CallableTool(each.name, parameters[i], read.get(i))
        for i, each in enumerate(functions)
    }


def _read_schema(given: dict[str, Any], is_forced: bool, deadline: Deadline) -> Schema:
    if is_forced and deadline.has_passed:
        raise InvalidRequestError(
            f"the tools' schemas take more than {MAX_SCHEMAS_S} s to compile; simplify them, or "
            "force fewer tools",
            param="tools",
        )
    try:
        return Schema(given, enforces=not deadline.has_passed)
    except TooManyOptionalError:
        if is_forced:
            raise
        return Schema(given, enforces=False)
