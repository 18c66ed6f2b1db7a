"""gpt-oss's Harmony: an answer is messages, whose headers say what each is.

The channel `analysis` is reasoning, a recipient `to=functions.NAME` makes a call, and the rest is
content. The prompt ends with `<|start|>assistant`, within the first header.
"""

import re
from collections.abc import Sequence

from specray.api.lark import ANY_TEXT, Lark, one_of
from specray.api.parsing.parts import CallableTool, Parts
from specray.api.parsing.reader import Reader, Reading
from specray.api.reasoning_formats import HARMONY
from specray.api.tool_formats.base import ToolFormat
from specray.api.tool_formats.shared.json_calls import read_json_arguments

_BODY = "<|message|>"
_ENDS = "<|end|>", "<|call|>", "<|return|>"
_HEADER_STARTS = "<|start|>", "<|channel|>", "to="
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.:-]+)")


class Harmony(ToolFormat):
    name = "harmony"
    aliases = ("openai",)
    template_marker = "<|channel|>"
    markers = HARMONY.markers
    opening = ""
    separator = "<|call|><|start|>assistant"

    def read_calls(self, reader: Reader, parts: Parts) -> Reading[None]:
        """Reads one message of any kind, from its header on."""
        space = yield from reader.skip_space()
        if not (yield from reader.sees(*_HEADER_STARTS)):
            parts.add_text(space)
            yield from read_body(reader, parts, is_reasoning=False)
            return
        pieces: list[str] = []
        yield from reader.through([_BODY], pieces.append)
        header = "".join(pieces)
        if recipient := _RECIPIENT.search(header):
            with parts.calls_or_text():
                yield from read_json_arguments(reader, parts, recipient[1])
                yield from reader.skip_space()
        is_reasoning = not recipient and "<|channel|>analysis" in header
        yield from read_body(reader, parts, is_reasoning)

    def head(self, name: str) -> str:
        return f"<|channel|>commentary to=functions.{name} <|constrain|>json{_BODY}"

    def head_rule(self, lark: Lark, name: str) -> str:
        """The model names the recipient after the channel, and its template before."""
        recipient, channel = f" to=functions.{name}", "<|channel|>commentary"
        either = one_of(map(lark.markup, [channel + recipient, recipient + channel]))
        constrain = lark.markup("<|constrain|>")
        content_type = f'(" " | " "? {constrain}) "json"'
        return f"{either} ({content_type})? {lark.markup(_BODY)}"

    def calls_rule(self, lark: Lark, tools: Sequence[CallableTool], several: bool) -> str:
        """`<|call|>` is an end-of-sequence token, so an answer has one call."""
        return super().calls_rule(lark, tools, several=False)

    def free_rule(self, lark: Lark, tools: Sequence[CallableTool]) -> str:
        remark = f"{lark.markup('<|channel|>commentary' + _BODY)} "
        remark += lark.text_through(HARMONY.closing)
        answer = f"{lark.markup(HARMONY.answer_opening)} {ANY_TEXT}"
        return f"({remark})* ({self.calls_rule(lark, tools, several=False)} | {answer})"


def read_body(reader: Reader, parts: Parts, is_reasoning: bool) -> Reading[None]:
    parts.is_reasoning = is_reasoning
    yield from reader.through(_ENDS, parts.add_reasoning if is_reasoning else parts.add_text)
    parts.is_reasoning = False
