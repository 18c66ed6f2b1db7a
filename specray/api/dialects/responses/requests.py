"""The body of a request for a response, and the chat request that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, FailFast, Field, TypeAdapter, field_validator, model_validator

from specray.api.body import Body
from specray.api.dialects.http import Json
from specray.api.dialects.openai.requests import ChatBody
from specray.api.dialects.responses.items import Item, to_messages
from specray.api.dialects.responses.kinds import by_type
from specray.api.dialects.responses.tools import AllowedTools, NamedFunction, Tool, to_chat_tools
from specray.api.options import ReasoningEffort
from specray.api.query import Query
from specray.errors import InvalidRequestError
from specray.validation import parse

_STORES_NOTHING = "specray stores nothing, so send the whole conversation as input"
# Each with what to do instead.
_REFUSED = {
    "previous_response_id": _STORES_NOTHING,
    "conversation": _STORES_NOTHING,
    "prompt": "specray stores no prompts, so send its text as instructions or input",
    "background": "specray stores nothing, so wait for the response or stream it",
    "prompt_logprobs": "a response has no place for them, so use /v1/chat/completions",
}
# Chat's names for the fields that have another one here.
RENAMED = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}
_CHOICE: TypeAdapter[NamedFunction | AllowedTools] = TypeAdapter(
    Annotated[Any, by_type({"function": NamedFunction, "allowed_tools": AllowedTools})]
)


class _PlainFormat(Body):
    type: Literal["text", "json_object"] = "text"

    def to_chat(self) -> Json:
        return {"type": self.type}


class _SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "response"
    description: str | None = None
    content: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # it always is

    def to_chat(self) -> Json:
        return {"type": self.type, "json_schema": self.model_dump(by_alias=True, exclude={"type"})}


class _Text(Body):
    ignored_keys = frozenset({"verbosity"})  # a hint that only OpenAI's own models have learnt

    format: Annotated[
        _PlainFormat | _SchemaFormat,
        by_type({"text": _PlainFormat, "json_object": _PlainFormat, "json_schema": _SchemaFormat}),
    ] = _PlainFormat()


class _Reasoning(Body):
    # The reasoning comes in full, and the template decides how much of it later turns see.
    ignored_keys = frozenset({"summary", "generate_summary", "context"})

    effort: ReasoningEffort | None = None
    mode: Literal["standard"] | None = None


class ResponsesBody(Body):
    """Any other field is chat's to check: sampling, speculation, and specray's own options."""

    model_config = ConfigDict(extra="allow")
    ignored_keys = frozenset().union(
        ("access_programs", "client_metadata", "storage_routing", "stream_options"),
        ("max_tool_calls",),  # counts only the calls of hosted tools
        ("truncation",),  # a prompt is never cut in silence; the reply says `disabled`
    )

    model: str | None = None
    input: Annotated[list[Item], FailFast()]
    instructions: str | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=1024, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | NamedFunction | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: int | None = Field(None, ge=1, lt=2**31)
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int = Field(0, ge=0, le=20)
    include: Annotated[list[str], FailFast()] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _refuse_by_name(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for name, advice in _REFUSED.items():
            if values.get(name) is not None and values[name] is not False:
                raise InvalidRequestError(f"{name} is not supported: {advice}", param=name)
        for name, own_name in RENAMED.items():
            if values.get(name) not in (None, False):
                raise InvalidRequestError(f"{name} is called {own_name} here", param=name)
        if values.get("n") not in (None, 1):
            raise InvalidRequestError("n must be 1: a response holds one answer", param="n")
        return {name: value for name, value in values.items() if name not in _REFUSED}

    @field_validator("input", mode="before")
    @classmethod
    def _text_is_a_message(cls, given: object) -> object:
        if not isinstance(given, str | list):
            raise ValueError("must be a string or a list of items")
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _pick_kind(cls, choice: object) -> object:
        if isinstance(choice, dict):
            return _CHOICE.validate_python(choice)
        if choice not in ("auto", "none", "required"):
            raise ValueError(f"must be auto, none, required or an object, not {choice!r:.40}")
        return choice

    def to_query(self) -> Query:
        if not (messages := to_messages(self.instructions, self.input)):
            raise InvalidRequestError("input holds no message", param="input")
        choice = self.tool_choice
        chat = {
            **(self.model_extra or {}),
            **self.model_dump(
                include={"model", "parallel_tool_calls", "temperature", "top_p", "top_logprobs"}
            ),
            "messages": messages,
            "tools": to_chat_tools(self.tools),
            "tool_choice": choice if isinstance(choice, str) else choice.to_chat(),
            "response_format": self.text.format.to_chat(),
            "reasoning_effort": self.reasoning.effort,
            "max_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs > 0 or "message.output_text.logprobs" in self.include,
        }
        return parse(ChatBody, chat, InvalidRequestError).to_query()
