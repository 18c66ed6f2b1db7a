"""Reads arguments and calls that are written in JSON, as several formats do."""

import json

from specray.api.parsing.json_text import read_members, read_string
from specray.api.parsing.parts import Parts
from specray.api.parsing.reader import FormatError, Reader, Reading

_ARGUMENT_KEYS = "arguments", "parameters"


def read_json_arguments(reader: Reader, parts: Parts, name: str) -> Reading[None]:
    """Reads a JSON object as a whole call of that tool."""
    yield from reader.expect("{")
    parts.open_call(name)
    yield from read_members(reader, parts.add_arguments)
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
            yield from read_members(reader, parts.add_arguments if name else early.append)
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
    yield from read_string(reader, pieces.append)
    return str(json.loads(f'"{"".join(pieces)}'))
