"""Kimi K2: a section of calls, each the id `functions.NAME:NUMBER` and JSON."""

import re

from specray.api.lark import Lark
from specray.api.parsing.parts import Parts
from specray.api.parsing.reader import Reader, Reading
from specray.api.tool_formats.base import NAME, ToolFormat
from specray.api.tool_formats.shared.json_calls import read_json_arguments

_BEGIN, _ARGUMENTS = "<|tool_call_begin|>", "<|tool_call_argument_begin|>"


class Kimi(ToolFormat):
    name = "kimi"
    aliases = ("kimi_k2",)
    template_marker = _BEGIN
    opening = "<|tool_calls_section_begin|>"
    tail = "<|tool_call_end|>"
    separator = ""
    closing = "<|tool_calls_section_end|>"
    markers = (opening, _BEGIN, _ARGUMENTS, tail, closing)
    other_openings = (_BEGIN,)
    trailers = (tail, closing)

    def read_calls(self, reader: Reader, parts: Parts) -> Reading[None]:
        yield from reader.accept(self.opening)
        yield from reader.expect(_BEGIN)
        yield from reader.skip_space()
        call_id = yield from reader.span(NAME)
        yield from reader.expect(_ARGUMENTS)
        name = re.sub(r"^functions\.|:\d+$", "", call_id)
        yield from read_json_arguments(reader, parts, name)

    def head(self, name: str) -> str:
        return f"{_BEGIN}functions.{name}:0{_ARGUMENTS}"

    def rename_call(self, call_id: str, name: str, number: int) -> str:
        """The id is the only place where a call names its tool."""
        return f"functions.{name}:{number}"

    def head_rule(self, lark: Lark, name: str) -> str:
        named = lark.markup(f"{_BEGIN}functions.{name}")
        return f"{named} /:[0-9]{{1,4}}/ {lark.markup(_ARGUMENTS)}"
