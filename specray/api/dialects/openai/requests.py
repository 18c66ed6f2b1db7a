"""The bodies of the HTTP requests."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, StrictInt, field_validator, model_validator

from specray.api.body import Body
from specray.api.limits import MAX_CHOICES
from specray.api.options import Options
from specray.api.params import Prompt, SamplingParams, SpeculationParams
from specray.api.query import Query
from specray.errors import InvalidRequestError
from specray.validation import parse

# Without fail_fast, pydantic builds an error for every item that is wrong.
Messages = Annotated[list[dict[str, Any]], Field(fail_fast=True)]  # the chat template checks each
_Texts = Annotated[list[str], Field(fail_fast=True)]
_TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Options, SamplingParams):
    prompt_field: ClassVar[str]

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    speculation: SpeculationParams | None = None
    trace: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_older_vllm(cls, values: Any) -> Any:
        for kind in ("json", "regex", "choice") if isinstance(values, dict) else ():
            values = dict(values)
            if (shape := values.pop(name := f"guided_{kind}", None)) is not None:
                if values.get("structured_outputs") is not None:
                    raise InvalidRequestError(
                        f"{name} conflicts with another output format", param=name
                    )
                values["structured_outputs"] = {kind: shape}
        return values

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def to_query(self) -> Query:
        prompts = [(prompt, self) for prompt in self.prompts()]
        return Query(prompts, self.speculation, self, self.model, self.stream, self.trace)


class CompletionBody(GenerationBody):
    prompt_field = "prompt"

    prompt: _Texts | Annotated[list[_TokenIds], Field(fail_fast=True)] = Field(min_length=1)
    max_tokens: int = Field(16, ge=0, lt=2**31)

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_or_many_prompts(cls, prompt: object) -> object:
        is_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        if isinstance(prompt, str) or is_ids:
            return [prompt]
        are_prompts = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        if isinstance(prompt, list) and are_prompts and len(prompt) > MAX_CHOICES:
            raise ValueError(f"prompts times n is at least {len(prompt)}, above {MAX_CHOICES}")
        return prompt

    def prompts(self) -> list[Prompt]:
        return list(self.prompt)


class _ChatSampling(Body):
    """Chat's own words for two of the sampling settings, checked under those names."""

    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _check_switch(cls, wanted: object) -> object:
        if wanted not in (True, False):
            raise ValueError("must be true or false; top_logprobs takes the number")
        return wanted


class ChatBody(GenerationBody):
    prompt_field = "messages"

    messages: Messages = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _to_completion_names(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = dict(values)
        given = {name: values.pop(name, None) for name in _ChatSampling.model_fields}
        own = _ChatSampling.model_validate(given)
        if own.top_logprobs and not own.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs: true", param="top_logprobs")
        if own.logprobs:
            values["logprobs"] = own.top_logprobs
        if own.max_completion_tokens:
            values["max_tokens"] = own.max_completion_tokens
        return values

    def prompts(self) -> list[Prompt]:
        return [self.messages]


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = Field(None, min_length=1)
    add_special_tokens: bool = True  # to a prompt; a chat template writes its own
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tool_choice: Any = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None

    def to_options(self) -> Options:
        """`Options` checks the fields that change a conversation's prompt."""
        given = self.model_dump(include=set(Options.model_fields))
        return parse(Options, given, InvalidRequestError)


class DetokenizeBody(Body):
    model: str | None = None
    tokens: _TokenIds
