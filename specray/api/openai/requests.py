"""The bodies of OpenAI's requests."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt, field_validator, model_validator

from specray.api.backend import Query
from specray.api.params import ChatMessage, Hints, Prompt, SamplingParams, SpeculationParams
from specray.errors import InvalidRequestError
from specray.validation import Strict, parse

# Unsupported fields are refused, unless they have the value that asks for nothing.
_HARMLESS: dict[str, Any] = {"best_of": 1, "echo": False, "store": False, "suffix": ""}
_WITHOUT_EFFECT = ("user", "metadata")


class _Body(Strict):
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


class StreamOptions(_Body):
    include_usage: bool = False


class TextPart(_Body):
    type: Literal["text"]
    text: str


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    return "".join(parse(TextPart, part, InvalidRequestError).text for part in content)


class Prediction(_Body):
    type: Literal["content"]
    content: Annotated[str, BeforeValidator(_join_parts)]


class GenerationBody(_Body, SamplingParams):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    speculation: SpeculationParams | None = None
    prediction: Prediction | None = None
    cache_salt: str | None = None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def to_query(self) -> Query:
        given = {
            "prediction": self.prediction and self.prediction.content,
            "cache_salt": self.cache_salt,
        }
        hints = parse(Hints, given, InvalidRequestError)
        return Query(self.model, self.prompts(), self, self.speculation, hints, self.stream)


class CompletionBody(GenerationBody):
    prompt: list[str] | list[list[StrictInt]] = Field(min_length=1, max_length=1024)
    max_tokens: int = Field(16, ge=1, lt=2**31)

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_or_many_prompts(cls, prompt: object) -> object:
        is_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        return [prompt] if isinstance(prompt, str) or is_ids else prompt

    def prompts(self) -> list[Prompt]:
        return list(self.prompt)


class Message(_Body, ChatMessage):
    pass


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _to_completion_names(cls, values: Any) -> Any:
        """Chat has its own words for two of the sampling settings."""
        if not isinstance(values, dict):
            return values
        values = dict(values)
        wanted, num_top = values.pop("logprobs", None), values.pop("top_logprobs", None)
        if wanted not in (None, True, False):
            raise ValueError("logprobs must be true or false; top_logprobs takes the number")
        if num_top and not wanted:
            raise ValueError("top_logprobs needs logprobs: true")
        if wanted:
            values["logprobs"] = num_top or 0
        if (limit := values.pop("max_completion_tokens", None)) is not None:
            values["max_tokens"] = limit
        return values

    def prompts(self) -> list[Prompt]:
        return [[message.model_dump(exclude_none=True) for message in self.messages]]
