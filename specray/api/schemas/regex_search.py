"""Searches text for a request's own pattern, in bounded time and memory."""

import functools
from collections.abc import Callable

import regex
from llguidance import regex_to_lark
from pydantic_core import SchemaError, SchemaValidator, core_schema

from specray.api.schemas.deadline import Deadline, TooComplexError
from specray.api.schemas.regex_syntax import Group, Part, Repeat, parse, write

_MAX_SIZE = 20_000  # of a pattern whose counted repeats are written out, as both engines do
_MAX_LINEAR_STEPS = 20_000_000


class InvalidPatternError(ValueError):
    def __init__(self, pattern: str, cause: Exception) -> None:
        super().__init__(f"the pattern {pattern} is invalid: {cause}")
        self.pattern = pattern


def search(pattern: str, text: str, deadline: Deadline) -> bool:
    deadline.check()
    if len(pattern) > _MAX_SIZE:  # even parsing it would take long
        raise TooComplexError(f"the pattern {pattern} is too large")
    linear, size = _compile_linear(pattern)
    if linear and size * len(text) <= _MAX_LINEAR_STEPS:  # since it cannot be interrupted
        return linear(text)
    try:
        return compile_backtracking(pattern).search(text, timeout=deadline.check()) is not None
    except TimeoutError:
        raise TooComplexError(f"the pattern {pattern} takes too long") from None


@functools.lru_cache(64)
def _compile_linear(pattern: str) -> tuple[Callable[[str], bool] | None, int]:
    """Rust's engine, which reads a pattern just as llguidance does, but has no lookarounds."""
    try:
        size = _measure(parse(pattern), counts_optional=True)
    except ValueError:  # it may be in Rust's own syntax
        size = _MAX_SIZE
    if size > _MAX_SIZE or r"\<" in pattern or r"\>" in pattern:  # word boundaries, to Rust
        return None, size
    schema = core_schema.str_schema(pattern=regex_to_lark(pattern, "dw"), regex_engine="rust-regex")
    try:
        return SchemaValidator(schema).isinstance_python, size
    except SchemaError:
        return None, size


@functools.lru_cache(64)
def compile_backtracking(pattern: str) -> "regex.Pattern[str]":
    try:
        tree = parse(pattern)
        if _measure(tree, counts_optional=False) > _MAX_SIZE:
            raise TooComplexError(f"the pattern {pattern} is too large")
        return regex.compile(write(tree, end=r"\Z"), regex.VERSION1, cache_pattern=False)
    except (ValueError, regex.error) as error:
        raise InvalidPatternError(pattern, error) from None


def _measure(part: Part, counts_optional: bool) -> int:
    if isinstance(part, Repeat):
        count = max(part.least, 1, (part.most or 0) * counts_optional)
        return count * _measure(part.part, counts_optional)
    if isinstance(part, Group):
        return 1 + sum(_measure(each, counts_optional) for o in part.options for each in o)
    return 1
