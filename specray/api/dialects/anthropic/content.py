"""Turns and their content blocks, and the chat messages that they stand for."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, FailFast, Field, model_validator

from specray.api.body import Body
from specray.api.dialects.anthropic.signature import read_signature
from specray.api.dialects.http import Json

# Claude Code opens its system prompt with this line. It differs in each request, so it would keep
# the prefix cache from ever matching.
_BILLING_LINE = "x-anthropic-billing-header:"


class AnthropicBody(Body):
    ignored_keys = frozenset().union(
        # How Anthropic bills, schedules and checks.
        ("billing_policy", "block_binding", "diagnostics", "inference_geo", "speed"),
        # Ways to shorten a prompt. The model sees every turn and every tool.
        ("context_management", "defer_loading"),
        # Arguments always stream as they come.
        ("eager_input_streaming",),
        # What SDKs add to a reply, which comes back with the next turn.
        ("caller", "citations", "parsed_output", "toolset_name"),
    )


def _only(*types: str) -> BeforeValidator:
    """Names a block of any other type, where pydantic would list the fields that it lacks."""

    def check(block: object) -> object:
        if isinstance(block, dict) and (given := block.get("type")) not in types:
            raise ValueError(
                f"a block of type {given!r:.64} is not supported here, only {', '.join(types)}"
            )
        return block

    return BeforeValidator(check)


def _string_is_block(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_OR_STRING = BeforeValidator(_string_is_block)


class _Text(AnthropicBody):
    type: Literal["text"]
    text: str


class _Thinking(AnthropicBody):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class _RedactedThinking(AnthropicBody):
    """Only Anthropic can read it, so it is left out of the prompt."""

    type: Literal["redacted_thinking"]
    data: str = ""


class _ToolUse(AnthropicBody):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field(default_factory=dict)


class _ToolReference(AnthropicBody):
    """A tool that a client's search has found. The model already sees all of the tools."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


_ResultBlock = Annotated[
    _Text | _ToolReference, Field(discriminator="type"), _only("text", "tool_reference")
]


class _ToolResult(AnthropicBody):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_ResultBlock], FailFast(), _OR_STRING] = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @property
    def text(self) -> str:
        """Chat templates have no mark for a failure, so the text has to say it."""
        text = _join(block.text for block in self.content)
        has_failed = self.is_error or self.status == "failed"
        return f"Error: {text}" if has_failed and text[:5].lower() != "error" else text


_Block = Annotated[
    _Text | _Thinking | _RedactedThinking | _ToolUse | _ToolResult,
    Field(discriminator="type"),
    _only("text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
]
System = Annotated[list[Annotated[_Text, _only("text")]], FailFast(), _OR_STRING]


class Turn(AnthropicBody):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], FailFast(), _OR_STRING]

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        for block in self.content:
            owner = "user" if block.type == "tool_result" else "assistant"
            if block.type != "text" and self.role != owner:
                raise ValueError(f"a {block.type} block needs the role {owner}, not {self.role}")
        return self


def to_chat(system: System, turns: Sequence[Turn]) -> list[Json]:
    """Consecutive turns of one role are one turn."""
    opening = list(itertools.takewhile(lambda turn: turn.role == "system", turns))
    instructions = _join(map(_without_billing, _texts([*system, *_blocks(opening)])))
    messages = [{"role": "system", "content": instructions}] if instructions else []
    groups = itertools.groupby(turns[len(opening) :], lambda turn: turn.role == "assistant")
    for is_assistant, group in groups:
        run = list(group)
        messages += [_from_assistant(_blocks(run))] if is_assistant else _from_user(run)
    if messages[-1:] == [{"role": "assistant", "content": ""}]:
        messages.pop()  # there is nothing to continue
    return messages


def _from_assistant(blocks: Sequence[_Block]) -> Json:
    thoughts = [block for block in blocks if isinstance(block, _Thinking)]
    reasoning = _join(each.thinking or read_signature(each.signature) for each in thoughts)
    calls = [
        {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
        for block in blocks
        if isinstance(block, _ToolUse)
    ]
    message: Json = {"role": "assistant", "content": _join(_texts(blocks))}
    if reasoning:
        message["reasoning"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def _from_user(turns: Sequence[Turn]) -> list[Json]:
    """Results come first, since templates expect them straight after their calls.

    A system turn becomes part of what precedes it. Templates refuse a later system message, drop
    it, or move it to the top, which would change the cached prefix.
    """
    blocks = _blocks(turns)
    messages = [
        {"role": "tool", "tool_call_id": block.tool_use_id, "content": block.text}
        for block in blocks
        if isinstance(block, _ToolResult)
    ]
    text = _join(_texts(blocks))
    if messages and not any(_texts(_blocks(turn for turn in turns if turn.role == "user"))):
        # A user's message would end the tool loop, and templates then drop its reasoning.
        messages[-1]["content"] = _join([messages[-1]["content"], text])
        return messages
    return [*messages, {"role": "user", "content": text}]


def _without_billing(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text


def _blocks(turns: Iterable[Turn]) -> list[_Block]:
    return [block for turn in turns for block in turn.content]


def _texts(blocks: Iterable[_Block]) -> Iterator[str]:
    return (block.text for block in blocks if isinstance(block, _Text))


def _join(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))
