"""Reads a request's JSON within its limits, and without holding the GIL for long.

The items are counted before any is built, since a few megabytes can hold millions. The parser calls
a Python function for each number and object, and other threads run during those calls.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import msgspec

from specray.api.limits import (
    MAX_DIGITS,
    MAX_ITEMS,
    MAX_KEYS,
    MAX_NESTING,
    MAX_TOKEN_IDS,
    TooManyItemsError,
    check_counts,
    is_too_deep,
)
from specray.errors import InvalidRequestError

_CHUNK_CHARS = 1 << 18
# Outside strings, each of true, false and null has just one of the three letters.
_UNCOUNTED = bytes(set(range(256)) - set(b'"[{,:tfn'))
_ID_FIELDS = "prompt", "tokens"


@dataclass
class _Counts:
    num_items: int = 0  # keys and values; an empty list or object counts twice
    num_containers: int = 0
    num_scalars: int = 0  # keys, strings, true, false and null


_shared: ContextVar[_Counts] = ContextVar("shared_counts")


@contextmanager
def counting_together() -> Iterator[None]:
    """Within it, all the texts that `load_json` reads share one limit on their items."""
    token = _shared.set(_Counts())
    try:
        yield
    finally:
        _shared.reset(token)


def load_body(content: bytes | bytearray) -> Any:
    """Unlike any other JSON, a body may hold token ids, which have a limit of their own."""
    try:
        text = content.decode(json.detect_encoding(content), "surrogatepass")
    except ValueError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    counts = _count(text, MAX_ITEMS + MAX_TOKEN_IDS)
    check_counts(counts.num_containers + counts.num_scalars, 0)
    if counts.num_items > MAX_ITEMS + MAX_TOKEN_IDS:
        raise TooManyItemsError.of("the request", MAX_TOKEN_IDS, "token ids or other numbers")
    body = _parse(text, "the body", counts)
    if counts.num_items > MAX_ITEMS:
        fields = [body.get(name) for name in _ID_FIELDS] if isinstance(body, dict) else []
        num_ids = sum(map(_count_ids, fields))
        check_counts(counts.num_items - num_ids, num_ids)
    return body


def load_json(text: str, what: str) -> Any:
    """For JSON that a request holds as a string."""
    counts, shared = _count(text, MAX_ITEMS), _shared.get(_Counts())
    shared.num_items += max(counts.num_items, counts.num_containers + counts.num_scalars)
    if shared.num_items > MAX_ITEMS:
        raise TooManyItemsError.of("the JSON within the request's strings", MAX_ITEMS)
    return _parse(text, what, counts)


def _count(text: str, max_items: int) -> _Counts:
    """It stops once a limit is passed. For invalid JSON, it covers all that precedes the fault."""
    counts, in_string, backslash = _Counts(num_items=1), 0, b""
    for start in range(0, len(text), _CHUNK_CHARS):
        chunk = backslash + text[start : start + _CHUNK_CHARS].encode("ascii", "replace")
        chunk = chunk.replace(b"\\\\", b"")
        backslash = b"\\" if chunk.endswith(b"\\") else b""
        parts = chunk.replace(b'\\"', b"").translate(None, _UNCOUNTED).split(b'"')
        outside = b"".join(parts[in_string::2])
        num_containers = outside.count(b"[") + outside.count(b"{")
        num_separators = outside.count(b",") + outside.count(b":")
        num_strings = (len(parts) - in_string) // 2  # that open in this chunk
        counts.num_items += num_containers + num_separators
        counts.num_containers += num_containers
        counts.num_scalars += num_strings + len(outside) - num_containers - num_separators
        in_string = (in_string + len(parts) - 1) % 2
        if counts.num_items > max_items or counts.num_containers + counts.num_scalars > MAX_ITEMS:
            break
    return counts


def _count_ids(field: object) -> int:
    """Of one list of them, or a list of such lists."""
    if not (isinstance(field, list) and field):
        return 0
    if isinstance(field[0], list):
        return sum(len(ids) for ids in field if isinstance(ids, list))
    return len(field)


def _parse(text: str, what: str, counts: _Counts) -> Any:
    def read_integer(digits: str) -> int:
        if len(digits) > MAX_DIGITS:
            raise InvalidRequestError(f"{what} has an integer of more than {MAX_DIGITS} digits")
        return int(digits)

    def read_float(digits: str) -> float:
        return float(digits)

    def check_object(members: dict[str, Any]) -> dict[str, Any]:
        if len(members) > MAX_KEYS:
            raise InvalidRequestError(f"{what} has an object of more than {MAX_KEYS:,} keys")
        return members

    too_deep = InvalidRequestError(f"{what} is nested more than {MAX_NESTING} levels deep")
    try:
        value = json.loads(
            text, parse_int=read_integer, parse_float=read_float, object_hook=check_object
        )
        if counts.num_containers > MAX_NESTING and is_too_deep(value):
            raise too_deep
        msgspec.json.encode(value)  # the quickest way to find a lone surrogate
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{what} is not valid Unicode: it has a lone surrogate") from None
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    return value
