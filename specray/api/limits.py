"""Bounds on a request, all well above real use. docs/api.md states them."""

import json
from typing import Any

from specray.errors import InvalidRequestError, TooLargeError, describe_overflow

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
MAX_GRAMMAR_BYTES = 256 << 10
MAX_CHOICES = 1024  # prompts times n


def check_size(num_bytes: int) -> None:
    """A request of this size is never read, but it is nearly always a prompt that has grown."""
    if num_bytes > MAX_BODY_BYTES:
        size = f"the request is larger than {MAX_BODY_BYTES >> 20} MiB"
        raise TooLargeError(describe_overflow(size, "the max_model_len that /v1/models gives"))


def load_json(text: str | bytes, what: str) -> Any:
    too_deep = InvalidRequestError(f"{what} is nested more than {MAX_NESTING} levels deep")
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{what} is not valid Unicode: it has a lone surrogate") from None
    except ValueError as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if is_too_deep(value):
        raise too_deep
    return value


def is_too_deep(value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        lists = (
            each.values() if isinstance(each, dict) else each for each in level if _nests(each)
        )
        level = [child for children in lists for child in children if _nests(child)]
    return bool(level)


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)
