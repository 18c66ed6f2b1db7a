"""A request's conversation, tools and output format, in OpenAI's shapes for every interface."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from specray.api.limits import load_json
from specray.errors import InvalidRequestError
from specray.validation import Strict, parse

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Unsupported fields are refused, unless they have the value that asks for nothing.
_HARMLESS: dict[str, Any] = {
    "annotations": [],
    "best_of": 1,
    "modalities": ["text"],
    "spaces_between_special_tokens": True,
    "store": False,
    "suffix": "",
    "use_beam_search": False,
}
# These cannot change an answer.
_WITHOUT_EFFECT = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"}
_WITHOUT_EFFECT |= {"include_obfuscation", "index"}


class Body(Strict):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            raise ValueError("must be a JSON object")
        return {
            name: value
            for name, value in values.items()
            if value is not None and value != _HARMLESS.get(name) and name not in _WITHOUT_EFFECT
        }


class _TextPart(Body):
    type: Literal["text"]
    text: str


def _joining(separator: str) -> BeforeValidator:
    def join(content: object) -> object:
        if not isinstance(content, list):
            return content
        return separator.join(parse(_TextPart, part, InvalidRequestError).text for part in content)

    return BeforeValidator(join)


class _Called(Body):
    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)

    @field_validator("arguments", mode="before")
    @classmethod
    def _decode(cls, arguments: object) -> object:
        """Clients send a JSON string, while chat templates expect the object."""
        return load_json(arguments or "{}", "it") if isinstance(arguments, str) else arguments


class _PastCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, _joining("\n")] = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_PastCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")
        return self

    def for_template(self) -> dict[str, Any]:
        fields = self.model_dump(exclude_none=True, exclude={"reasoning"})
        if self.reasoning:
            fields["reasoning_content"] = self.reasoning
        if not self.tool_calls:  # templates ask only whether the key is there
            fields.pop("tool_calls", None)
        role = "system" if self.role == "developer" else self.role
        return fields | {"role": role, "content": self.content or ""}


class Conversation(Strict):
    messages: list[ChatMessage] = Field(min_length=1)


class Function(Body):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class StructuredOutputs(Body):
    json_object: Literal[True] | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1)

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
    content: Annotated[str, _joining("")]


class Options(Body):
    """All that a request may hold beside its prompt, its sampling and its speculation."""

    prediction: str | None = None
    cache_salt: str | None = Field(None, max_length=256)
    echo: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    tools: list[Tool] = Field(default_factory=list, max_length=1024)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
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
        is_wrapped = isinstance(value, dict)
        return parse(_Prediction, value, InvalidRequestError).content if is_wrapped else value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.forces_call and not self.callable_tools:
            raise ValueError("tool_choice asks for a tool that tools does not list")
        formatted = self.response_format is not None and self.response_format.type != "text"
        if formatted and self.structured_outputs is not None:
            raise ValueError("use only one of response_format and structured_outputs")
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
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_tools(self) -> list[Function]:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, Tool):
            return [each for each in functions if each.name == self.tool_choice.function.name]
        return functions
