"""The bodies of the Messages requests, and the Query that each stands for."""

import json
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from specray.api.dialects.anthropic.content import AnthropicBody, System, Turn, to_chat
from specray.api.dialects.http import Json
from specray.api.options import Options, ReasoningEffort
from specray.api.params import SamplingParams, SpeculationParams, StopString
from specray.api.query import Query
from specray.errors import InvalidRequestError
from specray.validation import parse

_OWN_OPTIONS = {"cache_salt", "chat_template_kwargs", "prediction", "structured_outputs"}


class _Tool(AnthropicBody):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] = Field(default_factory=list, fail_fast=True)
    strict: bool | None = None
    allowed_callers: list[Literal["direct"]] = Field(default_factory=list, fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_built_in(cls, values: Any) -> Any:
        if isinstance(values, dict) and (kind := values.get("type")) not in (None, "custom"):
            raise ValueError(
                f"a tool of type {kind!r:.64} is not supported, only custom tools, which the "
                "request describes and the client runs"
            )
        return values

    def to_chat(self) -> Json:
        lines = [] if self.description is None else [self.description]
        lines += [f"Example: {json.dumps(x, ensure_ascii=False)}" for x in self.input_examples]
        description = "\n".join(lines) if lines else None
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {"function": function | {"strict": self.strict}}


class _ToolChoice(AnthropicBody):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("name must be given exactly if the type is tool")
        return self

    def to_chat(self) -> str | Json:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _Thinking(AnthropicBody):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)  # not enforced: only max_tokens ends thinking
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class _Format(AnthropicBody):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")

    def to_chat(self) -> Json:
        return {"type": "json_schema", "json_schema": {"schema": self.content}}


class _OutputConfig(AnthropicBody):
    effort: ReasoningEffort | None = None
    format: _Format | None = None


class CountBody(AnthropicBody, SamplingParams):
    """Tokens are counted for anything that /v1/messages takes, with or without `max_tokens`."""

    model: str | None = None
    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: System = Field(default_factory=list)
    tools: list[_Tool] = Field(default_factory=list, max_length=1024, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the earlier place of output_config.format
    stop: list[StopString] = Field(
        [], max_length=64, fail_fast=True, validation_alias=AliasChoices("stop_sequences", "stop")
    )
    stream: bool = False
    speculation: SpeculationParams | None = None
    # Options checks these.
    cache_salt: Any = None
    chat_template_kwargs: Any = None
    prediction: Any = None
    structured_outputs: Any = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_thread(cls, values: Any) -> Any:
        """Before all else, since a request that continues a thread leaves out other fields."""
        if isinstance(values, dict) and values.get("thread") is not None:
            raise InvalidRequestError(
                "thread is not supported: nothing is stored here, so send the whole conversation",
                param="thread",
            )
        return values

    @model_validator(mode="after")
    def _check_one_answer(self) -> Self:
        if self.n != 1:
            raise ValueError("n is not supported: a message holds one answer")
        if self.logprobs is not None:
            raise ValueError("logprobs is not supported: a message has no place for them")
        return self

    @property
    def hides_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def to_query(self) -> Query:
        messages = to_chat(self.system, self.messages)
        if not messages:
            raise InvalidRequestError("messages: every message is empty", param="messages")
        output_format = self.output_config.format or self.output_format
        given = self.model_dump(include=_OWN_OPTIONS) | {
            "tools": [tool.to_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.to_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": output_format and output_format.to_chat(),
            "reasoning_effort": self._settle_effort(),
            "continue_final_message": messages[-1]["role"] == "assistant",
        }
        options = parse(Options, given, InvalidRequestError)
        return Query([(messages, self)], self.speculation, options, self.model, self.stream)

    def _settle_effort(self) -> ReasoningEffort | None:
        """Without a word from the request, the model reasons as its template has it."""
        effort = self.output_config.effort
        if self.thinking is None:
            return effort
        # Some of Anthropic's models take `between_tools` in place of `disabled`.
        return "none" if self.thinking.type in ("disabled", "between_tools") else effort or "medium"


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1, lt=2**31)
