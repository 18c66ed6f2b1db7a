"""DeepSeek: a section of calls, each a name and JSON. V3 and R1 put the JSON in a code block."""

from specray.api.parsing.parts import Parts
from specray.api.parsing.reader import Reader, Reading
from specray.api.tool_formats.base import NAME, ToolFormat
from specray.api.tool_formats.shared.json_calls import read_json_arguments


def _token(words: str) -> str:
    """Its bars are full-width ones, and its spaces are SentencePiece's."""
    return f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")


_BEGIN, _SEP, _END = map(_token, ("tool call begin", "tool sep", "tool call end"))


class DeepSeek(ToolFormat):
    name = "deepseek"
    aliases = ("deepseek_v3", "deepseek_v31")
    template_marker = _BEGIN
    opening = _token("tool calls begin")
    tail = _END
    separator = ""
    closing = _token("tool calls end")
    markers = (opening, _BEGIN, _SEP, _END, closing)
    other_openings = (_BEGIN,)
    trailers = ("```", _END, closing)

    def __init__(self, template: str = "") -> None:
        super().__init__(template)
        self._writes_block = "```json" in template
        if self._writes_block:
            self.tail, self.separator = f"\n```{_END}", "\n"

    def read_calls(self, reader: Reader, parts: Parts) -> Reading[None]:
        yield from reader.accept(self.opening)
        yield from reader.expect(_BEGIN)
        name = yield from reader.span(NAME)
        yield from reader.expect(_SEP)
        if later_name := (yield from reader.span(NAME)):  # the first was the call's type
            yield from reader.expect("```json")
        yield from read_json_arguments(reader, parts, later_name or name)

    def head(self, name: str) -> str:
        if self._writes_block:
            return f"{_BEGIN}function{_SEP}{name}\n```json\n"
        return f"{_BEGIN}{name}{_SEP}"
