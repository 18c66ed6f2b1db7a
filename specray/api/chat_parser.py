"""Splits an assistant's text into reasoning, content and tool calls, as it arrives."""

import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specray.api.completion import ToolCall
from specray.api.detokenizer import start_of_partial
from specray.api.tool_formats import FORMATS
from specray.api.tool_formats.base import ToolFormat

THINK, END_THINK = "<think>", "</think>"
# The parser must see these even where the tokenizer has them as special tokens.
MARKERS = (THINK, END_THINK, *(tag for each in FORMATS for tag in each.tags or ()))
# By a text that their templates hold. Only the first is parsed.
_REASONING_FORMATS = {
    THINK: "think",
    "<|channel|>": "harmony",
    "<|channel>": "gemma4",
    "[THINK]": "mistral",
}


def name_reasoning(template: str) -> str | None:
    """How a chat template's source sets reasoning apart, if it does."""
    return next((name for marker, name in _REASONING_FORMATS.items() if marker in template), None)


class ChatFormat(NamedTuple):
    reasons: bool = False
    thinking: bool = False  # the prompt has already opened the reasoning
    calls: ToolFormat | None = None  # None if the answer may hold no calls
    tool_names: frozenset[str] = frozenset()
    max_calls: int | None = None


@dataclass
class Parsed:
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ChatParser:
    """The result does not depend on how the text is cut. What is not a valid call stays content.

    Each state takes what it can from the buffer, and returns the next state, or None to wait.
    """

    def __init__(self, chat_format: ChatFormat) -> None:
        self.num_calls = 0
        self._format = chat_format
        self._tags = chat_format.calls.tags if chat_format.calls else None
        self._buffer = ""
        self._state: Callable[[], Any] = self._thinking if chat_format.thinking else self._start

    def feed(self, text: str, final: bool) -> Parsed:
        self._buffer += text
        self._final, self._parsed = final, Parsed()
        while state := self._state():
            self._state = state
        return self._parsed

    def _start(self) -> object:
        text = self._buffer.lstrip()
        if self._format.reasons and text.startswith(THINK):
            self._buffer = text.removeprefix(THINK)
            return self._thinking
        undecided = self._format.reasons and THINK.startswith(text) and not self._final
        return None if undecided else self._answer

    def _thinking(self) -> object:
        before, found = self._take_until(END_THINK)
        self._parsed.reasoning += before
        return self._skip_whitespace if found else None

    def _skip_whitespace(self) -> object:
        self._buffer = self._buffer.lstrip()
        return self._answer if self._buffer else None

    def _answer(self) -> object:
        if self._tags or not self._format.calls:
            return self._text
        first = self._buffer.lstrip()[:1]
        if first in ("", "{") and not self._final:
            return None
        return (
            self._skip_whitespace if first == "{" and self._take_calls(self._buffer) else self._text
        )

    def _text(self) -> object:
        if not self._tags:
            self._parsed.content += self._take(len(self._buffer))
            return None
        before, found = self._take_until(self._tags[0])
        self._parsed.content += before
        return self._tagged_call if found else None

    def _tagged_call(self) -> object:
        assert self._tags
        opening, closing = self._tags
        # The closing tag may also stand inside an argument, so try each.
        for match in re.finditer(
            re.escape(closing) + (r"|\Z" if self._final else ""), self._buffer
        ):
            rest = self._buffer[match.end() :]
            if self._take_calls(self._buffer[: match.start()]):
                self._buffer = rest
                return self._skip_whitespace
        if not self._final:
            return None
        self._parsed.content += opening
        return self._text

    def _take(self, length: int) -> str:
        taken, self._buffer = self._buffer[:length], self._buffer[length:]
        return taken

    def _take_until(self, marker: str) -> tuple[str, bool]:
        before, found, after = self._buffer.partition(marker)
        if found or self._final:
            self._buffer = after
            return before, bool(found)
        return self._take(start_of_partial(self._buffer, [marker])), False

    def _take_calls(self, text: str) -> bool:
        """If the text is nothing but calls, note them and empty the buffer."""
        assert self._format.calls
        calls = self._format.calls.parse(text, self._format.tool_names)
        for name, encoded_arguments in calls:
            if self.num_calls != self._format.max_calls:
                call_id = f"call_{uuid.uuid4().hex[:24]}"
                self._parsed.calls.append(
                    ToolCall(self.num_calls, call_id, name, encoded_arguments)
                )
                self.num_calls += 1
        if calls:
            self._buffer = ""
        return bool(calls)
