"""A conversation's messages, in OpenAI's shapes for every interface."""

import contextlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, FailFast, Field, TypeAdapter, field_validator, model_validator
from pydantic_core import from_json

from specray.api.body import Body
from specray.api.json_input import load_json
from specray.api.limits import TooManyItemsError
from specray.errors import InvalidRequestError
from specray.validation import Strict

# What frameworks keep beside a message, a part or a call, and no template shows.
_RECORDS = frozenset({"id", "status", "logprobs", "citations", "extras", "phase", "timestamp"})


class _TextPart(Body):
    ignored_keys = _RECORDS

    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _refusal_is_text(cls, part: Any) -> Any:
        is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
        return {"type": "text", "text": part.get("refusal")} if is_refusal else part


_PARTS: TypeAdapter[list[_TextPart]] = TypeAdapter(Annotated[list[_TextPart], FailFast()])


def joining_parts(separator: str) -> BeforeValidator:
    """For a string that may also come as a list of text parts."""

    def join(content: object) -> object:
        if not isinstance(content, list):
            return content
        return separator.join(part.text for part in _PARTS.validate_python(content))

    return BeforeValidator(join)


class _Called(Body):
    name: str
    arguments: dict[str, Any] = Field(default_factory=dict)

    @field_validator("arguments", mode="before")
    @classmethod
    def _to_object(cls, arguments: object) -> object:
        """Clients send the text that a model wrote, while chat templates expect an object.

        That text may be anything. Refusing it would end the conversation for good, so what is no
        object becomes the only value of one.
        """
        for _ in range(2):  # some clients encode the text once more
            arguments = _decode(arguments) if isinstance(arguments, str) else arguments
        if arguments is None:
            return {}
        return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _decode(text: str) -> object:
    """The value of JSON that is whole or was cut off. Any other text is returned as it is."""
    if not text.strip():
        return None
    try:
        return load_json(text, "it")
    except TooManyItemsError:
        raise
    except InvalidRequestError:
        pass
    with contextlib.suppress(ValueError):
        if _is_cut_off(encoded := text.encode()):
            # Through load_json, for its limits.
            return load_json(json.dumps(from_json(encoded, allow_partial="trailing-strings")), "it")
    return text


def _is_cut_off(text: bytes) -> bool:
    """A partial parse also stops at a mistake, and would drop all that follows in silence."""
    try:
        from_json(text)
    except ValueError as error:
        return str(error).startswith("EOF")
    return False


class _PastCall(Body):
    ignored_keys = _RECORDS

    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class ChatMessage(Body):
    ignored_keys = _RECORDS.union(
        ("type", "created", "model", "finish_reason", "usage", "token_ids"),
        ("additional_kwargs", "response_metadata", "usage_metadata", "artifact"),
        # Signed or encrypted copies of the reasoning, which only their provider can read.
        ("reasoning_details", "reasoning_items", "thinking_blocks"),
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, joining_parts("\n")] = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_PastCall] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refusal_is_content(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "refusal" not in values:
            return values
        values = dict(values)
        refusal = values.pop("refusal")
        return values | {"content": refusal} if refusal and not values.get("content") else values

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise InvalidRequestError("content is required", param="content")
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
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
