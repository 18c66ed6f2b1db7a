"""Llama 3: the answer is `{"name": ..., "parameters": ...}`, or several with semicolons."""

from collections.abc import Sequence

from specray.api.lark import ANY_TEXT, Lark, literal, one_of
from specray.api.parsing.parts import CallableTool, Parts
from specray.api.parsing.reader import Reader, Reading
from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.shared.json_calls import read_json_calls

_PYTHON_TAG = "<|python_tag|>"


class Llama3(ToolFormat):
    name = "llama3"
    aliases = ("llama3_json", "llama4_json")
    template_marker = "ipython"  # the role of a tool's result
    markers = (_PYTHON_TAG,)
    opening = ""
    tail = "}"
    separator = "; "
    other_openings = ("{", "[", _PYTHON_TAG)
    trailers = (";", ",")
    follows_text = False

    def read_calls(self, reader: Reader, parts: Parts) -> Reading[None]:
        if (yield from reader.accept(_PYTHON_TAG)):
            reader.take_recorded()  # it is no content, even if no call follows
        yield from read_json_calls(reader, parts)

    def head(self, name: str) -> str:
        return f'{{"name": "{name}", "parameters": '

    def head_rule(self, lark: Lark, name: str) -> str:
        """Split as JSON is, since the lexer must not choose between a call and a JSON answer."""
        lexemes = "{", '"name"', ": ", f'"{name}"', ", ", '"parameters"', ": "
        return " ".join(map(literal, lexemes))

    def free_rule(self, lark: Lark, tools: Sequence[CallableTool]) -> str:
        """A call has opened once the answer has named a tool, which ends the text's lexeme."""
        first = []
        for tool in tools:
            named = rf"/\s*\{{\s*\"name\"\s*:\s*/ {literal(literal(tool.name))}"
            head = lark.lazy(named)
            key = literal(', "parameters": ')
            first.append(f"{head} {key} {self._arguments_of(lark, tool)}")
        more = f"{literal(self.separator)} {self.calls_rule(lark, tools, several=True)}"
        return f'({lark.leading(_PYTHON_TAG)})? ({one_of(first)} "}}" ({more})? | {ANY_TEXT})'
