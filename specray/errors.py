"""Errors whose message is meant for the user, and is shown without a traceback."""

from typing import Literal, Self

_MAX_MESSAGE_LEN = 1000


class SpecrayError(Exception):
    """The base of every error that specray raises on purpose."""

    http_status = 500
    grpc_code = "INTERNAL"
    code = "internal_error"  # in OpenAI's error body
    param: str | None = None  # the request's field that is at fault

    def __init__(self, *message: object, param: str | None = None) -> None:
        super().__init__(*message)
        self.param = param or self.param

    @property
    def brief(self) -> str:
        """For the wire. A message may quote input that is long, or not even Unicode."""
        return " ".join(str(self)[:_MAX_MESSAGE_LEN].encode(errors="replace").decode().split())


class ConfigError(SpecrayError, ValueError):
    """A setting, file or model that cannot be served."""


class VocabularyError(ConfigError):
    """A draft model whose tokens are not the target's."""


class WeightsDoNotFitError(ConfigError):
    """A rank's share of the weights is larger than its device's free memory."""


class InvalidRequestError(SpecrayError, ValueError):
    """A request that cannot be answered as it stands."""

    http_status, grpc_code, code = 400, "INVALID_ARGUMENT", "invalid_request"


class ContextOverflowError(InvalidRequestError):
    """A prompt that leaves no room for an answer."""

    @classmethod
    def of(
        cls, length: int, max_model_len: int, unit: Literal["tokens", "characters"] = "tokens"
    ) -> Self:
        """Characters are the unit for a prompt that is too long to be worth tokenizing."""
        # Agents read how much to trim from these numbers, which are in Anthropic's form.
        excess = f": {length} tokens > {max_model_len - 1} maximum" if unit == "tokens" else ""
        limit = f"{max_model_len} tokens (max_model_len), for prompt and answer together"
        return cls(describe_overflow(f"the prompt has {length} {unit}", limit, excess))


def describe_overflow(size: str, limit: str, excess: str = "") -> str:
    """Clients trim a prompt and retry only if they find their own phrase, so this has them all."""
    return (
        f"{size}, and exceeds the context window: this model's maximum context length is {limit}; "
        f"shorten the prompt (context_length_exceeded; prompt is too long{excess})"
    )


class UnknownModelError(InvalidRequestError):
    http_status, grpc_code, code = 404, "NOT_FOUND", "model_not_found"
    param = "model"


class TooLargeError(InvalidRequestError):
    http_status, code = 413, "request_too_large"


class UnauthenticatedError(SpecrayError):
    http_status, grpc_code, code = 401, "UNAUTHENTICATED", "invalid_api_key"


class OverloadedError(SpecrayError):
    http_status, grpc_code, code = 429, "RESOURCE_EXHAUSTED", "queue_full"


class UnavailableError(SpecrayError):
    """No engine could finish the request. Sending it again may work."""

    http_status, grpc_code, code = 503, "UNAVAILABLE", "unavailable"


CODES = (
    SpecrayError.code,
    InvalidRequestError.code,
    UnknownModelError.code,
    TooLargeError.code,
    UnauthenticatedError.code,
    OverloadedError.code,
    UnavailableError.code,
)
