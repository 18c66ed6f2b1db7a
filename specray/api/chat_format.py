"""What one answer may hold. The grammar and the parser both follow it."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from specray.api.options import Function, Options
from specray.api.parsing.parts import CallableTool
from specray.api.reasoning_formats import HARMONY, ReasoningFormat
from specray.api.schemas import Schema
from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.hermes import Hermes
from specray.errors import InvalidRequestError

# Where the prompt ends: before the reply, or within its reasoning or its content.
Start = Literal["reply", "reasoning", "content"]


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
        tools={each.name: _callable(each, options.forces_call) for each in functions},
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


def _callable(function: Function, is_forced: bool) -> CallableTool:
    parameters: dict[str, Any] = function.parameters or {"additionalProperties": False}
    must_fit = is_forced or function.strict
    schema = Schema({"type": "object"} | parameters) if must_fit else None
    return CallableTool(function.name, parameters, schema)
