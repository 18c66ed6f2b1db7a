"""Reads arguments and calls that are written in JSON, as several formats do."""

import json
from collections.abc import Callable

from specray.api.parsing.parts import Parts
from specray.api.parsing.reader import FormatError, Reader, Reading

# Models put raw line breaks and tabs in strings, which JSON wants escaped.
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_ARGUMENT_KEYS = "arguments", "parameters"


def read_json_arguments(reader: Reader, parts: Parts, name: str) -> Reading[None]:
    """Reads a JSON object as a whole call of that tool."""
    yield from reader.expect("{")
    parts.open_call(name)
    yield from _read_members(reader, parts.add_arguments)
    parts.close_call()


def read_json_calls(reader: Reader, parts: Parts) -> Reading[None]:
    """Reads `{"name": ..., "arguments": ...}`, or a list of such objects."""
    if (yield from reader.expect("{", "[")) == "{":
        yield from _read_call(reader, parts)
        return
    while True:
        yield from reader.expect("{")
        yield from _read_call(reader, parts)
        if (yield from reader.expect(",", "]")) == "]":
            return


def _read_call(reader: Reader, parts: Parts) -> Reading[None]:
    """From after the object's `{`. Arguments that come before the name wait for it."""
    name, early, has_arguments = "", list[str](), False
    while True:
        key = yield from _read_word(reader)
        yield from reader.expect(":")
        if key in _ARGUMENT_KEYS and not has_arguments:
            yield from reader.expect("{")
            has_arguments = True
            if name:
                parts.open_call(name)
            yield from _read_members(reader, parts.add_arguments if name else early.append)
        elif key == "name" and not name:
            name = yield from _read_word(reader)
            parts.check_name(name)
        elif key in ("id", "type"):
            yield from _read_word(reader)
        else:
            raise FormatError
        if (yield from reader.expect(",", "}")) == "}":
            break
    if early or not has_arguments:
        parts.open_call(name)
        parts.add_arguments("".join(early))
    parts.close_call()


def _read_word(reader: Reader) -> Reading[str]:
    yield from reader.expect('"')
    pieces: list[str] = []
    yield from _read_string(reader, pieces.append)
    try:
        return str(json.loads(f'"{"".join(pieces)}'))
    except ValueError:
        raise FormatError from None


def _read_members(reader: Reader, receive: Callable[[str], object]) -> Reading[None]:
    """Passes on what stands between an object's braces, and consumes the closing one."""
    depth = 1
    while True:
        # The other characters here are JSON only within a string. Markup starts with one of them.
        found = yield from reader.until('"{}<`', receive)
        if found in "<`":
            raise FormatError
        reader.consume(1)
        depth += (found == "{") - (found == "}")
        if not depth:
            return
        receive(found)
        if found == '"':
            yield from _read_string(reader, receive)


def _read_string(reader: Reader, receive: Callable[[str], object]) -> Reading[None]:
    """From after the opening quote, through the closing one."""
    while True:
        found = yield from reader.through('"\\', lambda text: receive(text.translate(_ESCAPES)))
        receive(found)
        if found == '"':
            return
        yield from reader.peek()
        receive(reader.consume(1))
