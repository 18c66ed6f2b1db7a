"""Turns a value that a model wrote as bare text into JSON, by the types that its schema allows."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence

from specray.api.schemas import Schema
from specray.api.tool_formats.shared.shapes import TYPES, Shape, type_of

JSON_WORDS = {"true": True, "false": False, "null": None}
PYTHON_WORDS = {"True": True, "False": False, "None": None}
_FIRST_CHARACTERS = {"array": "[", "object": "{", "integer": "-0123456789", "number": "-0123456789"}
_MAX_HEAD = 32  # a value that may still be JSON at this length is held to its end
_MAX_PYTHON = 10_000  # characters; Python's parser takes far more memory than JSON's
_ESCAPE = re.compile(r"\\.", re.DOTALL)


def escape(text: str) -> str:
    """As it stands between JSON's quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class UntypedValue:
    """Passes a string on as it comes. Other values wait for their end, as they may not parse."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        words: Mapping[str, bool | None],
        is_strict: bool,
        receive: Callable[[str], object],
    ) -> None:
        """The value has one of the `shapes`. `words` are no strings, where both would fit."""
        self._shapes = shapes
        self._words = words
        self._is_strict = is_strict
        self._receive = receive
        self._variants = [variant for shape in shapes for variant in shape.variants]
        self._types = {name for each in self._variants for name in each.types} or set(TYPES)
        if any(True in each.get("nullable") for each in self._variants):  # OpenAPI's keyword
            self._types.add("null")
        self._is_string = False
        self._head = ""
        self._held: list[str] = []
        self._num_scanned = 0  # of the held pieces
        self._num_quotes = 0  # in those

    def add(self, text: str) -> None:
        if self._is_string:
            self._receive(escape(text))
            return
        self._held.append(text)
        self._head = (self._head + text)[:_MAX_HEAD]
        if "string" in self._types and not self._may_be_other():
            self._start_string()

    def end(self) -> None:
        if not self._is_string:
            if converted := self._convert("".join(self._held)):
                self._receive(converted)
                return
            self._start_string()
        self._receive('"')

    def is_within_json_string(self) -> bool:
        """Only a grammar ensures that quotes come in pairs, so without one the answer is no."""
        if not self._is_strict or "string" in self._types:
            return False
        new, self._num_scanned = "".join(self._held[self._num_scanned :]), len(self._held)
        self._num_quotes += _ESCAPE.sub("", new).count('"')
        return self._num_quotes % 2 == 1

    def _start_string(self) -> None:
        self._is_string = True
        self._receive('"' + escape("".join(self._held)))

    def _may_be_other(self) -> bool:
        if self._types == {"string"}:
            return False
        head = self._head.strip()
        first = "".join(_FIRST_CHARACTERS.get(name, "") for name in self._types)
        first += '"' * (self._types == TYPES)
        return head[:1] in first or any(word.startswith(head) for word in self._words)

    def _convert(self, text: str) -> str | None:
        """The JSON for it, unless it is to be a string."""
        may_be_string, bare = "string" in self._types, text.strip()
        converted = _to_json(bare, self._words) if may_be_string else _repair(bare)
        if not converted:
            return None
        if self._types == TYPES:
            return converted if self._fits(converted) else None
        value = json.loads(converted)
        if isinstance(value, str) or type_of(value) not in self._types:
            return None
        if not may_be_string:
            return converted
        # A template writes no whitespace around a number or a word, so that is a string's own.
        is_padded = bare != text and not isinstance(value, list | dict)
        is_allowed = value is None or any(each.allows(value) for each in self._variants)
        return converted if is_allowed and not is_padded and self._fits(converted) else None

    def _fits(self, converted: str) -> bool:
        """A grammar may have let it through as a string, though it breaks its type's rules."""
        if not (self._is_strict and self._shapes):
            return True
        return any(not Schema(each.document()).find_violation(converted) for each in self._shapes)


def _to_json(text: str, words: Mapping[str, bool | None]) -> str | None:
    if text in words:
        return json.dumps(words[text])
    try:
        json.loads(text, parse_constant=int)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        return None
    return text


def _repair(text: str) -> str | None:
    """Models also write Python's literals, and raw line breaks in JSON's strings."""
    if converted := _to_json(text, PYTHON_WORDS):
        return converted
    try:
        try:
            value = json.loads(text, strict=False)
        except ValueError:
            if len(text) > _MAX_PYTHON or not text.startswith(("[", "{")):
                return None
            value = ast.literal_eval(text)
        return _to_json(json.dumps(value), {})
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
