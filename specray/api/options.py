"""A request's tools and output format, in OpenAI's shapes for every interface."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from specray.api.body import Body
from specray.api.json_input import load_json
from specray.api.messages import joining_parts
from specray.errors import InvalidRequestError

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(Body):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class _Allowed(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = Field(max_length=1024, fail_fast=True)


class AllowedTools(Body):
    """A `tool_choice` under which the prompt shows all tools, but only these may be called."""

    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class StructuredOutputs(Body):
    json_object: Literal[True] | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)

    @field_validator("json_schema", mode="before")
    @classmethod
    def _decode(cls, schema: object) -> object:
        return load_json(schema, "the schema") if isinstance(schema, str) else schema

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("set exactly one of json_object, json, regex and choice")
        return self


class _NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    content: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # it always is


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be given exactly if that is the type")
        return self


class _Prediction(Body):
    type: Literal["content"]
    content: Annotated[str, joining_parts("")]


class Options(Body):
    """All that a request may hold beside its prompt, its sampling and its speculation."""

    prediction: str | None = None
    cache_salt: str | None = Field(None, max_length=256)
    echo: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=1024, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool = True  # `continue_final_message` turns it off
    continue_final_message: bool = False
    reasoning_effort: ReasoningEffort | None = None
    prompt_logprobs: int | None = Field(None, ge=0, le=20)
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    @field_validator("prediction", mode="before")
    @classmethod
    def _unwrap(cls, value: object) -> object:
        return _Prediction.model_validate(value).content if isinstance(value, dict) else value

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _pick_kind(cls, choice: object) -> object:
        """Left to the union, an error would list what is wrong with it as every other kind."""
        if isinstance(choice, dict):
            kind = AllowedTools if choice.get("type") == "allowed_tools" else Tool
            return kind.model_validate(choice)
        if isinstance(choice, Tool | AllowedTools) or choice in ("auto", "none", "required"):
            return choice
        raise ValueError(f"must be auto, none, required or an object, not {choice!r:.40}")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        unlisted = self._chosen_names - {tool.function.name for tool in self.tools}
        if unlisted or (self.forces_call and not self.callable_tools):
            raise InvalidRequestError(
                "tool_choice asks for a tool that tools does not list", param="tool_choice"
            )
        formatted = self.response_format is not None and self.response_format.type != "text"
        if formatted and self.structured_outputs is not None:
            raise InvalidRequestError(
                "use only one of response_format and structured_outputs", param="response_format"
            )
        return self

    @property
    def asks_for_reasoning(self) -> bool:
        """Templates know the switch by one of two names, which override `reasoning_effort`."""
        for name in ("enable_thinking", "thinking"):
            if name in self.chat_template_kwargs:
                return bool(self.chat_template_kwargs[name])
        return self.reasoning_effort not in (None, "none")

    @property
    def has_format(self) -> bool:
        formatted = self.response_format is not None and self.response_format.type != "text"
        return formatted or self.structured_outputs is not None

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """If the format is JSON."""
        shape, format_ = self.structured_outputs, self.response_format
        if format_ and format_.type != "text":
            return format_.json_schema.content if format_.json_schema else {"type": "object"}
        if shape is None:
            return None
        return {"type": "object"} if shape.json_object else shape.json_schema

    @property
    def forces_call(self) -> bool:
        if isinstance(self.tool_choice, AllowedTools):
            return self.tool_choice.allowed_tools.mode == "required"
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_tools(self) -> list[Function]:
        functions = [tool.function for tool in self.tools]
        if self.tool_choice in ("auto", "required"):
            return functions
        names = self._chosen_names
        return [each for each in functions if each.name in names]

    @property
    def _chosen_names(self) -> set[str]:
        choice = self.tool_choice
        if isinstance(choice, AllowedTools):
            return {tool.function.name for tool in choice.allowed_tools.tools}
        return {choice.function.name} if isinstance(choice, Tool) else set()
