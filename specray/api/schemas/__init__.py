"""JSON schemas as libraries write them, made fit for llguidance.

A schema that llguidance takes is left alone. Any other is read into a normal form (`document`) and
written again with the keywords that llguidance has (`rewrite`). That may allow more than was
given, so the finished text is checked (`validation`).
"""

import functools
import json
from typing import Any

from specray.api.limits import MAX_GRAMMAR_BYTES
from specray.api.schemas.compiler import find_fault
from specray.api.schemas.deadline import Deadline, TooComplexError
from specray.api.schemas.document import Document
from specray.api.schemas.regex_search import InvalidPatternError
from specray.api.schemas.rewrite import rewrite
from specray.api.schemas.validation import find_error

_READ_SECONDS = 0.5
_CHECK_SECONDS = 0.25
_CHECK_SECONDS_PER_CHARACTER = 1e-5
_MAX_MESSAGE_LENGTH = 300


class Schema:
    """Raises only past a limit. For an invalid schema, llguidance refuses `enforced`."""

    def __init__(self, given: dict[str, Any], enforces: bool = True) -> None:
        """Without `enforces`, a grammar allows any object, and only the whole text is checked."""
        rewritten: dict[str, Any] | None = {"type": "object"}
        if enforces:
            text = json.dumps(given)
            rewritten = _rewrite(text) if len(text) <= MAX_GRAMMAR_BYTES else given
        self.enforced = given if rewritten is None else rewritten  # shared, so not to be changed
        self.is_exact = rewritten is None  # whether all that `enforced` allows is known to be valid
        self._given = given

    def find_violation(self, text: str) -> str | None:
        """How a JSON text breaks the given schema, or why that cannot be told. None if it fits."""
        message = self._find_violation(text)
        if message and len(message) > _MAX_MESSAGE_LENGTH:
            half = _MAX_MESSAGE_LENGTH // 2
            return f"{message[:half]} ... {message[-half:]}"
        return message

    def _find_violation(self, text: str) -> str | None:
        options = self._given.get("x-guidance")
        options = options if self.is_exact and isinstance(options, dict) else {}
        if options.get("lenient") or options.get("coerce_one_of"):
            return None  # the request has asked for keywords to be ignored
        try:
            value = json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
        except (ValueError, RecursionError) as error:
            return f"it is not valid JSON: {error}"
        try:
            if self._document.invalid and not self.is_exact:
                return f"the schema is invalid at {json.dumps(self._document.invalid)}"
            deadline = Deadline(_CHECK_SECONDS + _CHECK_SECONDS_PER_CHARACTER * len(text))
            found = find_error(self._document, value, deadline)
        except (TooComplexError, RecursionError, OverflowError, ValueError) as error:
            return f"it could not be checked: {error}"
        return None if found is None else f"at {found.json_path}, {found.message}"

    @functools.cached_property
    def _document(self) -> Document:
        return Document(self._given, Deadline(_READ_SECONDS))


@functools.lru_cache(256)  # agents send the same tools with every turn
def _rewrite(text: str) -> dict[str, Any] | None:
    """None if llguidance takes the schema as it is."""
    given: dict[str, Any] = json.loads(text)
    if not find_fault(given):
        return None
    # An invalid keyword is handed on alone, so that llguidance's message names it and no other.
    try:
        document = Document(given, Deadline(_READ_SECONDS))
        schema = document.invalid or rewrite(document) or given
    except InvalidPatternError as error:
        return {"pattern": error.pattern}
    except (TooComplexError, RecursionError):
        return given
    return schema | {key: given[key] for key in given.keys() & {"x-guidance"}}
