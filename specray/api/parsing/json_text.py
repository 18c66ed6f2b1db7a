"""Reads JSON, and passes it on only while it is valid: clients parse a call as it streams."""

import json
import re
from collections.abc import Callable

from specray.api.limits import MAX_NESTING
from specray.api.parsing.reader import FormatError, Reader, Reading

Receive = Callable[[str], object]
# Models put raw line breaks and tabs in strings, which JSON wants escaped.
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_ESCAPE = re.compile(r'["\\/bfnrt]|u[0-9a-fA-F]{4}')
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_SCALAR_CHARACTERS = re.compile(r"[\w.+-]*")
_SPACE = re.compile(r"[ \t\r\n]*")


def read_members(
    reader: Reader, receive: Receive, closing: str = "}", depth: int = 1
) -> Reading[None]:
    """From after an object's or a list's bracket. The closing one is consumed, but kept back."""
    if depth > MAX_NESTING:
        raise FormatError
    receive((yield from reader.span(_SPACE)))
    if (yield from reader.accept(closing)):
        return
    while True:
        if closing == "}":
            yield from _pass_on(reader, receive, '"')
            yield from read_string(reader, receive)
            yield from _pass_on(reader, receive, ":")
        yield from _read_value(reader, receive, depth)
        receive((yield from reader.span(_SPACE)))
        if (yield from reader.accept(closing)):
            return
        yield from _pass_on(reader, receive, ",")


def read_string(reader: Reader, receive: Receive) -> Reading[None]:
    """From after the opening quote, through the closing one."""
    while (yield from reader.through('"\\', lambda text: receive(text.translate(_ESCAPES)))) != '"':
        escape = ""
        while len(escape) < (5 if escape.startswith("u") else 1):
            yield from reader.peek()
            escape += reader.consume(1)
        if not _ESCAPE.fullmatch(escape):
            raise FormatError
        receive(f"\\{escape}")
    receive('"')


def _read_value(reader: Reader, receive: Receive, depth: int) -> Reading[None]:
    receive((yield from reader.span(_SPACE)))
    if not (opening := (yield from reader.accept('"', "{", "["))):
        if not _SCALAR.fullmatch(scalar := (yield from reader.span(_SCALAR_CHARACTERS))):
            raise FormatError
        receive(scalar)
        return
    receive(opening)
    if opening == '"':
        yield from read_string(reader, receive)
    else:
        closing = "}" if opening == "{" else "]"
        yield from read_members(reader, receive, closing, depth + 1)
        receive(closing)


def _pass_on(reader: Reader, receive: Receive, punctuation: str) -> Reading[None]:
    receive((yield from reader.span(_SPACE)))
    receive((yield from reader.expect(punctuation)))
