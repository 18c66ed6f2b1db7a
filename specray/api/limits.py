"""Bounds on a request, all well above real use. docs/api.md states them."""

from typing import Any

from specray.errors import InvalidRequestError, TooLargeError, describe_overflow

MAX_BODY_BYTES = 16 << 20
MAX_ITEMS = 500_000  # keys and values, apart from token ids
MAX_TOKEN_IDS = 3_000_000  # more than a body holds of a real vocabulary's
MAX_KEYS = 20_000  # of one object; pydantic builds an error for each that it does not know
MAX_DIGITS = 400  # the largest float has 309, and converting an integer takes quadratic time
MAX_NESTING = 64
MAX_GRAMMAR_BYTES = 256 << 10
MAX_SCHEMAS_S = 3  # of CPU time, for all of a request's tools; a real one takes a millisecond
MAX_CHOICES = 1024  # prompts times n


class TooManyItemsError(InvalidRequestError):
    """A request whose items would take too long to build, and too much memory."""

    @classmethod
    def of(cls, what: str, limit: int, items: str = "keys and values") -> "TooManyItemsError":
        return cls(f"{what} has more than {limit:,} {items}")


def check_size(num_bytes: int) -> None:
    """A request of this size is never read, but it is nearly always a prompt that has grown."""
    if num_bytes > MAX_BODY_BYTES:
        size = f"the request is larger than {MAX_BODY_BYTES >> 20} MiB"
        raise TooLargeError(describe_overflow(size, "the max_model_len that /v1/models gives"))


def check_counts(num_items: int, num_token_ids: int) -> None:
    if num_token_ids > MAX_TOKEN_IDS:
        raise TooManyItemsError.of("the request", MAX_TOKEN_IDS, "token ids")
    if num_items > MAX_ITEMS:
        raise TooManyItemsError.of("the request", MAX_ITEMS)


def check_format_size(num_bytes: int, limit: int = MAX_GRAMMAR_BYTES) -> None:
    if num_bytes > limit:
        raise InvalidRequestError(
            f"the output's format is larger than {MAX_GRAMMAR_BYTES >> 10} KiB"
        )


def is_too_deep(value: object) -> bool:
    level: list[Any] = [value] if isinstance(value, (dict, list)) else []
    for _ in range(MAX_NESTING):
        if not level:
            break
        lists = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for each in lists for child in each if isinstance(child, (dict, list))]
    return bool(level)
