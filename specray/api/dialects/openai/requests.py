"""The bodies of the HTTP requests."""

from typing import Any

from pydantic import Field, StrictInt, field_validator, model_validator

from specray.api.options import Body, Options
from specray.api.params import Prompt, SamplingParams, SpeculationParams
from specray.api.query import Query

Messages = list[dict[str, Any]]  # the chat template checks each


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Options, SamplingParams):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    speculation: SpeculationParams | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_older_vllm(cls, values: Any) -> Any:
        for kind in ("json", "regex", "choice") if isinstance(values, dict) else ():
            values = dict(values)
            if (shape := values.pop(f"guided_{kind}", None)) is not None:
                if values.get("structured_outputs") is not None:
                    raise ValueError(f"guided_{kind} conflicts with another output format")
                values["structured_outputs"] = {kind: shape}
        return values

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def to_query(self) -> Query:
        prompts = [(prompt, self) for prompt in self.prompts()]
        return Query(prompts, self.speculation, self, self.model, self.stream)


class CompletionBody(GenerationBody):
    prompt: list[str] | list[list[StrictInt]] = Field(min_length=1)
    max_tokens: int = Field(16, ge=0, lt=2**31)

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_or_many_prompts(cls, prompt: object) -> object:
        is_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        return [prompt] if isinstance(prompt, str) or is_ids else prompt

    def prompts(self) -> list[Prompt]:
        return list(self.prompt)


class ChatBody(GenerationBody):
    messages: Messages = Field(min_length=1)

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
        return [self.messages]


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = Field(None, min_length=1)
    add_special_tokens: bool = True  # to a prompt; a chat template writes its own
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[StrictInt]
