"""Asks llguidance what it can enforce, so that no list of its abilities can go out of date."""

import functools
import json
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from specray.api.schemas.recursion import check_recursion


def find_fault(schema: dict[str, Any]) -> str:
    """Why llguidance refuses the schema; empty if it does not."""
    check_recursion(schema)
    return LLMatcher.validate_grammar(_grammar(schema))


def is_supported(schema: dict[str, Any]) -> bool:
    """A schema that no value fits is supported: llguidance leaves out a property that has it."""
    fault = find_fault(schema)
    return not fault or "Unsatisfiable schema" in fault.partition("\n")[0]


def knows_format(name: str) -> bool:
    return not _format_matcher(name).is_error()


def fits_format(text: str, name: str) -> bool:
    """By llguidance's own definition, so that the check agrees with the grammar."""
    matcher = _format_matcher(name).deep_copy()
    return matcher.consume_tokens(list(json.dumps(text).encode())) and matcher.is_accepting()


@functools.lru_cache(64)
def _format_matcher(name: str) -> LLMatcher:
    grammar = _grammar({"type": "string", "format": name})
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0)


def _grammar(schema: dict[str, Any]) -> str:
    return f"start: %json {json.dumps(schema)}"
