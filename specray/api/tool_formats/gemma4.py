"""Gemma 4: `<|tool_call>call:NAME{key:value}<tool_call|>`, with strings between quote tokens."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from specray.api.lark import Lark
from specray.api.parsing.parts import Parts
from specray.api.parsing.reader import FormatError, Reader, Reading
from specray.api.tool_formats.base import NAME, ToolFormat
from specray.api.tool_formats.gemma4_syntax import AFTER_VALUE, QUOTE, GemmaRules, write_value
from specray.api.tool_formats.shared.untyped_values import JSON_WORDS, PYTHON_WORDS, escape

_CLOSING_BRACKETS = {"{": "}", "[": "]"}
_KEY = re.compile(r"[^:<]*")
_BARE = re.compile(r'[^,{}\[\]<"]*')
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORDS = {word: json.dumps(value) for word, value in (JSON_WORDS | PYTHON_WORDS).items()}


class Gemma4(ToolFormat):
    name = "gemma4"
    template_marker = opening = separator = "<|tool_call>"
    tail = "<tool_call|>"
    markers = (opening, tail, QUOTE)
    trailers = (tail,)
    escapes_strings = False

    def read_calls(self, reader: Reader, parts: Parts) -> Reading[None]:
        yield from reader.expect(self.opening)
        yield from reader.expect("call:")
        yield from reader.skip_space()
        name = yield from reader.span(NAME)
        yield from reader.expect("{")
        parts.open_call(name)
        yield from _read_members(reader, parts.add_arguments)
        parts.close_call()

    def head(self, name: str) -> str:
        return f"call:{name}"

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return write_value(arguments)

    def arguments_rule(self, lark: Lark, schema: dict[str, Any]) -> str:
        return GemmaRules(lark).arguments(schema)


def _read_members(reader: Reader, receive: Callable[[str], object]) -> Reading[None]:
    """Passes on as JSON what stands between the arguments' braces, and consumes the closing one."""
    brackets, is_first = ["}"], True  # those that are still to be closed
    while True:
        yield from reader.skip_space()
        if not is_first and not (yield from reader.sees(brackets[-1])):
            yield from reader.expect(",")
            yield from reader.skip_space()
        if (yield from reader.accept(brackets[-1])):
            closed, is_first = brackets.pop(), False
            if not brackets:
                return
            receive(closed)
            continue
        receive("" if is_first else ", ")
        if brackets[-1] == "}":
            key, bare = yield from _read_key(reader)
            receive(f'"{escape(key)}": ')
        else:
            bare = (yield from reader.span(_BARE)).strip()
        is_first = False
        if bare:
            receive(_to_scalar(bare) or f'"{escape(bare)}"')
        elif (found := (yield from reader.expect("{", "[", QUOTE, '"'))) in _CLOSING_BRACKETS:
            receive(found)
            brackets.append(_CLOSING_BRACKETS[found])
            is_first = True
        else:
            receive('"')
            yield from (_read_string if found == QUOTE else _read_json_string)(reader, receive)
            receive('"')


def _read_key(reader: Reader) -> Reading[tuple[str, str]]:
    """Also returns the value if it has no quotes or brackets, since keys may contain colons."""
    if quote := (yield from reader.accept(QUOTE, '"')):
        pieces: list[str] = []
        yield from reader.through([quote], pieces.append)
        yield from reader.expect(":")
        return "".join(pieces), (yield from reader.span(_BARE)).strip()
    key = yield from reader.span(_KEY)
    yield from reader.expect(":")
    rest = (yield from reader.span(_BARE)).rstrip()
    more, colon, last = rest.rpartition(":")
    if colon and (not last or _to_scalar(last.strip())):
        return f"{key}:{more}", last.strip()
    return key.rstrip(), rest.lstrip()


def _to_scalar(text: str) -> str | None:
    return text if _NUMBER.fullmatch(text) else _WORDS.get(text)


def _read_string(reader: Reader, receive: Callable[[str], object]) -> Reading[None]:
    """Nothing is escaped, so a quote ends the string only where the call goes on after it."""
    while True:
        yield from reader.through([QUOTE], lambda text: receive(escape(text)))
        space = yield from reader.skip_space()
        if (yield from reader.sees(*AFTER_VALUE)):
            return
        receive(escape(QUOTE + space))


def _read_json_string(reader: Reader, receive: Callable[[str], object]) -> Reading[None]:
    """The model sometimes falls back on JSON's quotes and escapes."""
    while (yield from reader.through('"\\', lambda text: receive(escape(text)))) != '"':
        if (yield from reader.peek()) not in '"\\/bfnrtu':
            raise FormatError
        receive("\\" + reader.consume(1))
