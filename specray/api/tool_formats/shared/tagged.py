"""What Qwen3-Coder's and GLM's formats share: each argument is a key and bare text, in tags."""

import json
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

from specray.api.lark import Lark
from specray.api.parsing.parts import Parts
from specray.api.parsing.reader import EndOfTextError, Reader, Reading
from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.shared.json_calls import read_json_calls
from specray.api.tool_formats.shared.shapes import Shape
from specray.api.tool_formats.shared.tagged_rules import TaggedRules, Tags
from specray.api.tool_formats.shared.untyped_values import (
    JSON_WORDS,
    PYTHON_WORDS,
    UntypedValue,
    escape,
)


class TaggedFormat(ToolFormat):
    opening = "<tool_call>"
    trailers = ("</tool_call>",)
    escapes_strings = False
    tags: Tags
    key_characters: re.Pattern[str]
    writes_python = False  # the template writes True, False and None

    @abstractmethod
    def read_name(self, reader: Reader) -> Reading[str]: ...

    @property
    def words(self) -> Mapping[str, bool | None]:
        return JSON_WORDS | PYTHON_WORDS if self.writes_python else JSON_WORDS

    def read_calls(self, reader: Reader, parts: Parts) -> Reading[None]:
        yield from reader.accept(self.opening)
        yield from reader.skip_space()
        if (yield from reader.sees("{")):  # these models know Hermes' format too, and slip into it
            yield from read_json_calls(reader, parts)
            return
        tool = parts.open_call((yield from self.read_name(reader)))
        variants = Shape(tool.parameters, [tool.parameters]).variants
        missing = {key for each in variants for key in each.required + each.optional}
        is_strict, comma = tool.schema is not None, ""
        key = yield from self._read_key(reader)
        while key is not None:
            parts.add_arguments(f'{comma}"{escape(key)}": ')
            missing.discard(key)
            declaring = [each for each in variants if each.declares(key)]
            shapes = [each.member(key) for each in declaring or variants]
            value = UntypedValue(shapes, self.words, is_strict, parts.add_arguments)
            key = yield from self._read_value(reader, value, None if is_strict else missing)
            value.end()
            comma = ", "
        parts.close_call()

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        return "".join(self.tags.wrap(key, self._write(each)) for key, each in arguments.items())

    def arguments_rule(self, lark: Lark, schema: dict[str, Any]) -> str:
        return TaggedRules(lark, self.tags, self.words).arguments(schema)

    def _write(self, value: object) -> str:
        is_word = value is None or isinstance(value, bool)
        if isinstance(value, str) or (is_word and self.writes_python):
            return str(value)
        return json.dumps(value, ensure_ascii=False)

    def _read_key(self, reader: Reader) -> Reading[str | None]:
        """Reads up to the value. At the end of the call it returns None."""
        found = yield from reader.expect(self.tags.key_start, *self.tags.call_ends)
        if found != self.tags.key_start:
            return None
        key = yield from reader.span(self.key_characters)
        yield from self._read_value_start(reader)
        return key.strip().strip('"')

    def _read_value_start(self, reader: Reader) -> Reading[None]:
        yield from reader.expect(self.tags.key_end)
        if self.tags.value_start:
            yield from reader.expect(self.tags.value_start)
        if self.tags.padding:
            yield from reader.accept(self.tags.padding)

    def _read_value(
        self, reader: Reader, value: UntypedValue, missing: Collection[str] | None
    ) -> Reading[str | None]:
        """Reads on to the next value, and returns its key as `_read_key` does.

        A value may contain tags, so its closing tag counts only where the call goes on after it.
        Unless a grammar wrote the call, `missing` has the keys that may still come. Then a value
        that lacks its closing tag ends at a line with one of them, or with the whole answer.
        """
        tags, text = self.tags, _Unpadded(value, self.tags.padding)
        markers = [tags.value_end]
        if missing is not None:
            markers += [tags.key_start, *tags.call_ends]
        while True:
            found = yield from reader.through(markers, text.add)
            if found == tags.key_start:
                key = yield from reader.span(self.key_characters)
                is_next = text.is_at_line_start and key in (missing or ())
                if is_next and (yield from reader.sees(tags.key_end)):
                    yield from self._read_value_start(reader)
                    return key
                text.add(found + key)
                continue
            passed = [found, (yield from reader.skip_space())]
            if found == tags.value_end:
                goes_on = yield from reader.sees(tags.key_start, *tags.call_ends)
                if goes_on and not value.is_within_json_string():
                    return (yield from self._read_key(reader))
            else:
                while call_end := (yield from reader.accept(*tags.call_ends)):
                    passed += [call_end, (yield from reader.skip_space())]
            if (yield from _is_at_end(reader)):
                return None
            text.add("".join(passed))


class _Unpadded:
    """Passes on a value's text, except for the padding at its end."""

    def __init__(self, value: UntypedValue, padding: str) -> None:
        self.is_at_line_start = False
        self._value = value
        self._padding = padding
        self._held = ""

    def add(self, text: str) -> None:
        if text:
            certain = text.removesuffix(self._padding)
            self._value.add(self._held + certain)
            self._held, self.is_at_line_start = text[len(certain) :], text.endswith("\n")


def _is_at_end(reader: Reader) -> Reading[bool]:
    """Whether the model has ended its answer here."""
    try:
        yield from reader.peek()
    except EndOfTextError:
        if reader.is_cut:
            raise
        return True
    return False
