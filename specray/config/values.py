"""The types of settings, with the spellings that each takes."""

import json
import re
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

MAX_DRAFT_LEN = 32
_MULTIPLIERS = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


def _parse_draft_len(value: object) -> object:
    if value == "auto":
        return value
    if not str(value).isdecimal() or int(str(value)) > MAX_DRAFT_LEN:
        raise ValueError(f"must be 'auto' or 0 to {MAX_DRAFT_LEN}, not {str(value)[:32]!r}")
    return int(str(value))


def _split_proposers(value: object) -> object:
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",")]
    return () if value in (["none"], ("none",)) else value


def _parse_count(value: object) -> object:
    """As in vLLM, 4k is 4,000 and 4K is 4,096. Both `auto` and -1 stand for the default."""
    text = str(value).strip()
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", text):
        return int(Decimal(match[1]) * _MULTIPLIERS[match[2]])
    return None if text.lower() in ("auto", "-1") else value


def parse_json(value: object) -> object:
    """A flag gives as text what a file gives as a mapping or a list."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"must be JSON: {error}") from None


def spellings(**meanings: str) -> BeforeValidator:
    return BeforeValidator(lambda value: meanings.get(str(value), value))


Count = Annotated[int | None, BeforeValidator(_parse_count)]  # of tokens
Name = Annotated[str, Field(min_length=1)]
DraftLen = Annotated[int | Literal["auto"], BeforeValidator(_parse_draft_len)]
Proposers = Annotated[
    tuple[Literal["draft", "head", "lookup"], ...], BeforeValidator(_split_proposers)
]
