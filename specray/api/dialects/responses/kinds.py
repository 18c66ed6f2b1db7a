"""Reads an object by its `type`, as most lists in a request mix several kinds."""

from collections.abc import Mapping

from pydantic import BaseModel, BeforeValidator

from specray.errors import InvalidRequestError


def by_type(kinds: Mapping[str, type[BaseModel]], default: str = "") -> BeforeValidator:
    """Unlike a tagged union, it allows a missing `type`, and keeps the tag out of messages."""

    def read(value: object) -> BaseModel:
        if not isinstance(value, dict):
            raise ValueError("must be a JSON object")
        kind = value.get("type") or default
        if not isinstance(kind, str) or kind not in kinds:
            problem = f"the type {kind!r:.64} is not supported" if kind else "type is required"
            raise InvalidRequestError(f"{problem}; use one of {', '.join(kinds)}", param="type")
        return kinds[kind].model_validate(value | {"type": kind})

    return BeforeValidator(read)
