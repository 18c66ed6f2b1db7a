"""Asks llguidance what it can enforce, so that no list of its abilities can go out of date."""

import functools
import itertools
import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from specray.api.schemas.optional import check_optional
from specray.api.schemas.recursion import check_recursion

_STEP_LEXER_FUEL = 200_000  # what rank 0's matchers may spend on one mask


class _Vocabulary:
    """Bytes, and long tokens that mix kinds of characters. It stands in for a model's."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self) -> None:
        pairs = itertools.product("aA0-. é中", repeat=2)
        words = [(first + second * 15).encode() for first, second in pairs]
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<end>", *words]

    def __call__(self, text: str | bytes) -> list[int]:
        return list(text.encode() if isinstance(text, str) else text)


_TOKENIZER = LLTokenizer(TokenizerWrapper(_Vocabulary()))


def find_fault(schema: dict[str, Any]) -> str:
    """Why llguidance refuses the schema; empty if it does not."""
    check_recursion(schema)
    check_optional(schema)
    return LLMatcher.validate_grammar(_grammar(schema))


def is_supported(schema: dict[str, Any]) -> bool:
    """A schema that no value fits is supported: llguidance leaves out a property that has it."""
    fault = find_fault(schema)
    return not fault or "Unsatisfiable schema" in fault.partition("\n")[0]


def is_affordable(string: dict[str, Any]) -> bool:
    """An intersection of patterns may compile, and then run out of fuel within the string."""
    limits = LLParserLimits(step_lexer_fuel=_STEP_LEXER_FUEL // 2)  # leaves a margin
    matcher = LLMatcher(_TOKENIZER, _grammar(string), log_level=0, limits=limits)
    if matcher.is_error():
        return is_supported(string) and bool(find_fault(string))  # no text fits, so none is lexed
    matcher.consume_token(ord('"'))
    matcher.compute_bitmask()
    return not matcher.is_error()


def knows_format(name: str) -> bool:
    return not _format_matcher(name).is_error()


def fits_format(text: str, name: str) -> bool:
    """By llguidance's own definition, so that the check agrees with the grammar."""
    matcher = _format_matcher(name).deep_copy()
    return matcher.consume_tokens(list(json.dumps(text).encode())) and matcher.is_accepting()


@functools.lru_cache(64)
def _format_matcher(name: str) -> LLMatcher:
    grammar = _grammar({"type": "string", "format": name})
    return LLMatcher(_TOKENIZER, grammar, log_level=0)


def _grammar(schema: dict[str, Any]) -> str:
    return f"start: %json {json.dumps(schema)}"
