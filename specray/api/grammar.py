"""Writes a request's output format as a grammar for llguidance, which rank 0 then compiles."""

import json
from typing import Any

from llguidance import LLMatcher

from specray.api.limits import MAX_GRAMMAR_BYTES
from specray.api.options import Options, Tool
from specray.errors import InvalidRequestError

# With whitespace fixed, a model cannot lose itself in it, and far more tokens are forced.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
CALL_SEPARATOR = "; "


def write_grammar(options: Options) -> str:
    """Empty if the output is free."""
    grammar = _write(options)
    if len(grammar) > MAX_GRAMMAR_BYTES:
        raise InvalidRequestError(
            f"the output's format is larger than {MAX_GRAMMAR_BYTES >> 10} KiB"
        )
    return grammar


def _write(options: Options) -> str:
    shape, format_ = options.structured_outputs, options.response_format
    if options.forces_call:
        return _calls(options)
    if format_ and format_.type != "text":
        return f"start: {_json(format_.json_schema.content if format_.json_schema else None)}"
    if shape is None:
        return ""
    if shape.regex is not None:
        return LLMatcher.grammar_from_regex(shape.regex)
    if shape.choice is not None:
        return f"start: {' | '.join(map(_literal, shape.choice))}"
    return f"start: {_json(shape.json_schema)}"


def _calls(options: Options) -> str:
    """Each tool's schema is a document of its own, so that its references still resolve."""
    rules = []
    for number, function in enumerate(options.callable_tools):
        opening = _literal(f'{{"name": "{function.name}", "arguments": ')
        arguments = _json(
            {"type": "object"} | (function.parameters or {"additionalProperties": False})
        )
        rules += [
            f'call{number}: {opening} arguments{number} "}}"',
            f"arguments{number}: {arguments}",
        ]
    several = options.parallel_tool_calls and not isinstance(options.tool_choice, Tool)
    more = f"({_literal(CALL_SEPARATOR)} call)*" if several else ""
    any_call = " | ".join(f"call{number}" for number in range(len(options.callable_tools)))
    return "\n".join([f"start: call {more}", f"call: {any_call}", *rules])


def _json(schema: dict[str, Any] | None) -> str:
    schema = {"type": "object"} if schema is None else schema
    return f"%json {json.dumps({'x-guidance': _SPACING} | schema)}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
