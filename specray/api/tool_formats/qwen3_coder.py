"""Qwen3-Coder, Qwen3.5 and Nemotron 3: `<function=NAME>`, and `<parameter=KEY>` for each value."""

import re
from collections.abc import Sequence

from specray.api.lark import ANY_TEXT, Lark, one_of
from specray.api.parsing.parts import CallableTool
from specray.api.parsing.reader import Reader, Reading
from specray.api.tool_formats.base import NAME
from specray.api.tool_formats.shared.tagged import TaggedFormat
from specray.api.tool_formats.shared.tagged_rules import Tags

_FUNCTION = "<function="


class Qwen3Coder(TaggedFormat):
    name = "qwen3_coder"
    aliases = ("qwen3_xml",)
    template_marker = "<parameter="
    markers = ("<tool_call>", "</tool_call>", "</function>", "</parameter>")
    tail = "</function>\n</tool_call>"
    separator = "\n<tool_call>"
    other_openings = (_FUNCTION,)  # Qwen3-Coder often leaves out `<tool_call>` after text
    tags = Tags(
        key_start="<parameter=",
        key_end=">",
        value_start="",
        value_end="</parameter>",
        call_ends=("</function>", "</tool_call>"),
        padding="\n",
        spacing="\n",
    )
    key_characters = re.compile(r"[^<>\n]*")

    def __init__(self, template: str = "") -> None:
        super().__init__(template)
        # From Qwen3.6 on, all but strings are written as JSON.
        self.writes_python = not re.search(r"string if \w+ is string else", template)

    def read_name(self, reader: Reader) -> Reading[str]:
        yield from reader.expect(_FUNCTION)
        name = yield from reader.span(NAME)
        yield from reader.expect(">")
        return name

    def head(self, name: str) -> str:
        return f"\n{_FUNCTION}{name}>\n"

    def free_rule(self, lark: Lark, tools: Sequence[CallableTool]) -> str:
        """A call opens at `<function=` too, since it is read from there."""
        tagged = lark.text_through(self.opening) + " " + lark.markup(f"\n{_FUNCTION}")
        opened = one_of([tagged, lark.text_through(_FUNCTION)])
        calls = [lark.markup(f"{t.name}>\n") + " " + self._arguments_of(lark, t) for t in tools]
        return f"({opened} {one_of(calls)} {lark.markup(self.tail)})* {ANY_TEXT}"
