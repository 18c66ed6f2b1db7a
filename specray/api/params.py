"""What a request can ask for, over any protocol."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self, TypeAlias

from pydantic import Field, field_validator, model_validator

from specray.config import DraftLen, Proposers
from specray.errors import InvalidRequestError
from specray.validation import Strict

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]
TokenId = Annotated[int, Field(ge=0)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
_MAX_PROPOSERS = 64


class SamplingParams(Strict):
    """A setting left at None comes from the model's generation_config.json, or else is neutral."""

    n: int = Field(1, ge=1, le=128)
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1)  # 0 and -1 both mean off
    top_p: float | None = Field(None, ge=0, le=1)  # 0 is greedy
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    max_tokens: int | None = Field(None, ge=0, lt=2**31)  # None runs to the context's end
    stop: list[StopString] = Field([], max_length=64, fail_fast=True)
    stop_token_ids: list[TokenId] = Field([], max_length=1024, fail_fast=True)
    ignore_eos: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        """Clients send an empty string for no stop at all."""
        stops = [stop] if isinstance(stop, str) else stop
        return [each for each in stops if each != ""] if isinstance(stops, list | tuple) else stops

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})",
                param="min_tokens",
            )
        return self


class SpeculationParams(Strict):
    """A setting left at None is the server's."""

    enabled: bool | None = None
    num_tokens: DraftLen | None = None
    proposers: Proposers | None = None

    @field_validator("proposers", mode="before")
    @classmethod
    def _check_number(cls, proposers: object) -> object:
        """Otherwise pydantic would build an error for each one that is unknown."""
        if isinstance(proposers, list) and len(proposers) > _MAX_PROPOSERS:
            raise ValueError(f"must have at most {_MAX_PROPOSERS} items, not {len(proposers)}")
        return proposers
