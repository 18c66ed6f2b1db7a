"""Hermes and Qwen3: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, amid other text."""

from specray.api.parsing.parts import Parts
from specray.api.parsing.reader import Reader, Reading
from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.shared.json_calls import read_json_calls


class Hermes(ToolFormat):
    name = "hermes"
    aliases = ("qwen3_json",)
    template_marker = opening = "<tool_call>"
    markers = ("<tool_call>", "</tool_call>")
    tail = "}\n</tool_call>"
    separator = "\n<tool_call>"
    trailers = ("</tool_call>",)

    def read_calls(self, reader: Reader, parts: Parts) -> Reading[None]:
        yield from reader.expect(self.opening)
        while True:
            yield from read_json_calls(reader, parts)
            yield from reader.skip_space()
            yield from reader.accept(";", ",")
            yield from reader.skip_space()
            if not (yield from reader.sees("{")):
                return

    def head(self, name: str) -> str:
        return f'\n{{"name": "{name}", "arguments": '
